"""One call from a client of a revision before 2026-07-28.

Such a client knows nothing of `input_required`. It expects a tool's questions as requests on the call's own response
stream, and posts each answer separately. A legacy server's questions are simply passed on. For a modern server the
gateway makes the round trips, each one a governed call.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callgate_gateway.api.mcp.notifications import Notifications
from callgate_gateway.api.mcp.questions import OpenQuestions
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.core.call import Call, RoundTrip, Unanswered
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_registry.definition import Effect

MAX_ROUNDS = 10
POLL_SECONDS = 0.25


class LegacyCall:
    def __init__(self, request_id: object, call: Call, read_again: Callable[[], Awaitable[Call]], reply: Reply) -> None:
        self.request_id = request_id
        self._call = call
        self._read_again = read_again
        self._reply = reply
        self._questions = OpenQuestions()

    async def run(self, gateway: Gateway, capabilities: dict[str, Any], notifications: Notifications | None) -> Outcome:
        """Returns the last round's outcome, which has a whole result or an error."""
        round_trip, rounds = RoundTrip(capabilities) if capabilities else None, 1
        while True:
            call = self._call
            if round_trip:
                call.caller.round_trip, call.caller.ask = round_trip, self._ask
            if notifications:
                notifications.follow(call.caller)
            outcome = await gateway.call(call)
            if outcome.error or not (outcome.result and outcome.needs_input):
                return outcome
            asked = outcome.result.value
            try:
                if rounds == MAX_ROUNDS:
                    raise Unanswered(f"was still asking after {MAX_ROUNDS} rounds")
                responses = await self._ask_all(asked.get("inputRequests") or {}, gateway)
            except Unanswered as reason:
                message = f"{call.tool_name} did not finish: it asked for input, but {reason}."
                in_doubt = outcome.tool and outcome.tool.effect is Effect.IRREVERSIBLE
                advice = CHECK_FIRST if in_doubt else "Tell the user, or continue without it."
                outcome.error = Error(Code.TOOL_ERROR, message, advice, outcome.executed)
                return outcome
            round_trip = RoundTrip(capabilities, responses or None, asked.get("requestState"), follows=outcome.call_id)
            rounds += 1
            self._call = await self._read_again()
            self._call.caller.has_left = call.caller.has_left  # It may have been cancelled meanwhile.
            self._call.caller.has_hung_up = call.caller.has_hung_up

    def cancel(self) -> None:
        self._reply.cancelled = True
        self._call.caller.leave()
        self.stop_asking()

    def stop_asking(self) -> None:
        """The client has gone, or the gateway is stopping. A tool that is running is left to finish."""
        self._questions.stop()
        self._call.caller.hang_up()

    def take_answer(self, response: dict[str, Any]) -> bool:
        return self._questions.answer(str(response.get("id")), response)

    async def _ask_all(self, questions: dict[str, Any], gateway: Gateway) -> dict[str, Any]:
        if not questions:
            await gateway.clock.sleep(POLL_SECONDS)
        responses = {key: await self._ask(each["method"], each.get("params") or {}) for key, each in questions.items()}
        if self._questions.stopped:
            raise Unanswered(self._questions.stopped)
        return responses

    async def _ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        sent_as = None

        async def put(key: str) -> None:
            nonlocal sent_as
            # Required in 2025-11-25, and gone since.
            whole = {"elicitationId": key, **params} if params.get("mode") == "url" else params
            sent_as = key
            await self._reply.tell(
                msgspec.json.encode({"jsonrpc": "2.0", "id": key, "method": method, "params": whole})
            )

        try:
            return await self._questions.ask({"method": method}, put)
        except asyncio.CancelledError:  # The server has withdrawn the question, so its form should close.
            if sent_as:
                await self._reply.notify({"method": "notifications/cancelled", "params": {"requestId": sent_as}})
            raise
