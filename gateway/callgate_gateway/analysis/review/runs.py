"""How runs stand: one run, those that are paused, and the latest, at a cost that does not grow with the log."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice

import msgspec

from callgate_gateway.analysis.review.diagnosis import Diagnosis, diagnose, has_failed, record_id
from callgate_gateway.analysis.review.plans import Plan, advance, mark_open
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.lookup import bodies
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, EventRecord, decode_event
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Code

SCANNED_EVENTS = 5000  # In search of pauses.
SCANNED_CALLS = 10_000  # For one page, in search of runs.
SUMMARISED_CALLS = 1000  # For one run.


@dataclass
class RunState:
    goal: str | None = None
    parent: str | None = None
    status: str | None = None  # completed, failed, cancelled or paused. None if nothing was reported.
    ended_at: str | None = None  # An event id.
    constraints: list[str] = field(default_factory=list)
    plan: Plan | None = None


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    agent: str
    run_id: str
    goal: str | None
    parent: str | None
    status: str | None  # completed, failed, cancelled or paused. None if nothing was reported.
    first_time: str
    last_time: str
    calls: int
    failures: int
    loops: int  # Calls refused as loops.
    has_earlier: bool  # Then first_time, the counts and the diagnosis are about its latest calls alone.
    diagnosis: Diagnosis | None


@dataclass(frozen=True)
class RunPage:
    runs: list[RunSummary]
    next_cursor: str | None  # A page among very long runs may be short, or empty, and still have one.


def read_run_state(log: AuditReader, agent: str, run_id: str, calls: Iterable[CallRecord] = ()) -> RunState:
    """From the run's events. Where they name no parent, its calls may."""
    state = RunState()
    # The implicit run is never opened, paused or ended, and its events have no end.
    for event in log.events(agent=agent, run_id=run_id) if run_id != IMPLICIT_RUN else ():
        state.plan = advance(state.plan, event)
        match event.action:
            case "run_opened":
                state.goal = state.goal or event.detail["goal"]
                state.parent = state.parent or event.detail["parent"]
                state.constraints = list(dict.fromkeys([*state.constraints, *(event.detail.get("constraints") or ())]))
            case "run_ended":
                state.status, state.ended_at = event.detail["status"], event.event_id
            case "run_paused":
                state.status = "paused"
            case "resume_run":
                state.status = None
    state.parent = state.parent or next((call.parent for call in calls if call.parent), None)
    if state.plan:
        mark_open(state.plan)
    return state


def plan_history(log: AuditReader, agent: str, run_id: str, state: RunState) -> Iterable[EventRecord | CallRecord]:
    """What a diagnosis needs besides the run's calls, in order: its events, and the calls of the runs beneath it."""
    if state.plan is None:
        return ()
    # Child runs may have done the work of a step. That matters only where one has failed.
    until = max((step.failed_at for step in state.plan.steps.values() if step.failed_at), default=None)
    beneath = _descendants(log, agent, run_id, until) if until else ()
    calls = (log.calls(Filter(agent, each, before=until)) for each in beneath)
    return heapq.merge(log.events(agent=agent, run_id=run_id), *calls, key=record_id)


def _descendants(log: AuditReader, agent: str, run_id: str, until: str) -> set[str]:
    opened = datetime.fromisoformat(next(log.events(agent=agent, run_id=run_id)).time).timestamp()
    family, where = {run_id}, Filter(agent, outcome="run_opened", since=opened, before=until)
    for event in map(decode_event, bodies(log.source, "event", where, newest_first=False)):
        if event.detail["parent"] in family:
            family.add(event.detail["run_id"])
    return family - {run_id}


def open_pauses(log: AuditReader, since: float) -> list[EventRecord]:
    """Among the latest events, the pauses of runs that have been neither resumed nor ended. The newest is first."""
    latest: dict[tuple[str, str], EventRecord] = {}
    for event in islice(log.events(since, newest_first=True), SCANNED_EVENTS):
        if event.action in ("run_paused", "resume_run", "run_ended"):
            latest.setdefault((event.detail["agent"], event.detail["run_id"]), event)
    return [event for event in latest.values() if event.action == "run_paused"]


def recent_runs(
    log: AuditReader,
    *,
    agent: str | None = None,
    since: float | None = None,
    limit: int = 20,
    cursor: str | None = None,
) -> RunPage:
    """Runs that have made a call, ordered by their latest, with the newest first."""
    runs: list[RunSummary] = []
    seen: set[tuple[str, str]] = set()
    position = None
    for scanned, call in enumerate(log.calls(Filter(agent, since=since, before=cursor), newest_first=True)):
        if scanned == SCANNED_CALLS:
            return RunPage(runs, position)
        if call.agent and call.run_id and (run := (call.agent, call.run_id)) not in seen:
            seen.add(run)
            newest = log.calls(Filter(*run), newest_first=True)
            latest = next(newest, call)
            # A run with a call past the cursor belongs to an earlier page.
            if cursor is None or latest.call_id < cursor:
                if len(runs) == limit:
                    return RunPage(runs, position)
                runs.append(_summarise(log, *run, latest, newest))
        position = call.call_id
    return RunPage(runs, None)


def _summarise(
    log: AuditReader, agent: str, run_id: str, latest: CallRecord, earlier: Iterator[CallRecord]
) -> RunSummary:
    calls = [latest, *islice(earlier, SUMMARISED_CALLS - 1)][::-1]
    state = read_run_state(log, agent, run_id, calls)
    has_earlier = next(earlier, None) is not None
    skipped = log.steps_before(agent, run_id, calls[0].call_id) if has_earlier and run_id != IMPLICIT_RUN else 0
    return RunSummary(
        agent=agent,
        run_id=run_id,
        goal=state.goal,
        parent=state.parent,
        status=state.status,
        first_time=calls[0].time,
        last_time=latest.time,
        calls=len(calls),
        failures=sum(map(has_failed, calls)),
        loops=sum(call.outcome == Code.LOOP_DETECTED for call in calls),
        has_earlier=has_earlier,
        diagnosis=diagnose(calls, state.status, state.ended_at, skipped, plan_history(log, agent, run_id, state)),
    )
