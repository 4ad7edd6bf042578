"""The round trips of a modern server's `input_required`, made for a client that is asked in some other way.

Each round is a governed call.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from callgate_gateway.api.mcp.notifications import Notifications
from callgate_gateway.api.mcp.questions import OpenQuestions
from callgate_gateway.core.call import Call, RoundTrip, Unanswered
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_registry.definition import Effect

MAX_ROUNDS = 10
POLL_SECONDS = 0.25


class Rounds(ABC):
    def __init__(self, call: Call, read_again: Callable[[], Awaitable[Call]]) -> None:
        self._call = call
        self._read_again = read_again
        self._questions = OpenQuestions()

    async def run(self, gateway: Gateway, capabilities: dict[str, Any], notifications: Notifications | None) -> Outcome:
        """Returns the last round's outcome, which has a whole result or an error."""
        round_trip, rounds = RoundTrip(capabilities) if capabilities else None, 1
        while True:
            call = self._call
            if round_trip:
                call.caller.round_trip, call.caller.ask = round_trip, self.ask
            if notifications:
                notifications.follow(call.caller)
            outcome = await self._send(gateway, call)
            if outcome.error or not (outcome.result and outcome.needs_input):
                return outcome
            asked = outcome.result.value
            try:
                if rounds == MAX_ROUNDS:
                    raise Unanswered(f"was still asking after {MAX_ROUNDS} rounds")
                responses = await self._ask_all(asked.get("inputRequests") or {}, gateway)
            except Unanswered as reason:
                outcome.error = unfinished(outcome, str(reason))
                return outcome
            round_trip = RoundTrip(capabilities, responses or None, asked.get("requestState"), follows=outcome.call_id)
            rounds += 1
            self._call = await self._read_again()
            self._call.caller.has_left = call.caller.has_left  # It may have been cancelled meanwhile.
            self._call.caller.has_hung_up = call.caller.has_hung_up

    async def _ask_all(self, questions: dict[str, Any], gateway: Gateway) -> dict[str, Any]:
        if not questions:
            await gateway.clock.sleep(POLL_SECONDS)
        responses = {key: await self.ask(each["method"], each.get("params") or {}) for key, each in questions.items()}
        if self._questions.stopped:
            raise Unanswered(self._questions.stopped)
        return responses

    def _send(self, gateway: Gateway, call: Call) -> Awaitable[Outcome]:
        return gateway.call(call)

    @abstractmethod
    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        """Gives the client's result, or raises Unanswered."""


def unfinished(outcome: Outcome, reason: str) -> Error:
    """Of a round that asked for input, and got none."""
    tool = outcome.tool
    message = f"{tool.name if tool else 'The tool'} did not finish: it asked for input, but {reason}."
    advice = CHECK_FIRST if tool and tool.effect is Effect.IRREVERSIBLE else "Tell the user, or continue without it."
    return Error(Code.TOOL_ERROR, message, advice, outcome.executed)
