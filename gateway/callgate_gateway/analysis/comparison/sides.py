"""The runs of a period, a version of the files or an evaluation, as trials."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from math import inf

from callgate_gateway.analysis.evaluation.figures import Attempt, Trial
from callgate_gateway.analysis.evaluation.marks import CHECK_PREFIX, read_mark, read_verdict, run_prefix
from callgate_gateway.analysis.review.whole_run import Review
from callgate_gateway.audit.causes import cause_of, has_failed
from callgate_gateway.audit.filters import Filter, parse_time
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import INPUT_REQUIRED, RUNNING, CallRecord, EventRecord
from callgate_gateway.audit.run_index import RunFilter, RunIndex, RunRow
from callgate_gateway.core.call import IMPLICIT_RUN, seconds_of
from callgate_gateway.core.errors import Code, shorten
from callgate_gateway.core.run import ENDED
from callgate_gateway.core.secrets import REDACTED

LAST_WEEK, THIS_WEEK = "14d..7d", "7d.."
FORMS = "a period such as 14d..7d or 2026-03-01.., version:HASH, or eval:NAME"
_SEARCHED_FOR_NAMES = 10_000  # Runs.

_attempt = lru_cache(maxsize=4096)(Attempt)  # A million calls are of a few kinds.


@dataclass(frozen=True)
class Selection:
    label: str
    since: float = 0
    until: float = inf
    version: str | None = None  # Or the start of one.
    evaluation: str | None = None

    def may_have(self, run: RunRow) -> bool:
        """A run belongs, whole, to the period in which it began."""
        mark = read_mark(run.run_id)
        return (mark and mark.evaluation) == self.evaluation and self.since <= seconds_of(run.first_id) < self.until


@dataclass
class Side:
    label: str
    trials: list[Trial] = field(default_factory=list)
    unended: list[Trial] = field(default_factory=list)  # No end was reported, so it is not known how they went.
    mixed: int = 0  # Runs that were partly under this version, and are left out.
    hint: str = ""  # What to add to the news that it is empty.


def read_selection(text: str, now: float, forms: str = FORMS) -> Selection:
    kind, _, name = (text := text.strip()).partition(":")
    if kind == "eval" and name:
        return Selection(text, evaluation=name.strip())
    if kind == "version" and name:
        return Selection(text, version=name.strip().lower())
    start, is_period, end = (part.strip() for part in text.partition(".."))
    if not is_period:
        raise ValueError(f'"{shorten(text)}" is not {forms}')
    since, until = parse_time(start, now) if start else 0, parse_time(end, now) if end else inf
    if until <= since:
        raise ValueError(f'The period "{shorten(text)}" ends before it begins')
    return Selection(text, since, until)


@dataclass(slots=True)
class _Run:
    """A run with those beneath it, which are parts of its task."""

    row: RunRow
    calls: list[Attempt] = field(default_factory=list)
    versions: set[str] = field(default_factory=set)
    goal: str | None = None
    steps: dict[str, bool] | None = None
    length: int | None = None
    needed_person: bool = False
    tokens: int = 0
    cause: str | None = None
    ended: float | None = None

    def add_call(self, call: CallRecord) -> None:
        self.versions.add(call.version)
        self.needed_person |= bool(call.approval_id) or call.outcome == Code.APPROVAL_REQUIRED
        if not (call.purpose or call.stands_in_for or call.replay_of or call.outcome in (RUNNING, INPUT_REQUIRED)):
            self.calls.append(_attempt(call.tool or "", cause_of(call)[1] if has_failed(call) else None))

    def add_event(self, event: EventRecord) -> None:
        detail = event.detail
        match event.action:
            case "run_opened" if detail["goal"] != REDACTED:  # By `redact_keys`, which may name any of these.
                self.goal = self.goal or detail["goal"]
            case "run_planned":
                steps = detail["steps"]
                self.steps, self.length = self.steps or {}, len(steps) if isinstance(steps, list) else None
            case "step_finished" | "step_failed" if self.steps is not None and detail.get("attempt", 1):
                self.steps.setdefault(detail["step"], event.action == "step_finished")
            case "run_note" if read_mark(self.row.run_id):  # Elsewhere, usage without a note is not in the log.
                self.tokens += 0 if detail["tokens"] == REDACTED else detail["tokens"]
                self.cause, self.length = read_verdict(detail["note"]) or (self.cause, self.length)
            case "run_ended":
                self.ended = seconds_of(event.event_id)

    def trial(self, log: AuditReader, index: RunIndex, *, by_goal: bool) -> Trial:
        row, mark = self.row, read_mark(self.row.run_id)
        if row.status == "failed" and not self.cause:
            found = Review(log, row.agent, index).diagnosis(row.run_id)
            self.cause = found.cause if found else None
        own = f"goal\t{self.goal}" if self.goal and by_goal else f"run\t{row.run_id}"
        task, prefix = (mark.task, f"{mark.task}: ") if mark else (f"{row.agent}\t{own}", "")
        steps = self.steps and {prefix + step: passed for step, passed in self.steps.items()}
        passed = {"completed": True, "failed": False}.get(row.status)
        seconds = self.ended and self.ended - seconds_of(row.first_id)
        about = self.length, self.needed_person, self.tokens or None, seconds, self.cause
        return Trial(task, passed, self.calls, steps, *about)


def read_sides(
    log: AuditReader, selections: Sequence[Selection], agent: str | None = None, *, by_goal: bool = True
) -> list[Side]:
    """With `by_goal`, an agent's runs with one goal are repeats of one task. Raises ValueError if sides overlap."""
    index, sides, taken = RunIndex(log), [Side(each.label) for each in selections], set[tuple[str, str]]()
    chosen = [_rows(index, each, agent) for each in selections]
    runs = {(row.agent, row.run_id): _Run(row) for rows in chosen for row in rows}
    for since, until in _spans(chosen):
        _fill(log, runs, Filter(agent, since=since, until=until))
    for selection, rows, side in zip(selections, chosen, sides, strict=True):
        for row in rows:
            run = runs[key := (row.agent, row.run_id)]
            matches = [version.startswith(selection.version or "") for version in run.versions]
            if selection.version and not (matches and all(matches)):
                side.mixed += any(matches)
                continue
            if key in taken:
                raise ValueError(f'The two sides overlap: both have the run "{shorten(row.run_id)}"')
            taken.add(key)
            (side.trials if row.status in ENDED else side.unended).append(run.trial(log, index, by_goal=by_goal))
        if not (side.trials or side.unended or side.mixed):
            side.hint = _hint(index, selection, agent)
    return sides


def _hint(index: RunIndex, selection: Selection, agent: str | None) -> str:
    marks = (read_mark(row.run_id) for row in islice(index.find(RunFilter(agent, "eval:")), _SEARCHED_FOR_NAMES))
    names = ", ".join(islice(dict.fromkeys(f"eval:{mark.evaluation}" for mark in marks if mark), 5))
    hint = f' by the agent "{shorten(agent)}"' if agent else ""
    if names:
        hint += "" if selection.evaluation else ". Periods and versions leave out evaluations"
        hint += f". The latest evaluations are {names}"
    return hint


def _rows(index: RunIndex, selection: Selection, agent: str | None) -> list[RunRow]:
    prefix = selection.evaluation and run_prefix(selection.evaluation)
    rows = index.find(RunFilter(agent, prefix, since=selection.since))
    tasks = (
        row for row in rows if not (row.parent or row.run_id == IMPLICIT_RUN or row.run_id.startswith(CHECK_PREFIX))
    )
    return list(filter(selection.may_have, tasks))


def _spans(chosen: list[list[RunRow]]) -> list[tuple[float, float]]:
    """The stretches of the log that hold these runs. No two overlap, so that each record is read once."""
    spans: list[tuple[float, float]] = []
    for first, last in sorted((min(r.first_id for r in rows), max(r.last_id for r in rows)) for rows in chosen if rows):
        since, until = seconds_of(first), seconds_of(last) + 1
        if spans and since <= spans[-1][1] + 1:
            since, until = spans[-1][0], max(until, spans.pop()[1])
        spans.append((since, until))
    return spans


def _fill(log: AuditReader, runs: dict[tuple[str, str], _Run], where: Filter) -> None:
    children: dict[tuple[str, str], _Run] = {}
    for call in log.calls(where):
        if run := runs.get((call.agent or "", call.root or call.run_id or "")):
            run.add_call(call)
            if call.root:
                children[call.agent or "", call.run_id or ""] = run
    for event in log.events(where.since, until=where.until):
        key = event.detail.get("agent", ""), event.detail.get("run_id", "")
        if event.action == "run_paused" and (run := runs.get(key) or children.get(key)):
            run.needed_person = True
        elif run := runs.get(key):
            run.add_event(event)
