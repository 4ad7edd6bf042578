"""Reading back what a write should have done."""

from msgspec import Struct

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.pipeline.children import Execute, call_child, why_not
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.tool_steps import Known, StepFailure, arguments_of, holds
from callgate_registry.definition import Verify


class Reading(Struct, frozen=True):
    held: bool | None  # None if the check could not run.
    why: str = ""  # If so. Any agent may be told this.


async def check(
    execute: Execute, parent: Call, verify: Verify, known: Known, snapshot: Snapshot, purpose: Purpose = Purpose.VERIFY
) -> Reading:
    try:
        answer = await call_child(execute, parent, purpose, verify.tool, arguments_of(verify, known), snapshot)
        return Reading(None, why_not(answer)) if answer.error else Reading(holds(verify, known, answer.value))
    except StepFailure:
        return Reading(None, "its expressions could not be evaluated")
