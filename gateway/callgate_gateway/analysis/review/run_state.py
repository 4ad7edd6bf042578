"""How a run stands, from its events."""

from dataclasses import dataclass, field

from callgate_gateway.analysis.review.plans import Plan, advance, mark_open
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.core.call import IMPLICIT_RUN


@dataclass
class RunState:
    goal: str | None = None
    parent: str | None = None
    status: str | None = None  # completed, failed, cancelled or paused. None if nothing was reported.
    ended_at: str | None = None  # An event id.
    constraints: list[str] = field(default_factory=list)
    plan: Plan | None = None
    rollback: EventRecord | None = None  # The start or the end of the latest.


def read_run_state(log: AuditReader, agent: str, run_id: str) -> RunState:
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
            case "rollback_started" | "rollback_ended":
                state.rollback = event
    if state.plan:
        mark_open(state.plan)
    return state
