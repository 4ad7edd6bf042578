"""A call's two visits to the store: one before it is sent, and one after it ends."""

from dataclasses import dataclass

import msgspec

from gateway.call import IMPLICIT_RUN, Call
from gateway.clock import Clock
from gateway.errors import Code, Error, Executed, Refused
from gateway.events import Events
from gateway.guards import approvals, duplicates, limits, loops, runs
from gateway.guards.admission import Admission, Applicant
from gateway.guards.approvals import Inbox
from gateway.guards.fingerprints import Fingerprints
from gateway.policy.decision import Standing
from gateway.snapshot import Snapshot
from gateway.store.protocol import Store, Transaction
from tool_registry.definition import Effect
from tool_registry.settings import Loop
from tool_registry.tool import Tool

# These say nothing of progress: the agent was told to stop, or never got as far as a call.
_NOT_STEPS = {
    Code.MALFORMED_REQUEST,
    Code.TOO_LARGE,
    Code.LOOP_DETECTED,
    Code.DUPLICATE_CALL,
    Code.BUDGET_EXCEEDED,
    Code.RATE_LIMITED,
}
_DEFAULT_LOOP = Loop()


@dataclass(frozen=True)
class Ledger:
    store: Store
    fingerprints: Fingerprints
    inbox: Inbox
    events: Events
    clock: Clock


class Visit:
    """One call's dealings with the ledger."""

    __slots__ = ("_call", "_held", "_ledger")

    def __init__(self, ledger: Ledger, call: Call) -> None:
        self._ledger = ledger
        self._call = call
        self._held: Admission | None = None

    async def admit(self, tool: Tool, standing: Standing, snapshot: Snapshot, obstacle: Error | None) -> None:
        call, ledger, now = self._call, self._ledger, self._ledger.clock.now()
        call.fingerprint = ledger.fingerprints.of(call.tool_name, call.arguments)
        applicant = Applicant(call, tool, standing, snapshot, ledger.fingerprints, obstacle, now)

        def plan(txn: Transaction) -> Admission:
            txn.fetch_log(self._steps)
            return applicant.plan(txn)

        admission, txn = await ledger.store.transact(call.agent.name, plan, durable=tool.effect is not Effect.READ)
        if admission.awaited and await ledger.inbox.post(admission.awaited):
            await ledger.events.record("approval_requested", None, admission.awaited.to_json())
        if admission.refusal:
            raise Refused(admission.refusal)
        if txn.overspent:
            raise Refused(limits.refusal(tool.name, admission.reserved, txn.counters, now))
        self._held = admission
        call.approved_by = admission.approval.decided_by if admission.approval else None
        # History changes with every call, so a plan that read it would always conflict. It comes back with the
        # commit, and a call that turns out to be a loop gives back what it took.
        if count := self._repeats(txn.logs[self._steps]):
            raise Refused(loops.loop_refusal(call.tool_name, count, None))
        notes = (limits.near_limit_note(meter, spend, txn.counters[spend.key]) for meter, spend in admission.reserved)
        call.notes += [*admission.notes, *filter(None, notes)]

    async def settle(self) -> None:
        call, ledger, error = self._call, self._ledger, self._call.error
        unfinished = call.abandoned or (call.result and call.result.needs_input)
        is_step = not (unfinished or (error and (error.code in _NOT_STEPS or error.retryable)))
        if not is_step and not self._held:
            return
        now = ledger.clock.now()
        call.fingerprint = call.fingerprint or ledger.fingerprints.of(call.tool_name, call.arguments)
        result = ledger.fingerprints.of_bytes(
            call.result.data if call.result else error.message.encode() if error else b""
        )
        line = msgspec.json.encode(loops.Step(now, call.fingerprint, result))

        def plan(txn: Transaction) -> None:
            if self._held:
                self._release(txn, self._held, now)
            if is_step:
                txn.fetch_log(self._steps)
                txn.append(self._steps, line, loops.HISTORY_STEPS, loops.IDLE_SECONDS)

        _, txn = await ledger.store.transact(call.agent.name, plan)
        if not is_step:
            return
        if error and not call.tries and (count := self._repeats(txn.logs[self._steps])):
            call.error = loops.loop_refusal(call.tool_name, count, error)
        elif count := self._repeats(txn.logs[self._steps] + line):
            call.notes.append(loops.loop_note(call.tool_name, count))

    def _release(self, txn: Transaction, held: Admission, now: float) -> None:
        call = self._call
        # A tool that asks for input will be called again for the same piece of work.
        asking = call.result is not None and call.result.needs_input
        unused = call.executed is Executed.NO or asking
        duplicates.settle(txn, held.marks, call)
        if unused and held.approval:
            approvals.save(txn, held.approval, now)
        for meter, spend in held.reserved:
            if meter.measure == "duration":
                txn.spends[spend.key] = meter.add(limits.to_units(max(0.0, now - call.started)), now)
            elif unused and spend.amount and not (asking and meter.measure == "calls"):
                txn.spends[spend.key] = spend._replace(amount=-spend.amount, expires=0, most=None)
        if call.error is None and not asking and call.run_id != IMPLICIT_RUN:
            runs.add_success(txn, call.run_id, call.tool_name)

    @property
    def _steps(self) -> str:
        return f"steps:{self._call.run_id}"

    def _repeats(self, log: bytes) -> int:
        call = self._call
        loop = call.tool.settings.loop if call.tool else _DEFAULT_LOOP
        if not isinstance(loop, Loop):
            return 0
        implicit = call.run_id == IMPLICIT_RUN
        return loops.count_repeats(
            log, call.fingerprint, self._ledger.clock.now(), repeats=loop.repeats, implicit=implicit
        )
