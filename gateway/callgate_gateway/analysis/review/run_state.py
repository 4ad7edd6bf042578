"""What a run's events say of it: its goal, its parent and how it ended."""

from dataclasses import dataclass
from itertools import islice

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.core.call import IMPLICIT_RUN

SCANNED_EVENTS = 5000


@dataclass
class RunState:
    goal: str | None = None
    parent: str | None = None
    status: str | None = None  # completed, failed, cancelled or paused. None if nothing was reported.
    ended_at: str | None = None  # An event id.


def read_run_state(log: AuditReader, agent: str, run_id: str) -> RunState:
    state = RunState()
    # The implicit run is never opened, paused or ended, and its events have no end.
    for event in log.events(agent=agent, run_id=run_id) if run_id != IMPLICIT_RUN else ():
        match event.action:
            case "run_opened":
                state.goal = state.goal or event.detail["goal"]
                state.parent = state.parent or event.detail["parent"]
            case "run_ended":
                state.status, state.ended_at = event.detail["status"], event.event_id
            case "run_paused":
                state.status = "paused"
            case "resume_run":
                state.status = None
    return state


def open_pauses(log: AuditReader, since: float) -> list[EventRecord]:
    """Among the latest events, the pauses of runs that have been neither resumed nor ended. The newest is first."""
    latest: dict[tuple[str, str], EventRecord] = {}
    for event in islice(log.events(since, newest_first=True), SCANNED_EVENTS):
        if event.action in ("run_paused", "resume_run", "run_ended"):
            latest.setdefault((event.detail["agent"], event.detail["run_id"]), event)
    return [event for event in latest.values() if event.action == "run_paused"]
