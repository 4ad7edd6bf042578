"""The figures of two sides, row by row, each with a verdict."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

from callgate_gateway.analysis.comparison.noise import Test, holm, randomization_test
from callgate_gateway.analysis.comparison.sides import Side
from callgate_gateway.analysis.evaluation.figures import (
    SINGLES,
    TABLES,
    Figure,
    Figures,
    cause_shares,
    figures,
    length_bands,
)
from callgate_gateway.analysis.evaluation.intervals import Tally
from callgate_gateway.core.plurals import counted

LEVEL = 0.05
HIGHER, LOWER, NOISE, TOO_FEW, ONE_SIDED = "higher", "lower", "within noise", "too few tasks", "on one side only"
METHOD = (
    "Brackets hold 95% intervals. Each task counts once, however often it was repeated, and tasks on both sides are "
    "paired. If the sides are alike, the chance that any row says higher or lower is about 5% at most."
)
_FEWEST_TASKS = 7  # Six that all move one way are not yet beyond the level.
_OVERALL = "Overall"
_UNENDED = "Runs with no reported end"
_OF_CALLS = ("people_needed", "outside_plan", "calls", "first_try_tools", "first_try_steps")  # They need no end.


@dataclass
class Row:
    section: str
    figure: str  # Its name in an evaluation's JSON.
    title: str
    first: Figure | None
    second: Figure | None
    ended: bool = True
    test: Test | None = None
    tasks: int = 0  # That were tested, on the smaller side.
    p: float | None = None  # Adjusted for all the rows.

    @property
    def differs(self) -> bool:
        return self.p is not None and self.p < LEVEL

    @property
    def verdict(self) -> str:
        if self.test and self.differs:
            return HIGHER if self.test.is_higher else LOWER
        return ONE_SIDED if self.difference is None else TOO_FEW if self.tasks < _FEWEST_TASKS else NOISE

    @property
    def difference(self) -> float | None:
        return self.second.estimate.value - self.first.estimate.value if self.first and self.second else None

    @property
    def difference_text(self) -> str:
        if not self.first or (difference := self.difference) is None:
            return ""
        amount = f"{abs(difference) * 100:.1f} points" if self.first.is_share else self.first.number(abs(difference))
        is_shown = any(digit in amount for digit in "123456789")
        return ("-" if difference < 0 else "+") * is_shown + amount

    @property
    def verdict_text(self) -> str:
        if not (self.test and self.differs):
            return self.verdict
        # A change in the mix of tasks can move the total one way while each task moves the other.
        is_masked = self.test.is_higher != ((self.difference or 0) > 0)
        return f"{self.verdict}{' task for task' * is_masked}: more than noise"

    def to_json(self) -> dict[str, Any]:
        first, second = (each and each.to_json() for each in (self.first, self.second))
        named = {"figure": self.figure, "row": self.title if self.figure in TABLES else None, "ended": self.ended}
        found = {"difference": self.difference, "p": self.p, "verdict": self.verdict, "more_than_noise": self.differs}
        return named | {"first": first, "second": second} | found


@dataclass(frozen=True)
class Counts:
    label: str
    runs: int  # That completed or failed.
    tasks: int
    cancelled: int
    unended: int
    mixed_versions: int

    def __str__(self) -> str:
        apart = {"with no reported end": self.unended, "cancelled or not judged": self.cancelled}
        apart["under several versions"] = self.mixed_versions
        rest = ", ".join(f"{count:,} {words}" for words, count in apart.items() if count)
        return f"{counted(self.runs, 'run')} of {counted(self.tasks, 'task')}" + f"; apart: {rest}" * bool(rest)


@dataclass(frozen=True)
class Comparison:
    first: Counts
    second: Counts
    paired: int  # Tasks that both sides have.
    rows: list[Row]

    @property
    def sections(self) -> list[tuple[str, list[Row]]]:
        return [(title, list(rows)) for title, rows in groupby(self.rows, lambda row: row.section)]

    @property
    def pairing(self) -> str:
        mixed = ", so a difference may come from the mix of tasks" * (
            self.paired < max(self.first.tasks, self.second.tasks)
        )
        return f"The sides have {counted(self.paired, 'task')} in common{mixed}."

    @property
    def summary(self) -> str:
        if found := sum(row.differs for row in self.rows):
            return f"{counted(found, 'figure differs', 'figures differ')} by more than noise."
        if all(row.verdict != NOISE for row in self.rows):
            needed = f"It takes {_FEWEST_TASKS} a side to tell a difference from noise"
            return f"There are too few tasks. {needed}, and runs with one goal count as one task."
        return "No difference is more than noise. That does not show that the sides are the same."

    def to_json(self) -> dict[str, Any]:
        rows = [row.to_json() for row in self.rows]
        sides = {"first": vars(self.first), "second": vars(self.second)}
        return sides | {"paired": self.paired, "level": LEVEL, "rows": rows}


def compare(first: Side, second: Side) -> Comparison:
    """Raises ValueError if a side has no runs."""
    for side in (first, second):
        if not (side.trials or side.unended or side.mixed):
            raise ValueError(f'"{side.label}" has no runs{side.hint}')
    bands = length_bands([*first.trials, *second.trials])  # So that a task is in the same row on both sides.
    a, b = figures(first.trials, bands), figures(second.trials, bands)
    causes = [*(a.causes | b.causes)]  # One side's commonest may be rare on the other, and that is the finding.
    a, b = (replace(each, causes=cause_shares(side.trials, causes)) for each, side in ((a, first), (b, second)))
    rows = list(_rows(a, b))
    unended = (figures([replace(trial, passed=True) for trial in side.unended]) for side in (first, second))
    for row in _rows(*unended):
        if row.figure in _OF_CALLS:
            section = _UNENDED if row.section == _OVERALL else f"{_UNENDED}: {row.section.lower()}"
            rows.append(replace(row, section=section, ended=False))
    tested = [row for row in rows if row.test]
    # Completion gets half of the level, so that a hundred tools cannot drown it.
    weights = [max(1, len(tested) - 1) if row.figure == "completion" else 1 for row in tested]
    for row, p in zip(tested, holm([row.test.p for row in tested if row.test], weights), strict=True):
        row.p = p
    counts = (
        Counts(s.label, f.runs, f.tasks, f.unjudged, len(s.unended), s.mixed) for s, f in ((first, a), (second, b))
    )
    paired = a.completion.by_task.keys() & b.completion.by_task.keys() if a.completion and b.completion else ()
    return Comparison(next(counts), next(counts), len(paired), rows)


def _rows(a: Figures, b: Figures) -> Iterator[Row]:
    for name, title in SINGLES.items():
        row = Row(_OVERALL, name, title, getattr(a, name), getattr(b, name))
        if name == "consistency":
            if a.runs > a.tasks or b.runs > b.tasks:  # Else it is completion again.
                yield _tested(row, _equally_repeated(a, b))
        elif row.first or row.second:
            yield _tested(row)
    for name, title in TABLES.items():
        first, second = getattr(a, name), getattr(b, name)
        yield from (_tested(Row(title, name, key, first.get(key), second.get(key))) for key in first | second)


def _equally_repeated(a: Figures, b: Figures) -> set[str]:
    """Passing every time is harder the more times there are."""
    first, second = (each.completion.by_task if each.completion else {} for each in (a, b))
    return {task for task in first.keys() & second.keys() if first[task].size == second[task].size}


def _tested(row: Row, among: set[str] | None = None) -> Row:
    def tallies(figure: Figure) -> Mapping[str, Tally]:
        return figure.by_task if among is None else {task: figure.by_task[task] for task in among}

    if row.first and row.second:
        first, second = tallies(row.first), tallies(row.second)
        row.test, row.tasks = randomization_test(first, second), min(len(first), len(second))
    return row
