"""A call's two visits to the store: one before it is sent, and one after it ends."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from callgate_gateway.audit.events import Events
from callgate_gateway.audit.redaction import ForApprover
from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Code, Executed, Refused, Unavailable, shorten
from callgate_gateway.core.offload import offload
from callgate_gateway.guards import approvals, duplicates, limits, loops, pending_writes
from callgate_gateway.guards.admission import Admission, Applicant
from callgate_gateway.guards.approvals import Inbox
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import CompiledPolicy
from callgate_gateway.policy.matching import selects_agent
from callgate_gateway.resilience.failures import may_have_happened
from callgate_gateway.runs import access, journal, record
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.pauses import reason_to_pause
from callgate_gateway.runs.record import Run
from callgate_gateway.runs.store import RunStore
from callgate_gateway.store.protocol import Spend, Store, Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_LOSES_THE_THREAD = (Code.LOOP_DETECTED, Code.BUDGET_EXCEEDED)
_WAITS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)  # For the same write to end on another replica.


@dataclass(frozen=True)
class Ledger:
    store: Store
    fingerprints: Fingerprints
    inbox: Inbox
    runs: RunStore
    events: Events
    clock: Clock
    in_flight: dict[str, Call] = field(default_factory=dict)  # The writes of this process, by id.


class Visit:
    """One call's dealings with the ledger."""

    __slots__ = (
        "_call",
        "_for_approver",
        "_held",
        "_history",
        "_ledger",
        "_lineage",
        "_shown_arguments",
        "_snapshot",
        "_storing",
    )

    def __init__(self, ledger: Ledger, call: Call, snapshot: Snapshot, shown_arguments: Callable[[], Any]) -> None:
        self._ledger = ledger
        self._call = call
        self._snapshot = snapshot
        self._shown_arguments = shown_arguments
        self._for_approver: Any = None
        self._held: Admission | None = None
        self._history: bytes | None = None
        self._lineage: list[Run] = []
        self._storing: Awaitable[None] | None = None

    async def admit(self, tool: Tool, compiled: CompiledPolicy) -> None:
        """Raises Refused or Replay. Nothing may be sent until `stored` has returned."""
        call, fingerprints = self._call, self._ledger.fingerprints
        call.approvable = await offload(call.size_bytes, lambda: fingerprints.spellings(tool, call.arguments))
        call.spellings = call.approvable
        if tool.effect is Effect.IRREVERSIBLE or (tool.effect is Effect.WRITE and tool.schema.has_defaults):
            more = await offload(call.size_bytes, lambda: fingerprints.equivalents(tool, call.arguments, call.request))
            call.spellings = tuple(dict.fromkeys((*call.approvable, *more)))
        call.fingerprint = call.spellings[0]
        call.key_digest = call.idempotency_key and fingerprints.of("key", call.agent.name, call.idempotency_key)
        if tool.effect is Effect.WRITE:
            self._ledger.in_flight[call.id] = call
        if tool.effect is Effect.IRREVERSIBLE or any(rule.decision == "require_approval" for rule in compiled.rules):
            view = ForApprover(self._snapshot.redactor)
            self._for_approver = await offload(call.size_bytes, lambda: view.value(call.arguments, tool.schema))
        for seconds in _WAITS_SECONDS:
            try:
                return await self._admit(tool, compiled)
            except pending_writes.RunningElsewhere:
                await self._ledger.clock.sleep(seconds)
        return await self._admit(tool, compiled)

    async def _admit(self, tool: Tool, compiled: CompiledPolicy) -> None:
        call, ledger, now = self._call, self._ledger, self._ledger.clock.now()
        fingerprints, history_key = ledger.fingerprints, f"loops:{call.run_id}"
        shown = self._shown_arguments()
        surroundings = (
            self._snapshot,
            fingerprints,
            (shown, self._for_approver or shown),
            ledger.in_flight,
            ledger.store.shared,
        )
        applicant = Applicant(call, tool, compiled, *surroundings, now)

        def plan(txn: Transaction) -> Admission:
            txn.fetch_log(history_key)
            return applicant.plan(txn)

        def undo(txn: Transaction, admission: Admission) -> None:
            self._release(txn, admission, now)

        durable = tool.effect is not Effect.READ
        admission, txn = await ledger.store.transact(call.agent.name, plan, durable=durable, wait=False, undo=undo)
        self._storing = txn.storing
        if admission.ending:
            await self.stored()
        if decision := admission.decision:
            call.rule, call.verdict, call.shadow = decision.rule_id, decision.verdict, admission.shadow
            call.allowed_by = decision.allowed_by
        self._history = txn.logs[history_key]
        self._enter(admission.lineage)
        if txn.overspent:
            raise Refused(admission.duplicate or limits.refusal(tool.name, admission.reserved, txn.counters, now))
        if admission.ending:
            raise await self._refusal(admission, now)
        self._held = admission
        call.approval_id = admission.approval.id if admission.approval else None
        call.upstream_key = admission.write.upstream_key if admission.write else None
        call.approved_by = admission.approval.decided_by if admission.approval else None
        # History changes with every call, so a plan that read it would always conflict. It comes back with the
        # commit, and a call that turns out to be a loop gives back what it took.
        if refusal := loops.refusal(call, self._history, fingerprints, now):
            raise Refused(refusal)
        call.notes += admission.notes
        for meter, spend in admission.reserved:
            if note := limits.near_limit_note(meter, spend, txn.counters[spend.key]):
                call.notes.append(note)

    async def _refusal(self, admission: Admission, now: float) -> Exception:
        """Asks a person, if that is what the call waits for."""
        call, ledger, request, duplicate = self._call, self._ledger, admission.request, admission.duplicate
        assert admission.ending and self._history is not None
        if request and request.status == "pending":
            try:
                if loop := loops.refusal(call, self._history, ledger.fingerprints, now):
                    raise Refused(loop)
                if await ledger.inbox.post(request):
                    await ledger.events.record("approval_requested", None, request.to_json())
            except Refused as refusal:
                return Refused(duplicate) if duplicate else refusal
        call.approval_id = request.id if request else None
        if duplicate:
            return Refused(approvals.refusal_of_repeat(request, duplicate) if request else duplicate)
        return admission.ending

    async def stored(self) -> None:
        """Waits for the latest write, which meanwhile shares its wait with an audit record. Raises Unavailable."""
        storing, self._storing = self._storing, None
        try:
            if storing:
                await storing
        except Unavailable:
            self._held = None  # It was never taken, so it must not be given back.
            raise

    async def settle(self) -> None:
        try:
            await self._settle()
        finally:
            self._ledger.in_flight.pop(self._call.id, None)

    async def _settle(self) -> None:
        await self.stored()
        call, ledger, now = self._call, self._ledger, self._ledger.clock.now()
        if self._held is None and call.error and call.error.code is Code.GATEWAY_UNAVAILABLE:
            return  # It has nothing to give back, and may have waited for the store once already.
        named, history_key = call.run_id != IMPLICIT_RUN, f"loops:{call.run_id}"
        if not call.fingerprint:
            call.fingerprint = await offload(
                call.size_bytes, lambda: ledger.fingerprints.of(call.tool_name, call.arguments)
            )
        size_bytes = call.size_bytes + (len(call.result.data) if call.result else 0)
        line = await offload(size_bytes, lambda: loops.step(call, ledger.fingerprints, now))
        pausing = named and call.error is not None and bool(self._snapshot.deployment.policy.pauses)
        if line and self._history is None:
            # Refused before admission, so it is not yet known whether it is a loop, nor what its run is for.
            await self._look_up(history_key, now)
        if line and self._history is not None:
            line = loops.review(call, self._history, line, ledger.fingerprints, now)

        def plan(txn: Transaction) -> journal.Step | None:
            if self._held:
                self._release(txn, self._held, now)
            if line:
                txn.append(history_key, line, loops.HISTORY_STEPS, loops.IDLE_SECONDS)
            if pausing:
                txn.fetch_log(journal.steps_key(call.run_id))
            return journal.add_step(txn, call, self._shown_arguments(), now) if named and self._lineage else None

        if self._held or line or (named and self._lineage):
            step, txn = await ledger.store.transact(call.agent.name, plan, wait=False, insist=self._held is not None)
            self._storing = txn.storing
            if pausing and step:
                await self._pause_if_due([*journal.read_steps(txn.logs[journal.steps_key(call.run_id)]), step])
        if call.error and call.error.code in _LOSES_THE_THREAD and (goal := access.goal_of(self._lineage)):
            call.error.next_step += f" Your goal: {shorten(goal, 500)}"

    async def _look_up(self, history_key: str, now: float) -> None:
        def plan(txn: Transaction) -> list[Run]:
            txn.fetch_log(history_key)
            return record.lineage_of(txn, self._call.run_id, now)

        lineage, txn = await self._ledger.store.transact(self._call.agent.name, plan)
        self._history = txn.logs[history_key]
        self._enter(lineage)

    def _enter(self, lineage: list[Run]) -> None:
        self._lineage = lineage
        self._call.lineage = tuple([run.id for run in lineage])
        self._call.scope = access.scope_of(lineage)

    def _release(self, txn: Transaction, held: Admission, now: float) -> None:
        call = self._call
        assert call.tool
        # A tool that asks for input will be called again for the same piece of work.
        asking = call.result is not None and call.result.needs_input
        unused = call.executed is Executed.NO or asking
        duplicates.settle(txn, held.claims, call, call.tool, unused=unused)
        if held.write:
            pending_writes.settle(txn, held.write, call, now, unused=unused)
        if unused and held.approval:
            approvals.save(txn, held.approval, now)
        for meter, spend in held.reserved:
            if meter.measure == "duration":
                txn.spends[spend.key] = meter.add(limits.to_units(max(0.0, now - call.started)), now)
            elif unused and spend.amount and not (asking and meter.measure == "calls"):
                txn.spends[spend.key] = Spend(spend.key, spend.bucket, -spend.amount, 0)
        if held.in_doubt:
            journal.close_doubt(txn, call, resolved=not may_have_happened(call, call.error))
        if call.error is None and not unused and call.run_id != IMPLICIT_RUN:
            record.add_success(txn, call.run_id, call.tool_name)
            if call.tool.effect is Effect.READ and call.tool.route and not (call.stands_in_for or call.abandoned):
                pending_writes.note_read(txn, call, call.tool)

    async def _pause_if_due(self, steps: list[journal.Step]) -> None:
        call, ledger = self._call, self._ledger
        pauses = [pause for pause in self._snapshot.deployment.policy.pauses if selects_agent(pause, call.agent)]
        reason = reason_to_pause(pauses, self._lineage[0], steps)
        if reason and await ledger.runs.pause(call.agent.name, call.run_id, reason):
            call.notes.append(f"This run is now paused for a person, after {reason}. Stop and tell the user.")
            await ledger.events.record(
                "run_paused", None, {"agent": call.agent.name, "run_id": call.run_id, "reason": reason}
            )
