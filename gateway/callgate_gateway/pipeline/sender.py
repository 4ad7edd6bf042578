"""Sending a call: attempts and waits inside one deadline, behind the tool's circuit. The only layer that retries."""

import asyncio
import random
from collections import defaultdict
from functools import partial
from time import monotonic

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Executed, Refused, Unavailable, unavailable
from callgate_gateway.core.offload import LARGE_BYTES, in_thread
from callgate_gateway.core.outcome import Outcome, Try
from callgate_gateway.core.result import REMOVED, HttpReply, Result, json_result, scrubbed
from callgate_gateway.core.trace import TRACEPARENT
from callgate_gateway.masking.messages import mask_messages
from callgate_gateway.pipeline.asking import Asking, Countdown
from callgate_gateway.pipeline.authorizing import Authorizer, Credential
from callgate_gateway.pipeline.builtin_tools import run_builtin
from callgate_gateway.pipeline.chain import NO_STORE, Chain
from callgate_gateway.pipeline.poller import StatePoller
from callgate_gateway.pipeline.read_back import ReadBack
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.resilience.breaker import Permits
from callgate_gateway.resilience.error_messages import CHECK_FIRST, circuit_open, describe_failure
from callgate_gateway.resilience.retry import (
    SUCCESS,
    Classification,
    backoff_seconds,
    classify,
    has_attempts,
    may_resend,
)
from callgate_gateway.resilience.retry_budget import RetryBudget
from callgate_gateway.runs.halts import Halts
from callgate_gateway.store.protocol import Ticket
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute


class Sender:
    def __init__(self, halts: Halts, poller: StatePoller, clock: Clock, authorizer: Authorizer) -> None:
        self._authorizer = authorizer
        self._halts = halts
        self._poller = poller
        self._clock = clock
        self._budgets: dict[str, RetryBudget] = defaultdict(RetryBudget)

    async def send(
        self, _: Ticket, call: Call, chain: Chain, snapshot: Snapshot, outcome: Outcome, credential: Credential | None
    ) -> None:
        """Sets the result, or raises Refused. Either way `outcome.executed` is true to what happened."""
        tool = chain.context.tool
        if self._halts.active or monotonic() > self._poller.good_until:
            await self._check_halts(call, chain, outcome)
        if tool.route is None:
            value = await run_builtin(call, outcome.admission.lineage, snapshot, chain.context.services)
            outcome.result = json_result(value)
            outcome.executed, outcome.tries = Executed.YES, [Try("success", 0)]
            return
        read_back = ReadBack(call, outcome, chain.context, snapshot) if chain.has_steps else None
        if read_back or chain.before_send:
            await self._prepare(call, chain, outcome, read_back)
        if (permits := chain.circuits.admit(call)) is None:
            raise Refused(circuit_open(tool, chain.circuits.wait_seconds(call.agent.name, call)))
        ended = None
        try:
            if read_back:
                delivery, ended, asking = await self._rounds(read_back, chain, permits, credential)
            else:
                delivery, ended, asking = await self._attempts(call, chain, outcome, permits, credential)
        finally:
            if ended is not SUCCESS or not chain.circuits.all_healthy:
                chain.circuits.settle(call, permits, ended)
        if (reply := delivery.reply) is not None:
            data = reply.body if isinstance(reply, HttpReply) else msgspec.json.encode(reply.result)
            given = reply, data, chain.scrubbers[ended is not SUCCESS]
            result: Result = scrubbed(*given) if len(data) <= LARGE_BYTES else await in_thread(scrubbed, *given)
            outcome.result = result
            outcome.needs_input = result.kind == "mcp" and result.value.get("resultType") == "input_required"
            if result.data is not data:
                outcome.notes.append(REMOVED)
        is_answered = (ended is SUCCESS or delivery.fault is Fault.TOO_LARGE) and outcome.executed is Executed.YES
        if read_back and is_answered and not (outcome.recovered or outcome.needs_input):
            await read_back.after_answer()
        if ended is not SUCCESS:
            outcome.rejected = outcome.executed is Executed.YES and (
                delivery.rejected or delivery.fault is Fault.STATUS
            )
            error = describe_failure(outcome, tool, delivery, ended)
            if asking:
                asking.explain(error)
            raise Refused(error)

    async def _prepare(self, call: Call, chain: Chain, outcome: Outcome, read_back: ReadBack | None) -> None:
        if read_back:
            await read_back.prepare()
        for hook in chain.before_send:
            await hook(call, outcome)
        await self._check_halts(call, chain, outcome)  # Those took time.

    async def _rounds(
        self, read_back: ReadBack, chain: Chain, permits: Permits, credential: Credential | None
    ) -> tuple[Delivery, Classification, Asking | None]:
        """A write that is proved not to have happened is sent again, with a new deadline: a timeout used up the old."""
        call, outcome, tool = read_back.call, read_back.outcome, chain.context.tool
        last_start, wait = self._clock.monotonic() + tool.round_seconds, 0.0
        while True:
            delivery, ended, _ = sent = await self._attempts(call, chain, outcome, permits, credential, wait)
            if outcome.executed is not Executed.UNKNOWN:
                return sent
            await read_back.after_silence()
            if outcome.recovered:
                return Delivery(), SUCCESS, None
            has_tries = len(outcome.tries) < tool.settings.retry.attempts and not permits.probe
            if not (outcome.unused and ended.transient and has_tries):
                return sent
            if (paused := await self._pause(call, chain, outcome, permits, delivery, last_start)) is None:
                return sent
            wait = paused
            read_back.send_again()

    async def _attempts(
        self,
        call: Call,
        chain: Chain,
        outcome: Outcome,
        permits: Permits,
        credential: Credential | None,
        wait: float = 0.0,
    ) -> tuple[Delivery, Classification, Asking | None]:
        tool, clock, tries = chain.context.tool, self._clock, outcome.tries
        retry, budget, began = tool.settings.retry, self._budgets[tool.upstream], clock.monotonic()
        deadline, renewals = began + tool.settings.timeout, 0
        if not tries:
            budget.count_call(began)
        while True:
            in_doubt = outcome.executed is Executed.UNKNOWN
            outcome.executed = Executed.UNKNOWN  # Stays so if the attempt ends in a way that nobody foresaw.
            delivery, ended, asking = await self._attempt(call, chain, outcome, credential, deadline - began)
            outcome.executed = Executed.UNKNOWN if in_doubt and ended is not SUCCESS else ended.executed
            now = clock.monotonic()
            tries.append(Try(ended.label, round((now - began) * 1e5) / 100, round(wait * 1e5) / 100))
            if asking and asking.kinds:
                tries[-1].asked = asking.kinds
                deadline += asking.countdown.paused_seconds
                if asking.is_dropped and asking.was_halted:
                    await self._check_halts(call, chain, outcome)
            if credential and credential.token and not renewals and ended.label == "http_401":
                # The request was turned away unread, so even a write can go again.
                outcome.executed, renewals, wait = Executed.UNKNOWN if in_doubt else Executed.NO, 1, 0.0
                await self._renew(call, chain, outcome, credential, deadline - now)
                began = clock.monotonic()
                continue
            # A probe is a single request: its job is to find out, not to add load.
            if (
                ended is SUCCESS
                or not may_resend(tool, ended)
                or not has_attempts(retry, len(tries) - renewals, to_deadline=call.retries_to_deadline)
                or permits.probe
            ):
                return delivery, ended, asking
            if (paused := await self._pause(call, chain, outcome, permits, delivery, deadline)) is None:
                return delivery, ended, asking
            wait, began = paused, clock.monotonic()

    async def _pause(
        self, call: Call, chain: Chain, outcome: Outcome, permits: Permits, delivery: Delivery, deadline: float
    ) -> float | None:
        """Waits for the next attempt, and says how long. None if there is to be none."""
        tool, clock, now = chain.context.tool, self._clock, self._clock.monotonic()
        wait = max(backoff_seconds(tool.settings.retry, len(outcome.tries), random.random()), delivery.retry_after or 0)
        if call.caller.has_left or now + wait >= deadline or not self._budgets[tool.upstream].take_retry(now):
            return None
        await clock.sleep(wait)
        try:
            await self._check_halts(call, chain, outcome)
        except Unavailable:
            return None
        return None if call.caller.has_left or not permits.is_current or clock.monotonic() >= deadline else wait

    async def _renew(self, call: Call, chain: Chain, outcome: Outcome, credential: Credential, seconds: float) -> None:
        assert chain.credentials
        tool = chain.context.tool
        try:
            await self._authorizer.fetch(call, tool, chain.credentials, credential, seconds)
        except (Refused, Unavailable) as failure:
            error = failure.error if isinstance(failure, Refused) else unavailable(NO_STORE)
            error.executed = outcome.executed
            if outcome.executed is Executed.UNKNOWN:
                error.message = f"An earlier attempt got no answer. On the next, {error.message}"
                if not tool.effect.repeatable:
                    error.next_step, error.retryable, error.retry_after = CHECK_FIRST, False, None
            raise Refused(error) from None
        await self._check_halts(call, chain, outcome)

    async def _attempt(
        self, call: Call, chain: Chain, outcome: Outcome, credential: Credential | None, seconds: float
    ) -> tuple[Delivery, Classification, Asking | None]:
        tool, caller = chain.context.tool, call.caller
        assert chain.send
        # Hanging up on an HTTP write would not undo it, only lose its outcome. MCP can really cancel, but a caller that
        # sent an idempotency key means to come back for the answer.
        is_mcp = isinstance(tool.route, McpRoute)
        cancels = tool.effect is Effect.READ or (is_mcp and not call.idempotency_key)
        if cancels and caller.has_left:
            return Delivery(fault=Fault.TIMEOUT), Classification("cancelled", Executed.NO), None
        headers = {TRACEPARENT: call.trace.traceparent} if call.trace else {}
        if tool.settings.idempotency_header and tool.idempotency_header:
            headers[tool.idempotency_header] = outcome.admission.upstream_key or call.key_digest or call.id
        listeners = caller.on_progress, caller.log_listener, caller.round_trip
        attempt = Attempt(
            call.arguments, headers, *listeners, call.request, call.agent.name, call.run_id, outcome.notes
        )
        if credential:
            headers |= credential.headers
            attempt.identity = credential.identity
        task, is_cut = asyncio.current_task(), False
        assert task

        def cut_short() -> None:
            nonlocal is_cut
            is_cut = is_cut or task.cancel()

        # The deadline and a caller who leaves end it the same way. `asyncio.timeout` would be 3% of a call's cost.
        timer: Countdown | asyncio.TimerHandle
        asking, caller.on_leave = None, cut_short if cancels else None
        if is_mcp:
            timer, check_halts = Countdown(seconds, cut_short), partial(self._check_halts, call, chain, outcome)
            asking = Asking(call, attempt, chain.scrubbers[False], timer, check_halts)
            attempt.ask, attempt.tell, attempt.conversation = asking.ask, caller.tell, caller.conversation
            if caller.ask and caller.round_trip:
                attempt.capabilities = caller.round_trip.capabilities
            if chain.masks:
                mask_messages(attempt, chain.masks)
        else:
            timer = task.get_loop().call_later(seconds, cut_short)
        try:
            delivery = await chain.send(attempt)
        except asyncio.CancelledError:
            if not is_cut or task.uncancel():
                raise
            delivery = Delivery(fault=Fault.TIMEOUT)
            if (cancels and caller.has_left) or (asking and asking.is_dropped):
                return delivery, Classification("cancelled", Executed.UNKNOWN if attempt.sent else Executed.NO), asking
        finally:
            timer.cancel()
            caller.on_leave = None
        return delivery, SUCCESS if delivery.fault is None else classify(delivery, attempt.sent, tool), asking

    async def _check_halts(self, call: Call, chain: Chain, outcome: Outcome) -> None:
        tool = chain.context.tool
        if monotonic() > self._poller.good_until:
            await self._poller.refresh()
        try:
            self._halts.check(call, tool, outcome.admission.lineage, outcome.executed)
        except Refused as halted:
            if outcome.executed is Executed.UNKNOWN and not tool.effect.repeatable:
                halted.error.next_step += f" {CHECK_FIRST}"
            raise
