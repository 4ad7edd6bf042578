"""The questions that one call has put to its client, until each is answered."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from mcp_types import INVALID_PARAMS
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.round_trips import ANSWER_SECONDS, MODERN
from callgate_gateway.core.call import Unanswered
from callgate_gateway.core.errors import Refused

STOPPED = "the gateway stopped waiting for the answer"
TOO_LATE = f"had no answer within {ANSWER_SECONDS // 60} minutes"

Message = dict[str, Any]

_LEGACY_PARAMS = ("elicitationId", "task")


def for_modern_client(method: str, params: Message) -> Message:
    """Raises Unanswered."""
    question = {"method": method, "params": {key: params[key] for key in params if key not in _LEGACY_PARAMS}}
    try:
        asking = {"resultType": "input_required", "inputRequests": {"": question}}
        validate_server_result("tools/call", MODERN, asking)
    except ValidationError:
        error = {"code": INVALID_PARAMS, "message": f"The params of {method} are not valid."}
        raise Unanswered(f"its {method} request was not valid MCP", error) from None
    return question


def for_legacy_client(method: str, params: Message) -> Message:
    named = {"elicitationId": secrets.token_hex(16)} if params.get("mode") == "url" else {}  # Required in 2025-11-25.
    return {"method": method, "params": named | params}


class OpenQuestions:
    def __init__(self) -> None:
        self.stopped: str | None = None  # Why no answer can come any more.
        self._open: dict[str, tuple[Message, asyncio.Future[Message | None]]] = {}

    @property
    def unanswered(self) -> dict[str, Message]:
        return {key: question for key, (question, answer) in self._open.items() if not answer.done()}

    async def ask(self, question: Message, put: Callable[[str], Awaitable[None]]) -> Message:
        """`put` takes the question's id, and sees that the client hears of it. Raises Unanswered."""
        if self.stopped:
            raise Unanswered(self.stopped)
        key, answer = secrets.token_hex(16), asyncio.get_running_loop().create_future()
        self._open[key] = question, answer
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await put(key)
                response = await answer
        except TimeoutError:
            raise Unanswered(TOO_LATE) from None
        finally:
            del self._open[key]
        if response is None:
            raise Unanswered(self.stopped or STOPPED)
        if not isinstance(result := response.get("result"), dict):
            error = response.get("error")
            reason = f"your MCP client refused its {question['method']} request"
            raise Unanswered(reason, error if isinstance(error, dict) else None)
        try:
            return requests.read_arguments(result)
        except Refused as refusal:
            raise Unanswered(f"the answer could not be passed on ({refusal.error.message.rstrip('.')})") from None

    def answer(self, key: str, response: Message) -> bool:
        """Whether that question was waiting."""
        if key not in self._open or (answer := self._open[key][1]).done():
            return False
        answer.set_result(response)
        return True

    def stop(self, reason: str = STOPPED) -> None:
        self.stopped = self.stopped or reason
        for _, answer in self._open.values():
            if not answer.done():
                answer.set_result(None)
