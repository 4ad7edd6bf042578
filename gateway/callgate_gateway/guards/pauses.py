"""Stopping a run for a person, when policy says so."""

from collections.abc import Iterable
from itertools import takewhile
from typing import Self

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.plurals import counted
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Context, Guard, Services
from callgate_gateway.policy.files import Pause
from callgate_gateway.policy.matching import selects_agent
from callgate_gateway.runs import journal
from callgate_registry.builtin import BUILTIN_TOOLS

# The agent was made to wait, which is neither a failure nor progress.
_WAITING = {Code.APPROVAL_REQUIRED, Code.HALTED, Code.RATE_LIMITED, Code.IN_PROGRESS, Code.GATEWAY_UNAVAILABLE}
_NOT_ITS_DOING = {*_WAITING, "interrupted", "input_required"}
_BUILT_IN = {tool.name for tool in BUILTIN_TOOLS}


class Pauses(Guard):
    pauses: list[Pause]
    services: Services

    @classmethod
    def build(cls, context: Context) -> Self | None:
        pauses = [pause for pause in context.deployment.policy.pauses if selects_agent(pause, context.agent)]
        return cls(pauses, context.services) if pauses else None

    async def after(self, call: Call, outcome: Outcome) -> None:
        if outcome.error is None or call.run_id == IMPLICIT_RUN:
            return
        agent, runs = call.agent.name, self.services.runs
        steps = await runs.recent_steps(agent, call.run_id)
        reason = _reason_to_pause(self.pauses, outcome.admission.lineage[0], steps, outcome.error)
        if reason and await runs.pause(agent, call.run_id, reason):
            outcome.notes.append(f"This run is now paused for a person, after {reason}. Stop and tell the user.")
            detail = {"agent": agent, "run_id": call.run_id, "reason": reason}
            await self.services.events.record("run_paused", None, detail)


def _reason_to_pause(pauses: Iterable[Pause], run: Run, steps: list[journal.RecentStep], error: Error) -> str | None:
    recent = [step for step in steps if step.outcome not in _NOT_ITS_DOING and step.call_id > run.resumed_after]
    # Asking for its own status between failures does not make a run healthy.
    tried = [step for step in recent if step.tool not in _BUILT_IN]
    failures = sum(1 for _ in takewhile(lambda step: step.outcome != "success", reversed(tried)))
    loops = sum(step.outcome == Code.LOOP_DETECTED for step in recent)
    for pause in pauses:
        if pause.overrun and error.code is Code.BUDGET_EXCEEDED:
            return f"running out of time or budget ({pause.id})"
        if pause.loops and loops >= pause.loops:
            return f"{counted(loops, 'call was refused as a loop', 'calls were refused as loops')} ({pause.id})"
        if pause.failures and failures >= pause.failures:
            return f"{counted(failures, 'failure', 'failures in a row')} ({pause.id})"
    return None
