"""The HTTP response to one request: plain JSON, unless some message must go before the answer.

Clients limit the size of an event, the Python SDK to 1 MiB, and not that of JSON.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import msgspec
from mcp.server.streamable_http import REQUEST_CANCELLED
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from starlette.requests import Request
from starlette.types import Send

from callgate_gateway.api.connections import Connection
from callgate_gateway.core.errors import Refused, Unavailable

PING_SECONDS = 15  # As in the SDK. A proxy or client that hears nothing for long hangs up.

_ACKNOWLEDGE_SECONDS = 0.05
_PYTHON_SDK, _ITS_LARGEST_EVENT_BYTES = b"python-httpx2/", 1 << 20
_JSON, _STREAM = b"application/json", b"text/event-stream"
_UNBUFFERED = [(b"cache-control", b"no-cache, no-transform"), (b"x-accel-buffering", b"no")]
_CANCELLED = {"code": REQUEST_CANCELLED, "message": "Request cancelled"}


class Reply:
    def __init__(self, request: Request, send: Send, request_id: object, *, may_stream: bool = False) -> None:
        self.connection: Connection = request.scope["state"]["connection"]
        self.request = request
        self._send = send
        self._request_id = request_id
        self.may_stream = may_stream
        self._content_type: bytes | None = None  # Once the headers have gone.
        self._pinging: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._has_ended = False
        self.cancelled = False
        self.on_ping: Callable[[], None] | None = None

    @property
    def has_begun(self) -> bool:
        """Whether the headers of a stream, or of JSON that is still to come, have gone."""
        return self._content_type is not None

    @property
    def limits_events(self) -> bool:
        return bool(self.request.scope["first_headers"].get(b"user-agent", b"").startswith(_PYTHON_SDK))

    def would_overflow(self, answer: bytes) -> bool:
        """Whether it has to go as an event, and one that this client would by default refuse."""
        return (
            self._content_type is _STREAM
            and len(answer) + len(_as_event(b"")) > _ITS_LARGEST_EVENT_BYTES
            and self.limits_events
        )

    def keep_alive(self, *, acknowledge: bool) -> None:
        """Pings until `stop_pinging`. Most calls end before a task would be worth its cost.

        The headers tell a legacy client that its call has arrived. They wait while they could be of either type.
        """
        seconds = _ACKNOWLEDGE_SECONDS if acknowledge and not self.may_stream else PING_SECONDS
        self._pinging = asyncio.get_running_loop().call_later(seconds, self._start_pinging)

    def stop_pinging(self) -> None:
        if self._pinging:
            self._pinging.cancel()

    def _start_pinging(self) -> None:
        self._pinging = asyncio.create_task(self._keep_pinging())

    async def _keep_pinging(self) -> None:
        while True:
            await self.ping()
            await asyncio.sleep(PING_SECONDS)

    async def ping(self) -> None:
        """JSON may begin with any amount of white space."""
        await self._begin(_STREAM if self.may_stream else _JSON)
        await self._write(b": ping\r\n\r\n" if self._content_type is _STREAM else b"\n", more=True)
        if self.on_ping and self._content_type is _STREAM:
            self.on_ping()

    async def tell(self, message: bytes) -> None:
        """Sends a notification or a question."""
        if self._has_ended:
            return
        await self._begin(_STREAM)
        if self._content_type is _STREAM:
            await self._write(_as_event(message), more=True)

    async def notify(self, notification: dict[str, Any]) -> None:
        if not self.cancelled:
            await self.tell(msgspec.json.encode({"jsonrpc": "2.0", **notification}))

    async def end(self, status: int, answer: bytes) -> None:
        self._has_ended = True
        if self._content_type is None:
            await self.connection.send_json(self._send, status, answer)
        else:
            await self._write(_as_event(answer) if self._content_type is _STREAM else answer, more=False)

    async def end_cancelled(self) -> None:
        """A stream can end with no answer. JSON cannot, and then has the error that the SDK sends."""
        self._has_ended = True
        await self._begin(_STREAM)
        error = {"jsonrpc": "2.0", "id": self._request_id, "error": _CANCELLED}
        await self._write(b"" if self._content_type is _STREAM else msgspec.json.encode(error), more=False)

    async def end_stream(self) -> None:
        """With no answer."""
        self._has_ended = True
        await self._begin(_STREAM)
        await self._write(b"", more=False)

    async def _begin(self, content_type: bytes) -> None:
        if self._content_type is None:
            self._content_type = content_type
            headers = [(b"content-type", content_type), *_UNBUFFERED]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, *, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


@contextmanager
def as_protocol_errors() -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise MCPError(INVALID_PARAMS, refusal.error.message) from None
    except Unavailable:
        raise MCPError(INTERNAL_ERROR, "The gateway cannot reach its store. Try again.") from None


def _as_event(message: bytes) -> bytes:
    return b"event: message\r\ndata: %s\r\n\r\n" % message
