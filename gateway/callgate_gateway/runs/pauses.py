"""When policy stops a run for a person."""

from collections.abc import Iterable
from itertools import takewhile

from callgate_gateway.core.errors import Code
from callgate_gateway.policy.files import Pause
from callgate_gateway.runs.journal import Step
from callgate_gateway.runs.record import Run
from callgate_registry.builtin import BUILTIN_TOOLS

# The agent was made to wait, which is neither a failure nor progress.
_WAITING = {Code.APPROVAL_REQUIRED, Code.HALTED, Code.RATE_LIMITED, Code.IN_PROGRESS, Code.GATEWAY_UNAVAILABLE}
_NOT_ITS_DOING = {*_WAITING, "interrupted", "input_required"}
_BUILT_IN = {tool.name for tool in BUILTIN_TOOLS}


def reason_to_pause(pauses: Iterable[Pause], run: Run, steps: list[Step]) -> str | None:
    """`steps` ends with the call that has just failed."""
    counted = [step for step in steps if step.outcome not in _NOT_ITS_DOING and step.call_id > run.resumed_after]
    # Asking for its own status between failures does not make a run healthy.
    tried = [step for step in counted if step.tool not in _BUILT_IN]
    failures = sum(1 for _ in takewhile(lambda step: step.outcome != "success", reversed(tried)))
    loops = sum(step.outcome == Code.LOOP_DETECTED for step in counted)
    for pause in pauses:
        if pause.overrun and steps[-1].outcome == Code.BUDGET_EXCEEDED:
            return f"running out of time or budget ({pause.id})"
        if pause.loops and loops >= pause.loops:
            return f"{loops} calls were refused as loops ({pause.id})"
        if pause.failures and failures >= pause.failures:
            return f"{failures} failures in a row ({pause.id})"
    return None
