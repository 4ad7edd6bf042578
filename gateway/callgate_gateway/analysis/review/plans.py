"""A run's plan and how far it got, from the run's events."""

from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from callgate_gateway.audit.records import EventRecord

StepStatus = Literal["waiting", "open", "failed", "finished", "rolled back"]


class PlanStep(msgspec.Struct):
    definition: dict[str, Any]  # As the log has it, so perhaps redacted.
    status: StepStatus = "waiting"
    failures: int = 0
    reason: str | None = None  # Of the latest failure, until it is finished.
    failed_at: str | None = None  # That failure's event id.
    needs_approval: bool = False
    cannot_undo: bool = False


class Plan(msgspec.Struct):
    set_by: str
    version: int
    steps: dict[str, PlanStep]

    @property
    def finished(self) -> int:
        return sum(step.status == "finished" for step in self.steps.values())


def advance(plan: Plan | None, event: EventRecord) -> Plan | None:
    """The plan after this event. It may be the same one, changed."""
    detail = event.detail
    if event.action == "run_planned":
        return _replanned(plan, detail)
    if plan is None:
        return None
    if step := plan.steps.get(detail.get("step", "")):
        if event.action == "step_finished":
            step.status, step.reason, step.failed_at = "finished", None, None
        elif event.action == "step_failed":
            step.status, step.reason, step.failures = "failed", detail["reason"], step.failures + 1
            step.failed_at = event.event_id
    for step in _named(plan, detail.get("reopened", ())):
        step.status = "rolled back"
    return plan


def mark_open(plan: Plan) -> None:
    """Once, after the last event, as it reads every step."""
    for step in plan.steps.values():
        needed = _named(plan, step.definition.get("needs") or ())
        if step.status == "waiting" and all(each.status == "finished" for each in needed):
            step.status = "open"


def _replanned(old: Plan | None, detail: dict[str, Any]) -> Plan:
    steps = {each["id"]: PlanStep(each) for each in detail["steps"]}
    plan = Plan(detail["set_by"], old.version + 1 if old else 1, steps)
    for name, kept in old.steps.items() if old else ():
        if name in steps and kept.definition == steps[name].definition:
            steps[name] = msgspec.structs.replace(kept, needs_approval=False, cannot_undo=False)
    for step in _named(plan, detail["finished"]):
        step.status = "finished"
    for step in _named(plan, detail["needs_approval"]):
        step.needs_approval = True
    for step in _named(plan, detail["cannot_undo"]):
        step.cannot_undo = True
    return plan


def _named(plan: Plan, names: Iterable[str]) -> list[PlanStep]:
    return [plan.steps[name] for name in names if name in plan.steps]
