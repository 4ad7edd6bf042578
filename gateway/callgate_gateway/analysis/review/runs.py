"""Finding runs, and summing each one up."""

from dataclasses import dataclass

import msgspec

from callgate_gateway.analysis.review import whole_run
from callgate_gateway.analysis.review.diagnosis import Diagnosis
from callgate_gateway.analysis.review.whole_run import Review
from callgate_gateway.audit.causes import CAUSE_NAMES, NOT_FAILURES
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.audit.run_index import RunFilter, RunIndex, RunRow
from callgate_gateway.core.call import IMPLICIT_RUN, seconds_of
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, shorten
from callgate_gateway.core.run import ENDED
from callgate_registry.nearest import did_you_mean

STATUSES = ("open", "paused", *ENDED)
_EVERY_RUN = RunFilter()
_MAX_BRANCHES = 50


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    run_id: str
    goal: str | None
    parent: str | None
    children: int
    status: str | None  # completed, failed, cancelled or paused. None if nothing was reported.
    first_time: str
    last_time: str  # Of its latest call or event.
    calls: int
    pruned: int  # Of those calls. The failures, the loops and the diagnosis are about the rest.
    failures: int
    loops: int  # Calls refused as loops.
    has_earlier: bool  # Only the implicit run: the counts and the diagnosis are about its latest calls alone.
    diagnosis: Diagnosis | None


class RunPage(msgspec.Struct, frozen=True):
    runs: list[RunSummary]
    next_cursor: str | None


@dataclass(frozen=True)
class Branch:
    """A line of a tree of runs."""

    depth: int
    run: RunSummary


def check_filter(where: RunFilter) -> RunFilter:
    """Raises ValueError. A misspelt word would match nothing, which reads as good news."""
    for kind, given, known in (("status", where.status, STATUSES), ("cause", where.cause, CAUSE_NAMES)):
        if given and given not in known:
            hint = did_you_mean(given, known) or f" Use one of: {', '.join(known)}."
            raise ValueError(f'"{shorten(given)}" is not a {kind} of runs.{hint}')
    return where


def open_pauses(log: AuditReader, since: float) -> list[EventRecord]:
    """The pauses of runs that have been neither resumed nor ended. The newest is first."""
    return RunIndex(log).pauses(since)


def recent_runs(log: AuditReader, where: RunFilter = _EVERY_RUN, limit: int = 20) -> RunPage:
    """Ordered by their latest call or event, with the newest first."""
    index, runs, cursor = RunIndex(log), list[RunSummary](), None
    for row in index.find(where):
        run = summarise(Review(log, row.agent, index), row)
        # The index knows only which runs may have the cause.
        if where.cause and not (run.diagnosis and where.cause in (run.diagnosis.category, run.diagnosis.cause)):
            continue
        if len(runs) == limit:
            return RunPage(runs, cursor)
        runs.append(run)
        cursor = row.last_id
    return RunPage(runs, None)


def run_tree(review: Review, agent: str, run_id: str, through: str | None) -> list[Branch]:
    """The runs above this one, then it and those beneath it. The line down to the run `through` is never left out."""

    def lineage(name: str | None) -> list[str]:
        names: list[str] = []
        while name and name not in names:
            names.append(name)
            name = review.state(name).parent
        return names[::-1]

    above, wanted = lineage(run_id)[:-1], set(lineage(through))
    rows = [(depth, row) for depth, name in enumerate(above) if (row := review.index.get(agent, name))]
    pending = [(len(above), row)] if (row := review.index.get(agent, run_id)) else []
    while pending and len(rows) < _MAX_BRANCHES:
        depth, row = pending.pop()
        rows.append((depth, row))
        children = [each for each in review.children(row.run_id) if each.run_id != run_id]
        children.sort(key=lambda each: (each.run_id not in wanted, each.status != "failed", each.first_id))
        pending += ((depth + 1, child) for child in reversed(children))
    return [Branch(depth, summarise(review, row)) for depth, row in rows] if len(rows) > 1 else []


def summarise(review: Review, row: RunRow) -> RunSummary:
    state, pruned = review.state(row.run_id), 0
    if row.run_id == IMPLICIT_RUN:
        outcomes = [call.outcome for call in review.latest_implicit]
    else:
        outline = review.outline(row.run_id)
        outcomes, pruned = [outcome for _, _, outcome in outline.rows], outline.pruned
    return RunSummary(
        agent=row.agent,
        run_id=row.run_id,
        goal=state.goal,
        parent=state.parent,
        children=len(review.children(row.run_id)),
        status=state.status,
        first_time=timestamp(seconds_of(row.first_id)),
        last_time=timestamp(seconds_of(row.last_id)),
        calls=pruned + len(outcomes),
        pruned=pruned,
        failures=sum(outcome not in NOT_FAILURES for outcome in outcomes),
        loops=outcomes.count(Code.LOOP_DETECTED),
        has_earlier=row.run_id == IMPLICIT_RUN and len(outcomes) == whole_run.IMPLICIT_CALLS,
        diagnosis=review.diagnosis(row.run_id),
    )
