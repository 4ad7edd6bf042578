"""A call's whole path. Every API hands its calls to `Executor.call`; `guards/__init__.py` orders the guards."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from time import monotonic

from msgspec.structs import replace

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.recorder import Recorder
from callgate_gateway.core.call import Call, Caller, new_id
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Code, Refused, Unavailable, Wait, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Admission, Outcome, Replay
from callgate_gateway.pipeline.alternatives import advise
from callgate_gateway.pipeline.chain import Chain, crashed
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.sender import Sender
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.store.protocol import Store, Ticket, Transaction
from callgate_gateway.telemetry.observer import Observer

log = logging.getLogger("callgate")

_WAITS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)
_CHECKING_COST = 4  # A pattern can cost far more for each byte than reading does.
_TOOL_IS_OUT = (Code.CIRCUIT_OPEN, Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT)


@dataclass(frozen=True)
class Executor:
    chain_for: Callable[[Call, Snapshot], Chain]
    store: Store
    audit: AuditLog
    poller: StatePoller
    sender: Sender
    observer: Observer
    clock: Clock
    callers: dict[str, Caller]

    async def call(self, call: Call, snapshot: Snapshot) -> Outcome:
        """However the call ends, it is settled and recorded. Never cancel this; use `call.caller.leave()`."""
        now, began, chain = self.clock.now(), self.clock.monotonic(), self.chain_for(call, snapshot)
        trace, end_span = self.observer.spans.begin(call) if self.observer.spans else (call.trace, None)
        call = replace(call, id=new_id(now), started=now, trace=trace)
        outcome, recorder = Outcome(call.id, call.run_id, chain.tool), chain.recording.begin()
        ticket, self.callers[call.id] = None, call.caller
        try:
            if call.error:
                raise Refused(call.error)
            with chain.pools:
                if monotonic() > self.poller.good_until:
                    await self.poller.refresh()
                call = await offload(call.size_bytes * _CHECKING_COST, chain.on_request, call)
                outcome.notes += call.notes
                ticket = await self._begin(call, chain, outcome, recorder)
                await self.sender.send(ticket, call, chain, snapshot, outcome)
        except Refused as refusal:
            outcome.error = refusal.error
        except Replay as first:
            outcome.replay_of, outcome.result, outcome.error, outcome.notes = first.args
        except Unavailable:
            outcome.error = unavailable("the gateway cannot reach its store or its audit log")
        except Exception:
            crashed(call, outcome)
        outcome.abandoned, outcome.ended = call.caller.has_left, self.clock.now()
        try:
            if outcome.error and outcome.error.code in _TOOL_IS_OUT and not (call.stands_in_for or outcome.abandoned):
                await self._fall_back(call, snapshot, outcome)
            await self._finish(ticket, call, chain, outcome, recorder)
            if outcome.error:
                advise(call, outcome, chain.context.services, snapshot)
        except Exception:
            log.exception("Call %s could not be settled", call.id)
        try:
            record = recorder.outcome(call, outcome, self.clock.monotonic() - began)
            await self.audit.end(record)
        finally:
            del self.callers[call.id]
        self.observer.metrics.count_call(record)
        if end_span:
            end_span(record)
        return outcome

    async def _begin(self, call: Call, chain: Chain, outcome: Outcome, recorder: Recorder) -> Ticket:
        """Admits the call and records its intent: a crash after sending must leave evidence."""

        def confirm(txn: Transaction, admission: Admission) -> Callable[[], Awaitable[None]]:
            chain.confirm(call, outcome, txn, admission)
            return partial(self.audit.begin, recorder.intent(call, admission), synced=chain.writes)

        outcome.admission.arguments, waits = recorder.arguments(call), iter(_WAITS_SECONDS)
        while True:
            try:
                admit = partial(chain.admit, call, outcome)
                ticket = await self.store.begin(call.agent.name, admit, confirm, sync=chain.writes)
            except Wait:
                if (seconds := next(waits, None)) is None:
                    raise
                await self.clock.sleep(seconds)
            else:
                outcome.admission.admitted = True
                outcome.notes += outcome.admission.notes
                return ticket

    async def _fall_back(self, call: Call, snapshot: Snapshot, outcome: Outcome) -> None:
        """One hop, as a call of its own. If that fails too, the first error stands."""
        if name := outcome.tool and outcome.tool.fallback:
            about = call.agent, call.api, name, call.arguments, call.run_id, None, call.trace, call.size_bytes
            second = await self.call(Call(*about, stands_in_for=call.id), snapshot)
            if second.error is None:
                outcome.result, outcome.error, outcome.answered_by = second.result, None, name
                outcome.needs_input = second.needs_input
                outcome.notes += [f"{call.tool_name} is unavailable, so {name} answered in its place.", *second.notes]

    async def _finish(
        self, ticket: Ticket | None, call: Call, chain: Chain, outcome: Outcome, recorder: Recorder
    ) -> None:
        agent, settle = call.agent.name, partial(chain.settle, call, outcome)
        try:
            if ticket is None:
                if outcome.error and outcome.error.code is Code.GATEWAY_UNAVAILABLE:
                    return  # It has nothing to give back, and may have waited for the store once already.
                if not outcome.admission.lineage:  # A refusal is a step of its run too, and may be a loop.
                    outcome.admission.arguments = recorder.arguments(call)
                    outcome.admission = await self.store.transact(agent, partial(chain.admit, call, outcome))
                outcome.admission.holds.clear()
            size_bytes = call.size_bytes + (len(outcome.result.data) if outcome.result else 0)
            await offload(size_bytes, chain.on_result, call, outcome)
            await (self.store.finish(ticket, settle) if ticket is not None else self.store.transact(agent, settle))
            for after in chain.after:
                await after(call, outcome)
        except Unavailable:
            pass  # The agent is still owed its answer.
