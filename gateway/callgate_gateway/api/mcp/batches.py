"""JSON-RPC batches, which revision 2025-03-26 has. Each member is served as if it had come alone."""

import asyncio
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from mcp_types import INVALID_REQUEST
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Send

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.revisions import NO_BATCHES, revision_of
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.upstreams.mcp.framing import Events

MAX_MEMBERS = 100

Serve = Callable[[Request, Any, bytes, Send], Awaitable[None]]


def check_batch(request: Request, members: list[Any]) -> None:
    """Raises Refused."""
    advice = "Send each message in a request of its own."
    if revision_of(request) >= NO_BATCHES:
        raise requests.malformed(f"MCP has had no batches since revision {NO_BATCHES}.", advice)
    if not members:
        raise requests.malformed("The batch is empty.", advice)
    if len(members) > MAX_MEMBERS:
        raise Refused(Error(Code.TOO_LARGE, f"The batch has over {MAX_MEMBERS} messages.", advice))


async def serve_batch(request: Request, messages: list[Any], body: bytes, send: Send, serve: Serve) -> None:
    """The answer is an array, unless a member has something to say first. Then each answer is an event."""
    reply = Reply(request, send, None, may_stream=True)
    members = [_Member(reply, message) for message in messages]
    bodies = msgspec.json.decode(body[body.index(b"[") :], type=list[msgspec.Raw])

    def hang_up() -> None:
        for member in members:
            if member.on_lost:
                member.on_lost()

    reply.connection.watch(hang_up)
    reply.keep_alive(acknowledge=False)
    try:
        await asyncio.gather(*(member.run(serve, bytes(each)) for member, each in zip(members, bodies, strict=True)))
    finally:
        reply.stop_pinging()
        reply.connection.watch(None)
    answers = [member.answer for member in members if member.answer]
    if not reply.has_begun:
        if not answers:
            return await Response(status_code=202)(request.scope, request.receive, send)
        return await reply.end(200, b"[%s]" % b",".join(answers))
    for answer in answers:
        await reply.tell(answer)
    return await reply.end_stream()


class _Envelope(msgspec.Struct):
    method: str | None = None


class _Member:
    """Stands in for the connection, and takes the response that the member would have had."""

    def __init__(self, reply: Reply, message: Any) -> None:
        self.answer = b""
        self.on_lost: Callable[[], None] | None = None
        self._reply = reply
        self._message = message
        self._events: Events | None = None

    async def run(self, serve: Serve, body: bytes) -> None:
        match self._message:
            case {"method": "initialize"}:
                self._refuse(self._message.get("id"), "`initialize` cannot be part of a batch.")
            case dict():
                whole = self._reply.request
                scope = {**whole.scope, "state": {**whole.scope["state"], "connection": self}}
                await serve(Request(scope, whole.receive), self._message, body, self._take)
            case _:
                self._refuse(None, "Each member of a batch should be a JSON-RPC message.")

    def watch(self, on_lost: Callable[[], None] | None) -> None:
        self.on_lost = on_lost
        if on_lost and self._reply.connection.transport.is_closing():
            on_lost()

    async def send_json(self, _: Send, __: int, body: bytes) -> None:
        self.answer = body

    async def _take(self, sent: Message) -> None:
        if sent["type"] == "http.response.start":
            is_stream = Headers(raw=sent["headers"]).get("content-type", "").startswith("text/event-stream")
            self._events = Events(sys.maxsize) if is_stream else None
        elif self._events is None:
            self.answer = (self.answer + sent.get("body", b"")).lstrip()
        else:
            for data in self._events.feed(sent.get("body", b"")):
                assert isinstance(data, bytes)
                if msgspec.json.decode(data, type=_Envelope).method is None:
                    self.answer = data
                else:
                    await self._reply.tell(data)

    def _refuse(self, request_id: object, words: str) -> None:
        error = {"code": INVALID_REQUEST, "message": words}
        known = request_id if type(request_id) in (str, int) else None
        self.answer = msgspec.json.encode({"jsonrpc": "2.0", "id": known, "error": error})
