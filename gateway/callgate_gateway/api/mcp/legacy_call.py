"""One `tools/call` from a client of a revision before 2026-07-28.

Such a client knows nothing of `input_required`. It expects a tool's questions as requests on the call's own response
stream, and posts each answer separately. So the gateway makes the round trips for it, each one a governed call.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.notifications import Notifications
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import ANSWER_SECONDS
from callgate_gateway.core.call import Call, RoundTrip
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway

MAX_ROUNDS = 10
POLL_SECONDS = 0.25


class _Unanswered(Exception):
    """Its text ends the sentence "The tool asked for input, but"."""


class LegacyCall:
    def __init__(self, request_id: object, call: Call, read_again: Callable[[], Awaitable[Call]], reply: Reply) -> None:
        self.request_id = request_id
        self._call = call
        self._read_again = read_again
        self._reply = reply
        self._can_ask = True
        self._waiting: asyncio.Timeout | None = None
        self._answers: dict[str, asyncio.Future[dict[str, Any]]] = {}

    async def run(self, gateway: Gateway, capabilities: dict[str, Any], notifications: Notifications | None) -> Outcome:
        """Returns the last round's outcome, which has a whole result or an error."""
        round_trip, rounds = RoundTrip(capabilities) if capabilities else None, 1
        while True:
            call = self._call
            call.caller.round_trip = round_trip
            if notifications:
                notifications.follow(call.caller)
            outcome = await gateway.call(call)
            if outcome.error or not (outcome.result and outcome.needs_input):
                return outcome
            asked = outcome.result.value
            try:
                if rounds == MAX_ROUNDS:
                    raise _Unanswered(f"was still asking after {MAX_ROUNDS} rounds")
                responses = await self._ask_all(asked.get("inputRequests") or {}, gateway)
            except _Unanswered as reason:
                message = f"{call.tool_name} did not finish: it asked for input, but {reason}."
                advice = "Tell the user, or continue without it."
                outcome.error = Error(Code.TOOL_ERROR, message, advice, outcome.executed)
                return outcome
            round_trip, rounds = RoundTrip(capabilities, responses or None, asked.get("requestState")), rounds + 1
            self._call = await self._read_again()
            self._call.caller.has_left = call.caller.has_left  # It may have been cancelled meanwhile.

    def cancel(self) -> None:
        self._reply.cancelled = True
        self._call.caller.leave()
        self.stop_asking()

    def stop_asking(self) -> None:
        """The client has gone, or the gateway is stopping. A tool that is running is left to finish."""
        self._can_ask = False
        if self._waiting and not self._waiting.expired():
            self._waiting.reschedule(0)

    def take_answer(self, response: dict[str, Any]) -> bool:
        waiting = self._answers.pop(str(response.get("id")), None)
        if waiting is None or waiting.done():
            return False
        waiting.set_result(response)
        return True

    async def _ask_all(self, questions: dict[str, Any], gateway: Gateway) -> dict[str, Any]:
        responses = {}
        try:
            async with asyncio.timeout(ANSWER_SECONDS) as self._waiting:
                if not questions:
                    await gateway.clock.sleep(POLL_SECONDS)
                for key, question in questions.items():
                    if self._can_ask:
                        responses[key] = await self._ask(question)
        except TimeoutError:
            if self._can_ask:
                raise _Unanswered(f"had no answer within {ANSWER_SECONDS // 60} minutes") from None
        finally:
            self._waiting = None
        if not self._can_ask:
            raise _Unanswered("the gateway stopped waiting for the answer")
        return responses

    async def _ask(self, question: dict[str, Any]) -> dict[str, Any]:
        question_id = secrets.token_hex(16)
        params = question.get("params") or {}
        if params.get("mode") == "url":
            params = {"elicitationId": question_id, **params}  # Required in 2025-11-25, and gone since.
        answer = self._answers[question_id] = asyncio.get_running_loop().create_future()
        request = {"jsonrpc": "2.0", "id": question_id, "method": question["method"], "params": params}
        await self._reply.tell(msgspec.json.encode(request))  # Without sessions, the SDK sends no requests.
        result = (await answer).get("result")
        if not isinstance(result, dict):
            raise _Unanswered(f"your MCP client refused its {question['method']} request")
        try:
            return requests.read_arguments(result)
        except Refused:
            raise _Unanswered(f"the answer was over {requests.MAX_DEPTH} levels deep") from None
