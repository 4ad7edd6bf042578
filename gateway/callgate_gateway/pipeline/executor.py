"""A call's whole path. Every API hands its calls to `Executor.call`; `guards/__init__.py` orders the guards."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from callgate_gateway.core.call import Call, new_id
from callgate_gateway.core.errors import Code, Refused, Unavailable, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome, Replay
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.alternatives import advise, fall_back
from callgate_gateway.pipeline.approval_wait import ApprovalWait
from callgate_gateway.pipeline.authorizing import Authorizer
from callgate_gateway.pipeline.chain import NO_STORE, Chain, crashed
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.sender import Sender
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.users import principal_at, user_of
from callgate_gateway.telemetry.observer import Observer
from callgate_registry.tool import Tool

_CHECKING_COST = 4  # A pattern can cost far more for each byte than reading does.


@dataclass(frozen=True)
class Executor:
    chain_for: Callable[[Call, Snapshot, Tool | None], Chain]
    services: Services
    poller: StatePoller
    sender: Sender
    observer: Observer
    authorizer: Authorizer
    approval_wait: ApprovalWait

    async def call(self, call: Call, snapshot: Snapshot, unlisted: Tool | None = None) -> Outcome:
        """However the call ends, it is settled and recorded. Never cancel this; use `call.caller.leave()`."""
        services, clock, as_given = self.services, self.services.clock, call
        now, began = clock.now(), clock.monotonic()
        chain = self.chain_for(call, snapshot, unlisted)
        trace, end_span = self.observer.spans.begin(call) if self.observer.spans else (call.trace, None)
        call = replace(call, id=new_id(now), started=now, trace=trace)
        if call.agent.jwt:
            call = replace(call, user=user_of(snapshot, call.agent))
        outcome = Outcome(call.id, call.run_id, chain.tool)
        recorder = chain.recording.begin()
        services.callers[call.id] = call.caller

        # Check it, admit it, and send it.
        ticket = credential = None
        try:
            if call.error:
                raise Refused(call.error)
            if monotonic() > self.poller.good_until:  # Another replica may have halted it meanwhile.
                await self.poller.refresh()
            for screen in chain.screens:
                call = screen(call)
            if chain.credentials:
                with chain.bulkhead:
                    call = await offload(call.size_bytes * _CHECKING_COST, chain.check, call)
                # With no slot, so that those who wait for an issuer do not crowd out those who have a token.
                call, credential = await self.authorizer.prepare(call, chain, chain.credentials)
            with chain.bulkhead:
                if credential is None:
                    call = await offload(call.size_bytes * _CHECKING_COST, chain.check, call)
                outcome.notes += call.notes
                ticket = await chain.begin(call, outcome, recorder, credential.refusal if credential else None)
                if call.caller.on_admitted:
                    call.caller.on_admitted(call.id)
                await self.sender.send(ticket, call, chain, snapshot, outcome, credential)
        except Refused as refusal:
            outcome.error = refusal.error
        except Replay as first:
            outcome.replay_of, outcome.result, outcome.error, outcome.notes = first.args
        except Unavailable:
            outcome.error = unavailable(NO_STORE)
        except Exception:
            crashed(call, outcome)
        outcome.abandoned = call.caller.has_left
        outcome.ended = clock.now()

        # Settle it, unless the gateway itself could not admit it: that holds nothing, and has waited once already.
        try:
            if ticket is not None or not (outcome.error and outcome.error.code is Code.GATEWAY_UNAVAILABLE):
                await chain.finish(ticket, call, outcome, recorder)
                if outcome.error:
                    await fall_back(call, outcome, snapshot, self.call)
                    if outcome.answered_by:  # A long result is stored for the user whose it is.
                        upstream = snapshot.tools[outcome.answered_by].upstream
                        call = replace(call, principal=principal_at(snapshot, upstream, call.agent))
                for after in chain.after:
                    await after(call, outcome)
            if outcome.error:
                advise(call, outcome, services, snapshot)
        except Unavailable:
            pass  # The agent is still owed its answer.
        except Exception:
            crashed(call, outcome)

        # Record it.
        try:
            record = recorder.outcome(call, outcome, clock.monotonic() - began)
            if record.result_cut and record.untrusted and outcome.result:
                record.passages = await offload(record.result_cut.bytes, recorder.passages, record, outcome.result)
            await services.audit.end(record)
        finally:
            del services.callers[call.id]
        self.observer.metrics.count_call(record)
        if end_span:
            end_span(record)
        if outcome.error and outcome.error.approval_id:
            del call, recorder, record, end_span  # Thousands may wait at once.
            return await self.approval_wait.hold(as_given, outcome, self.call, unlisted)
        return outcome
