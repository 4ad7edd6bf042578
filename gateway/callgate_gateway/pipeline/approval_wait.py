"""Holding a call open until a person decides.

The call has by then been refused and recorded, so it holds no slot, budget or key. Once there is a decision it is made
again from the start, as if its agent had polled at that moment: with its key, the policy and the limits as they are.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from msgspec.structs import replace

from callgate_gateway.config.settings import ApprovalSettings
from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.prefer import Prefer
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.runs import approval_states, record
from callgate_gateway.runs.approval_states import ApprovalState
from callgate_gateway.runs.waiting import run_signal
from callgate_registry.tool import Tool

Execute = Callable[[Call, Snapshot, Tool | None], Awaitable[Outcome]]

_EXPIRY_MARGIN_SECONDS = 0.05


def seconds_to_wait(call: Call, settings: ApprovalSettings) -> float:
    if call.parent_id or call.stands_in_for:  # The call that made it would be held too, with all that it has reserved.
        return 0
    return settings.wait if call.prefer is None or call.prefer.wait_seconds is None else call.prefer.wait_seconds


@dataclass(frozen=True)
class ApprovalWait:
    services: Services
    snapshots: SnapshotManager

    async def hold(self, call: Call, outcome: Outcome, execute: Execute, unlisted: Tool | None) -> Outcome:
        """`call` is as it arrived, and `outcome` its refusal, which stands if no decision comes in time."""
        deadline = monotonic() + seconds_to_wait(call, self.snapshots.snapshot.deployment.settings.approvals)
        caller, waited_for = call.caller, None
        # It waits again only for a new request, as when an identical call has used the approval first.
        while (approval_id := _asked(outcome)) and approval_id != waited_for and monotonic() < deadline:
            waited_for = approval_id
            if caller.on_held and not caller.on_held(approval_id):
                break
            outcome.admission = Admission(approval_id=approval_id)  # The rest is in the audit log, and takes memory.
            try:
                seconds, runs = await self._bounds(call, approval_id, deadline - monotonic())
                check = partial(self._ending, call, outcome, approval_id)
                async with self.services.inbox.waited_for(call, approval_id, seconds):
                    ending = await self.services.waiting.until(call, approval_id, check, seconds, runs, outcome.call_id)
                if ending is None or ending is outcome:
                    break
                again = replace(call, error=ending) if isinstance(ending, Error) else await _with_current_key(call)
            except Unavailable:
                break
            if caller.has_hung_up:
                break
            once = replace(call.prefer or Prefer(), wait_seconds=0)
            outcome = await execute(replace(again, prefer=once), self.snapshots.snapshot, unlisted)
        return outcome

    async def _bounds(self, call: Call, approval_id: str, seconds: float) -> tuple[float, list[str]]:
        """How long to wait at most, and the signals of the runs whose end would end the wait."""
        state, lineage = await self._read(call, approval_id)
        if state:
            seconds = min(seconds, state.expires - self.services.clock.now() + _EXPIRY_MARGIN_SECONDS)
        return seconds, [run_signal(call.agent.name, run.id) for run in lineage]

    async def _ending(self, call: Call, outcome: Outcome, approval_id: str) -> Call | Error | Outcome | None:
        """The call if it is to be judged again, its refusal if it is halted, or its last outcome. None to wait on."""
        assert outcome.tool
        state, lineage = await self._read(call, approval_id)
        try:
            self.services.halts.check(call, outcome.tool, lineage)
        except Refused as refusal:
            return refusal.error
        if state and state.status == "expired":
            outcome.error = _expired(state)
            return outcome
        return None if state and state.status == "pending" and not any(run.stopped for run in lineage) else call

    async def _read(self, call: Call, approval_id: str) -> tuple[ApprovalState | None, list[Run]]:
        return await self.services.store.transact(
            call.agent.name, lambda txn: (approval_states.load(txn, approval_id), record.lineage_of(txn, call.run_id))
        )


async def _with_current_key(call: Call) -> Call:
    """The agent may have lost its key or a role meanwhile, or its token may have expired."""
    holder = await call.caller.identify() if call.caller.identify else call.agent
    if isinstance(holder, Agent) and holder.name == call.agent.name:
        return replace(call, agent=holder)
    return replace(call, error=Error(Code.UNAUTHENTICATED, "Your key is no longer valid.", "Report it to the user."))


def _asked(outcome: Outcome) -> str | None:
    """The repeat of an irreversible call is not held: its agent did not ask for a person, and needs to hear so."""
    error = outcome.error
    if error and error.code is Code.APPROVAL_REQUIRED and error.executed is Executed.NO:
        return error.approval_id  # Its own, or that of the read which must go before it.
    return None


def _expired(state: ApprovalState) -> Error:
    message = f"{state.tool} was not called: request {state.approval_id} expired before anyone decided it."
    return Error(
        Code.APPROVAL_REQUIRED, message, "Tell the user. To ask anew, send the same call again.", retryable=True
    )
