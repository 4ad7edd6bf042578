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
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.prefer import Prefer
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.snapshot_manager import SnapshotManager
from callgate_gateway.runs import approval_states, record
from callgate_gateway.runs.approval_states import ApprovalState
from callgate_gateway.runs.waiting import run_signal
from callgate_gateway.store.protocol import Transaction

_EXPIRY_MARGIN_SECONDS = 0.05


def seconds_to_wait(call: Call, settings: ApprovalSettings) -> float:
    if call.parent_id or call.stands_in_for:  # The call that made it would be held too, with all that it has reserved.
        return 0
    return settings.wait if call.prefer is None or call.prefer.wait_seconds is None else call.prefer.wait_seconds


@dataclass(frozen=True)
class ApprovalWait:
    services: Services
    snapshots: SnapshotManager

    async def hold(
        self, call: Call, outcome: Outcome, execute: Callable[[Call, Snapshot], Awaitable[Outcome]]
    ) -> Outcome:
        """`call` is as it arrived, and `outcome` its refusal, which stands if no decision comes in time."""
        deadline = monotonic() + seconds_to_wait(call, self.snapshots.snapshot.deployment.settings.approvals)
        call = replace(call, prefer=replace(call.prefer or Prefer(), wait_seconds=0))
        caller, waited_for = call.caller, None
        # It waits again only for a new request, as when an identical call has used the approval first.
        while (approval_id := _asked(outcome)) and approval_id != waited_for and monotonic() < deadline:
            waited_for = approval_id
            if caller.on_held and not caller.on_held(approval_id):
                break
            try:
                again = await self._wait(call, outcome, approval_id, deadline - monotonic())
            except Unavailable:
                break
            if again is None or caller.has_hung_up:
                break
            outcome = await execute(again, self.snapshots.snapshot)
        return outcome

    async def _wait(self, call: Call, outcome: Outcome, approval_id: str, seconds: float) -> Call | None:
        """The call to make, perhaps only for its refusal to be recorded. None if `outcome` stands."""
        services, agent = self.services, call.agent.name
        read = partial(services.store.transact, agent, partial(_read, approval_id, call.run_id))
        state, lineage = await read()

        async def has_ended() -> bool | None:
            nonlocal state, lineage
            state, lineage = await read()
            is_pending = state and state.status == "pending"
            stopped = any(run.stopped for run in lineage) or self._halt(call, outcome, lineage)
            return True if stopped or not is_pending else None

        if state:
            seconds = min(seconds, state.expires - services.clock.now() + _EXPIRY_MARGIN_SECONDS)
        runs = [run_signal(agent, run.id) for run in lineage]
        if not await services.waiting.until(replace(call, id=outcome.call_id), approval_id, has_ended, seconds, runs):
            return None
        if state and state.status == "expired":
            outcome.error = _expired(state)
            return None
        if halt := self._halt(call, outcome, lineage):
            return replace(call, error=halt)
        holder = await call.caller.identify() if call.caller.identify else call.agent
        if isinstance(holder, Agent) and holder.name == agent:
            return replace(call, agent=holder)
        return replace(
            call, error=Error(Code.UNAUTHENTICATED, "Your key is no longer valid.", "Report it to the user.")
        )

    def _halt(self, call: Call, outcome: Outcome, lineage: list[Run]) -> Error | None:
        assert outcome.tool
        try:
            self.services.halts.check(call, outcome.tool, lineage)
        except Refused as refusal:
            return refusal.error
        return None


def _asked(outcome: Outcome) -> str | None:
    """The repeat of an irreversible call is not held: its agent did not ask for a person, and needs to hear so."""
    error = outcome.error
    if error and error.code is Code.APPROVAL_REQUIRED and error.executed is Executed.NO:
        return error.approval_id  # Its own, or that of the read which must go before it.
    return None


def _read(approval_id: str, run_id: str, txn: Transaction) -> tuple[ApprovalState | None, list[Run]]:
    return approval_states.load(txn, approval_id), record.lineage_of(txn, run_id)


def _expired(state: ApprovalState) -> Error:
    message = f"{state.tool} was not called: request {state.approval_id} expired before anyone decided it."
    return Error(
        Code.APPROVAL_REQUIRED, message, "Tell the user. To ask anew, send the same call again.", retryable=True
    )
