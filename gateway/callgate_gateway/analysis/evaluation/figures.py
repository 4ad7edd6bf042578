"""The figures for a set of runs, whether an evaluation has just made them or the audit log holds them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from statistics import median_low
from typing import Any, NamedTuple

from callgate_gateway.analysis.evaluation.intervals import Estimate, Tally, mean, share

OUTSIDE_THE_PLAN, UNKNOWN_TOOL = "outside the plan", "unknown tool"  # As audit/causes.py names them.
NO_CAUSE = "no cause recorded"
_LENGTHS = {1: "0-1", 2: "2", 4: "3-4", 8: "5-8", 16: "9-16", 32: "17-32", 64: "33-64", float("inf"): "65+"}
_TOP_CAUSES = 10


class Attempt(NamedTuple):
    """A call that the agent made itself."""

    tool: str
    cause: str | None = None  # Why it failed, if it did.


@dataclass(frozen=True, slots=True)
class Trial:
    """One run."""

    task: str  # Repeats of one task share it.
    passed: bool | None  # None if it was not judged. Such a run is counted, and is in no figure.
    calls: Sequence[Attempt] = ()
    steps: Mapping[str, bool] | None = None  # With a plan: whether each step that was tried passed at once.
    length: int | None = None  # The task's, if it is known.
    needed_person: bool = False  # For an approval, or to lift a pause.
    tokens: int | None = None
    seconds: float | None = None
    cause: str | None = None  # Why it did not pass.


@dataclass(frozen=True)
class Figure:
    estimate: Estimate
    is_share: bool
    by_task: Mapping[str, Tally] = field(repr=False)

    @property
    def size(self) -> int:
        return sum(tally.size for tally in self.by_task.values())

    def to_json(self) -> dict[str, Any]:
        return self.estimate._asdict() | {"n": self.size, "tasks": len(self.by_task)}

    def number(self, value: float) -> str:
        if not self.is_share:
            return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
        if 1e-9 < value < 0.005 or 0.995 <= value < 1 - 1e-9:  # Rounding must not hide the one run that differed.
            return "<1%" if value < 0.5 else ">99%"
        return f"{value:.0%}"

    @property
    def value_text(self) -> str:
        return self.number(self.estimate.value)

    @property
    def interval_text(self) -> str:
        _, low, high = self.estimate
        return "" if low is None or high is None else f"{self.number(low)} to {self.number(high)}"

    def __str__(self) -> str:
        return f"{self.value_text} ({self.interval_text})" if self.interval_text else self.value_text


@dataclass(frozen=True)
class Figures:
    """A figure is None when nothing was seen that it could be made from."""

    runs: int
    unjudged: int
    tasks: int
    completion: Figure | None
    consistency: Figure | None
    outside_plan: Figure | None
    people_needed: Figure | None
    calls: Figure | None
    tokens: Figure | None
    seconds: Figure | None
    by_length: dict[str, Figure]
    first_try_tools: dict[str, Figure]
    first_try_steps: dict[str, Figure]
    causes: dict[str, Figure]

    def to_json(self) -> dict[str, Any]:
        """Each single figure is a plain number, with the rest of it under `intervals`."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        singles = {name: values[name] for name in SINGLES}
        return (
            values
            | {name: figure and figure.estimate.value for name, figure in singles.items()}
            | {name: {key: figure.to_json() for key, figure in values[name].items()} for name in TABLES}
            | {"intervals": {name: figure and figure.to_json() for name, figure in singles.items()}}
        )


SINGLES = {
    "completion": "Completion",
    "consistency": "Tasks that passed every time",
    "people_needed": "Runs that needed a person",
    "outside_plan": "Calls outside the plan per planned run",
    "calls": "Calls per run",
    "tokens": "Tokens per run",
    "seconds": "Seconds per run",
}
TABLES = {
    "by_length": "Completion by task length in steps",
    "first_try_tools": "First-try success by tool",
    "first_try_steps": "First-try success by plan step",
    "causes": "Top causes of failure",
}

_Observation = tuple[str, float | None]  # A task, and what was seen in one of its runs.


def figures(trials: Collection[Trial], bands: Mapping[str, str] | None = None) -> Figures:
    """`bands` is from `length_bands`, where other runs than these should also decide the tasks' lengths."""
    judged = [trial for trial in trials if trial.passed is not None]
    tasks = _judged_by_task(trials)

    def each_run(read: Callable[[Trial], float | None], *, is_share: bool = False) -> Figure | None:
        return _figure(((trial.task, read(trial)) for trial in judged), is_share)

    bands = bands or length_bands(judged)
    by_length = _table((bands[trial.task], trial.task, bool(trial.passed)) for trial in judged)
    steps = ((step, trial.task, ok) for trial in judged for step, ok in (trial.steps or {}).items())
    return Figures(
        runs=len(judged),
        unjudged=len(trials) - len(judged),
        tasks=len(tasks),
        completion=each_run(lambda trial: trial.passed, is_share=True),
        consistency=_figure(((task, all(each.passed for each in runs)) for task, runs in tasks.items()), True),
        outside_plan=each_run(_calls_outside_plan),
        people_needed=each_run(lambda trial: trial.needed_person, is_share=True),
        calls=each_run(lambda trial: len(trial.calls)),
        tokens=each_run(lambda trial: trial.tokens),
        seconds=each_run(lambda trial: trial.seconds),
        by_length={band: by_length[band] for band in _LENGTHS.values() if band in by_length},
        first_try_tools=_worst_first(_table(seen for trial in judged for seen in _first_tries(trial))),
        first_try_steps=_worst_first(_table(steps)),
        causes=cause_shares(judged),
    )


def length_bands(trials: Iterable[Trial]) -> dict[str, str]:
    return {task: _band(repeats) for task, repeats in _judged_by_task(trials).items()}


def _judged_by_task(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    tasks: dict[str, list[Trial]] = defaultdict(list)
    for trial in trials:
        if trial.passed is not None:
            tasks[trial.task].append(trial)
    return tasks


def _figure(observations: Iterable[_Observation], is_share: bool) -> Figure | None:
    by_task: dict[str, Tally] = {}
    for task, amount in observations:
        if amount is not None:
            total, size = by_task.get(task, (0, 0))
            by_task[task] = Tally(total + amount, size + 1)
    return Figure((share if is_share else mean)(by_task.values()), is_share, by_task) if by_task else None


def _table(seen: Iterable[tuple[str, str, bool]]) -> dict[str, Figure]:
    rows: dict[str, list[_Observation]] = defaultdict(list)
    for row, task, flag in seen:
        rows[row].append((task, flag))
    return {row: figure for row, observations in rows.items() if (figure := _figure(observations, True))}


def _worst_first(table: dict[str, Figure]) -> dict[str, Figure]:
    return dict(sorted(table.items(), key=lambda row: (row[1].estimate.value, row[0])))


def _band(repeats: list[Trial]) -> str:
    """A run that fails may stop early or flail, so a task's length is taken from runs that passed, if any did."""
    known = [trial.length for trial in repeats if trial.length is not None]
    telling = [trial for trial in repeats if trial.passed] or repeats
    length = median_low(known or [sum(call.cause is None for call in trial.calls) for trial in telling])
    return list(_LENGTHS.values())[bisect_left(list(_LENGTHS), length)]


def _calls_outside_plan(trial: Trial) -> int | None:
    return None if trial.steps is None else sum(call.cause == OUTSIDE_THE_PLAN for call in trial.calls)


def _first_tries(trial: Trial) -> Iterator[tuple[str, str, bool]]:
    """A call is a first try unless the run's last call of that tool failed."""
    failing: dict[str, bool] = {}
    for call in trial.calls:
        tool = f"({UNKNOWN_TOOL})" if call.cause == UNKNOWN_TOOL else call.tool  # A model can invent any number.
        if not failing.get(tool):
            yield tool, trial.task, call.cause is None
        failing[tool] = call.cause is not None


def cause_shares(trials: Iterable[Trial], causes: Iterable[str] | None = None) -> dict[str, Figure]:
    """Each as a share of the runs that failed. By default, the commonest."""
    named = [(trial.task, trial.cause or NO_CAUSE) for trial in trials if trial.passed is False]
    if causes is None:
        causes = dict(Counter(sorted(cause for _, cause in named)).most_common(_TOP_CAUSES))
    return _table((common, task, cause == common) for common in causes for task, cause in named)
