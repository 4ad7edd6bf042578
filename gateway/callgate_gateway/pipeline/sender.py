"""Sending a call: attempts and waits inside one deadline, behind the tool's circuit. The only layer that retries."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable

import msgspec

from callgate_gateway.core.call import Call, Try
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Error, Executed, Refused, Unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.result import HttpReply, Reply, Result
from callgate_gateway.core.trace import TRACEPARENT
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.resilience.breaker import Circuits, Permits, ToolCircuits
from callgate_gateway.resilience.budget import RetryBudget
from callgate_gateway.resilience.failures import CHECK_FIRST, circuit_open, describe_failure
from callgate_gateway.resilience.retry import SUCCESS, Verdict, backoff_seconds, judge, may_resend
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.tool import Tool


class Sender:
    def __init__(
        self,
        circuits: Circuits,
        halted: Callable[[Call], Awaitable[Error | None]],
        clock: Clock,
        jitter: Callable[[], float],
    ) -> None:
        self._halted = halted
        self._circuits = circuits
        self._clock = clock
        self._jitter = jitter
        self._budgets: dict[str, RetryBudget] = defaultdict(RetryBudget)

    async def send(self, call: Call, tool: Tool, snapshot: Snapshot) -> None:
        """Sets the call's result, or raises Refused. Either way `call.executed` is true to what happened."""
        circuit = self._circuits.of(tool)
        permit = circuit.admit(call.agent.name)
        if permit is None:
            raise Refused(circuit_open(tool, circuit.wait_seconds(call.agent.name)))
        healthy, connected = None, True
        try:
            delivery, verdict = await self._attempts(call, tool, snapshot, circuit, permit)
            if verdict.label != "cancelled":
                healthy = not verdict.unwell
                # An MCP call may also have waited for its own agent's session.
                timed_out = verdict.executed is Executed.NO and not isinstance(tool.route, McpRoute)
                connected = not (delivery.fault is Fault.UNREACHABLE or (delivery.fault is Fault.TIMEOUT and timed_out))
        finally:
            circuit.settle(permit, healthy, connected=connected)
        if (reply := delivery.reply) is not None:
            scrubber = snapshot.deployment.secrets.for_reply(tool.upstream, failed=verdict is not SUCCESS)
            call.result = await offload(_size_bytes(reply), lambda: Result(reply, scrubber))
            call.notes += call.result.notes
        if verdict is not SUCCESS:
            call.rejected = call.executed is Executed.YES and (delivery.rejected or delivery.fault is Fault.STATUS)
            raise Refused(describe_failure(call, tool, delivery, verdict))

    async def _attempts(
        self, call: Call, tool: Tool, snapshot: Snapshot, circuit: ToolCircuits, permit: Permits
    ) -> tuple[Delivery, Verdict]:
        clock, retry, budget = self._clock, tool.settings.retry, self._budgets[tool.upstream]
        began = clock.monotonic()
        deadline = began + tool.settings.timeout
        budget.count_call(began)
        wait = 0.0
        while True:
            in_doubt = call.executed is Executed.UNKNOWN
            call.executed = Executed.UNKNOWN  # Stays so if the attempt ends in a way that nobody foresaw.
            delivery, verdict = await self._attempt(call, tool, snapshot, deadline - began)
            call.executed = Executed.UNKNOWN if in_doubt and verdict is not SUCCESS else verdict.executed
            ended = clock.monotonic()
            call.tries.append(Try(verdict.label, round((ended - began) * 1000, 2), round(wait * 1000, 2)))
            # A probe is a single request: its job is to find out, not to add load.
            if not may_resend(tool, verdict) or len(call.tries) >= retry.attempts or permit.probe or call.abandoned:
                return delivery, verdict
            wait = max(backoff_seconds(retry, len(call.tries), self._jitter()), delivery.retry_after or 0)
            if ended + wait >= deadline or not budget.take_retry(ended):
                return delivery, verdict
            await clock.sleep(wait)
            try:
                halted = await self._halted(call)
            except Unavailable:
                return delivery, verdict
            if halted:
                if call.executed is Executed.UNKNOWN and not tool.effect.repeatable:
                    halted.next_step += f" {CHECK_FIRST}"
                raise Refused(halted)
            began = clock.monotonic()
            if call.abandoned or not permit.is_current or began >= deadline:
                return delivery, verdict

    async def _attempt(self, call: Call, tool: Tool, snapshot: Snapshot, seconds: float) -> tuple[Delivery, Verdict]:
        if call.abandoned and _stops_when_abandoned(call, tool):
            return Delivery(fault=Fault.TIMEOUT), Verdict("cancelled", Executed.NO)
        attempt = Attempt(
            call.arguments,
            on_progress=call.on_progress,
            log_listener=call.log_listener,
            round_trip=call.round_trip,
            request=call.request,
            agent=call.agent.name,
            run_id=call.run_id,
            notes=call.notes,
        )
        if tool.idempotency_header:
            attempt.headers = {tool.idempotency_header: call.upstream_key or call.key_digest or call.id}
        if call.trace:
            attempt.headers = {**attempt.headers, TRACEPARENT: call.trace.traceparent}
        try:
            async with asyncio.timeout(seconds) as timeout:
                if _stops_when_abandoned(call, tool):
                    call.on_abandon = lambda: None if timeout.expired() else timeout.reschedule(0)
                delivery = await snapshot.upstreams[tool.upstream].send(tool, attempt)
        except TimeoutError:
            delivery = Delivery(fault=Fault.TIMEOUT)
            if call.abandoned and call.on_abandon:
                return delivery, Verdict("cancelled", Executed.UNKNOWN if attempt.sent else Executed.NO)
        finally:
            call.on_abandon = None
        return delivery, judge(delivery, attempt.sent, tool.settings.retry)


def _size_bytes(reply: Reply) -> int:
    return len(reply.body if isinstance(reply, HttpReply) else msgspec.json.encode(reply.result))


def _stops_when_abandoned(call: Call, tool: Tool) -> bool:
    """Hanging up on an HTTP write would not undo it, only lose its outcome. MCP can really cancel,
    but a caller that sent an idempotency key means to come back for the answer.
    """
    return tool.effect is Effect.READ or (isinstance(tool.route, McpRoute) and not call.idempotency_key)
