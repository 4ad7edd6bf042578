"""The results as a Markdown table and as an SVG plot."""

from collections.abc import Callable, Iterator

from benchmarks.long_runs.intervals import mean, percent
from benchmarks.long_runs.trial import Outcome

Results = dict[int, dict[str, list[Outcome]]]  # By the tasks' length, then by arm.

_COLOURS = ["#8c8c8c", "#e69f00", "#56b4e9", "#00694d"]
_PANELS: dict[str, Callable[[Outcome], bool]] = {
    "Tasks finished": lambda outcome: outcome.finished,
    "Tasks with a duplicate write": lambda outcome: outcome.duplicates > 0,
}
_PANEL_WIDTH, _PLOT_WIDTH, _BAR_WIDTH = 450, 384, 26
_BASELINE, _PIXELS_PER_PERCENT = 310, 2


def table(results: Results) -> str:
    lines = [
        "| Steps | Arm | Finished, % | Finished with no duplicate, % | Duplicate writes | Tasks with one, % "
        "| Wasted calls a task | Extra agent calls a task |",
        "|--:|---|--:|--:|--:|--:|--:|--:|",
    ]
    for length, arms in results.items():
        lines += [
            f"| {length} | {arm} | {percent([each.finished for each in outcomes]):.1f} "
            f"| {percent([each.clean for each in outcomes]):.1f} | {sum(each.duplicates for each in outcomes)} "
            f"| {percent([each.duplicates > 0 for each in outcomes]):.1f} "
            f"| {mean([each.wasted_calls for each in outcomes]):.1f} "
            f"| {mean([each.extra_calls for each in outcomes]):.2f} |"
            for arm, outcomes in arms.items()
        ]
    return "\n".join(lines)


def plot(results: Results, caption: str) -> str:
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_PANEL_WIDTH * len(_PANELS)} 370" '
        'font-family="sans-serif" font-size="13" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="50%" y="356" fill="#555">{caption}</text>',
    ]
    for index, arm in enumerate(next(iter(results.values()))):
        x = 180 + 150 * index
        parts.append(f'<rect x="{x}" y="18" width="14" height="14" fill="{_COLOURS[index]}"/>')
        parts.append(f'<text x="{x + 20}" y="30" text-anchor="start">{arm}</text>')
    for index, (title, counts) in enumerate(_PANELS.items()):
        parts += [f'<g transform="translate({50 + _PANEL_WIDTH * index})">', *_panel(results, title, counts), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _panel(results: Results, title: str, counts: Callable[[Outcome], bool]) -> Iterator[str]:
    yield f'<text x="{_PLOT_WIDTH / 2}" y="72" font-size="15" font-weight="bold">{title}</text>'
    for tick in range(0, 101, 25):
        yield f'<path d="M0 {_y(tick)}h{_PLOT_WIDTH}" stroke="#e4e4e4"/>'
        yield f'<text x="-6" y="{_y(tick) + 4}" text-anchor="end" fill="#555">{tick}%</text>'
    for group, (length, arms) in enumerate(results.items()):
        centre = _PLOT_WIDTH * (group + 0.5) / len(results)
        yield f'<text x="{centre}" y="{_BASELINE + 18}">{length} steps</text>'
        for index, outcomes in enumerate(arms.values()):
            x = centre + _BAR_WIDTH * (index - (len(arms) - 1) / 2)
            value, low, high = percent([counts(outcome) for outcome in outcomes])
            yield f'<path d="M{x} {_BASELINE}V{_y(value)}" stroke="{_COLOURS[index]}" stroke-width="{_BAR_WIDTH - 3}"/>'
            yield f'<path d="M{x - 3} {_y(low)}h6m-3 0V{_y(high)}m-3 0h6" stroke="black" fill="none"/>'
            yield f'<text x="{x}" y="{_y(high) - 5}" font-size="10">{value:.3g}</text>'


def _y(percentage: float) -> float:
    return round(_BASELINE - _PIXELS_PER_PERCENT * percentage, 1)
