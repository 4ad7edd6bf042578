"""One call from a client of a revision before 2026-07-28.

Such a client knows nothing of `input_required`. It expects a tool's questions as requests on the call's own response
stream, and posts each answer separately. A legacy server's questions are simply passed on. For a modern server the
gateway makes the round trips, each one a governed call.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callgate_gateway.api.mcp.questions import for_legacy_client
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.rounds import Rounds
from callgate_gateway.core.call import Call


class LegacyCall(Rounds):
    def __init__(self, request_id: object, call: Call, read_again: Callable[[], Awaitable[Call]], reply: Reply) -> None:
        super().__init__(call, read_again)
        self.request_id = request_id
        self._reply = reply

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

    async def ask(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        sent_as = None

        async def put(key: str) -> None:
            nonlocal sent_as
            sent_as = key
            await self._reply.tell(
                msgspec.json.encode({"jsonrpc": "2.0", "id": key, **for_legacy_client(method, params)})
            )

        try:
            return await self._questions.ask({"method": method}, put)
        except asyncio.CancelledError:  # The server has withdrawn the question, so its form should close.
            if sent_as:
                await self._reply.notify({"method": "notifications/cancelled", "params": {"requestId": sent_as}})
            raise
