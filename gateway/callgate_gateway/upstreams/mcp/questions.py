"""A legacy server's requests to its client, relayed to the client whose call is in flight."""

import asyncio
from collections.abc import Hashable

from mcp_types import INTERNAL_ERROR, METHOD_NOT_FOUND

from callgate_gateway.upstreams.delivery import Attempt
from callgate_gateway.upstreams.mcp.callers import Callers, InFlight
from callgate_gateway.upstreams.mcp.capabilities import CAPABILITY_FOR
from callgate_gateway.upstreams.mcp.channel import Channel, Message, log
from callgate_gateway.upstreams.mcp.roots import Roots

MAX_OPEN_QUESTIONS = 32

# The same in every session, whoever calls: servers list tools by what is declared, and those are pinned.
CAPABILITIES: Message = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}}

_NOBODY = "No call is in flight, so there is no client to ask."
_UNCLEAR = (
    "The server asked for input while calls of several conversations shared its session, so nobody was asked. "
    "If this call needed an answer, make it again when the others have ended."
)


class Questions:
    def __init__(self, channel: Channel, callers: Callers, roots: Roots, *, relayed: bool) -> None:
        self._channel = channel
        self._callers = callers
        self._roots = roots
        self._relayed = relayed
        self._open: dict[Hashable, asyncio.Task[None]] = {}  # By the server's request id.

    def take(self, request_id: str | int, method: str, params: Message, attempt: Attempt | None) -> None:
        if not self._relayed or method not in CAPABILITY_FOR or (method == "roots/list" and not self._roots.declared):
            self._respond(request_id, _error("Method not found", METHOD_NOT_FOUND))
        elif request_id in self._open or len(self._open) >= MAX_OPEN_QUESTIONS:
            self._respond(
                request_id, _error(f"At most {MAX_OPEN_QUESTIONS} requests may be open, each with its own id.")
            )
        else:
            # Who is meant is settled now: a call that begins later cannot have caused this.
            calls = self._callers.meant(attempt)
            clear = attempt is not None or (self._channel.stateful and self._callers.is_clear(calls))
            if method == "roots/list":
                self._roots.wanted = True
            task = self._open[request_id] = asyncio.create_task(self._answer(request_id, method, params, calls, clear))
            task.add_done_callback(lambda _: self._open.pop(request_id))

    def withdraw(self, request_id: str | int) -> None:
        if task := self._open.get(request_id):
            task.cancel()

    def close(self) -> None:
        for task in self._open.values():
            task.cancel()

    async def _answer(
        self, request_id: str | int, method: str, params: Message, calls: list[InFlight], clear: bool
    ) -> None:
        try:
            if method == "roots/list":
                roots = await self._roots.answer(calls[-1] if calls and clear else None)
                await self._channel.notify({"jsonrpc": "2.0", "id": request_id, "result": {"roots": roots}})
                self._roots.given(roots)
            else:
                self._respond(request_id, await self._relay(method, params, calls) if clear else _refuse(calls))
        except Exception:
            log.debug("A server's %s could not be answered.", method, exc_info=True)
            self._respond(request_id, _error("The client could not be asked."))

    async def _relay(self, method: str, params: Message, calls: list[InFlight]) -> Message:
        """The question may outlive the call that carries it, if it belongs to another of the same conversation."""
        latest_first = calls[::-1]
        for call in sorted(latest_first, key=lambda each: len(each.asking)):
            if self._callers.meant(call.attempt) and (answer := await call.ask(method, params)) is not None:
                return answer
        return _error(_NOBODY)

    def _respond(self, request_id: str | int, body: Message) -> None:
        self._channel.tell({"jsonrpc": "2.0", "id": request_id, **body})


def _refuse(calls: list[InFlight]) -> Message:
    for call in calls:
        if _UNCLEAR not in call.attempt.notes:
            call.attempt.notes.append(_UNCLEAR)
    return _error(_UNCLEAR if calls else _NOBODY)


def _error(words: str, code: int = INTERNAL_ERROR) -> Message:
    return {"error": {"code": code, "message": words}}
