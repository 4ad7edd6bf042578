"""A client's connection: noticing that it has gone, answering it, and dropping one that holds memory for nothing.

uvicorn times only the gap between requests. A timer for each request would cost every call, so instead all connections
are looked at once a second. One that waits for the gateway, as in a long call or an idle stream, is never dropped.
"""

import asyncio
import ctypes
import gc
import socket
import struct
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, cast

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from callgate_gateway.api.requests import MAX_BODY_BYTES
from callgate_gateway.core.clock import Clock

# Longer than a load balancer's usual minute, so that it is never this side that closes a connection about to be used.
KEEP_ALIVE_SECONDS = 75
_HEADER_SECONDS = 10
_MAX_HEADER_BYTES = 64 << 10
# A client must take this much of an answer, or the rest of it, in each such period.
_READING_BYTES = 256 << 10
_READING_SECONDS = 30
_WORTH_COLLECTING_BYTES = 1 << 20
_SWEEP_SECONDS = 1
_POLL_SECONDS = 0.1

_JOINED_BYTES = 64 << 10

_TOO_LARGE = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\n\r\n"
    b"The request's headers are over %d KiB." % (_MAX_HEADER_BYTES >> 10)
)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _Parts(list[bytes]):
    write = list.append


class _Pipeline(list[Any]):
    """Requests sent before the last was answered. There are seldom any, and even an empty deque takes 760 bytes."""

    __slots__ = ()

    def appendleft(self, request: Any) -> None:
        self.insert(0, request)


class _Wait(NamedTuple):
    seconds: float
    since: float
    after: int  # The number of requests that had arrived.
    unsent: int


class Connection(HttpToolsProtocol):
    """Each request finds its own in `scope["state"]`."""

    # Past 30 attributes, Python gives each instance a dictionary of 1.5 KiB. These are some of uvicorn's.
    __slots__ = (
        *("access_log", "access_logger", "app", "client", "config", "connections", "headers", "logger", "loop"),
        *("parser", "root_path", "scheme", "server", "server_state", "tasks", "transport"),
    )

    _on_lost: Callable[[], None] | None = None
    _wait: _Wait | None = None
    _requests = 0
    _in_chunk = False
    _held_bytes = 0  # Of the headers or the chunk that is arriving. The parser sets no limit, even on trailers.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # So that `resume_writing` means that nothing is left to send.
        self.app_state = {"connection": self}
        self.pipeline = cast(Any, _Pipeline())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.app_state, on_lost, self._on_lost = {}, self._on_lost, None
        if on_lost:
            on_lost()

    def watch(self, on_lost: Callable[[], None] | None) -> None:
        """For the request in hand, once its body is read. ASGI's way would cost every call a task."""
        self._on_lost = on_lost
        if on_lost and self.transport.is_closing():
            on_lost()
        elif self.flow.read_paused and not self.pipeline:
            self.flow.resume_reading()

    async def send_json(self, send: Send, status: int, body: bytes) -> None:
        """In one write where it can be. ASGI's two would wake the client twice, at a tenth of a call's cost."""
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        cycle, parts = self.cycle, _Parts()
        if send == cycle.send and cycle.keep_alive and not self.flow.write_paused and len(body) < _JOINED_BYTES:
            cycle.transport = cast(asyncio.Transport, parts)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
        if parts:
            self.transport.write(b"".join(parts))

    def resume_writing(self) -> None:
        self._wait = None
        super().resume_writing()

    def data_received(self, data: bytes) -> None:
        cycle, scope = self.cycle, self.scope
        super().data_received(data)
        if self.cycle is not cycle:
            self._requests += 1
            self._held_bytes = 0
        elif self.scope is scope and (self._in_chunk or self._in_headers()):
            self._held_bytes += len(data)
            if self._held_bytes > _MAX_HEADER_BYTES + self._in_chunk * MAX_BODY_BYTES:
                if cycle is None or (cycle.response_complete and not self._in_chunk):
                    self.transport.write(_TOO_LARGE)
                self.transport.close()

    def on_chunk_header(self) -> None:
        self._in_chunk = True

    def on_chunk_complete(self) -> None:
        self._in_chunk, self._held_bytes = False, 0

    def drop_if_stalled(self, now: float) -> int:
        """Returns how many bytes of answers it gave up on."""
        unsent, wait = self._unsent_bytes(), self._wait
        seconds = _READING_SECONDS if unsent else self._seconds_to_send()
        if seconds is None:
            self._wait = None
        elif (
            wait is None
            or wait.seconds != seconds
            or (wait.unsent - unsent >= _READING_BYTES if unsent else wait.after != self._requests)
        ):
            self._wait = _Wait(seconds, now, self._requests, unsent)
        elif now - wait.since >= seconds:
            self._drop()
            return unsent
        return 0

    def _unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def _in_headers(self) -> bool:
        return self.cycle is None or self.cycle.scope is not self.scope

    def _seconds_to_send(self) -> float | None:
        if self.cycle and not self.cycle.response_complete:
            return None  # The route times the body.
        if self._in_headers():
            return _HEADER_SECONDS
        # Any byte stops uvicorn's timer for good: a blank line, or more of a body that was refused unread.
        return None if self.timeout_keep_alive_task else KEEP_ALIVE_SECONDS

    def _drop(self) -> None:
        with suppress(OSError):  # With a reset, the kernel forgets what it holds too.
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._abort()

    def _abort(self) -> None:
        self.transport.abort()


def keep_kernel_queue_short(listener: socket.socket) -> None:
    """Or the kernel takes megabytes of an answer at a time, and between them a slow reader seems to have stopped."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _READING_BYTES // 2)


def _give_memory_back() -> None:
    gc.collect()  # A stream that is cut leaves its result in a cycle, and an idle process would never collect it.
    with suppress(AttributeError):  # Only glibc has this, and keeps large freed blocks without it.
        ctypes.CDLL(None).malloc_trim(0)


async def drop_stalled(connections: Collection[Connection], clock: Clock) -> None:
    """Runs until it is cancelled."""
    swept = clock.monotonic()
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        if (now := clock.monotonic()) >= swept + _SWEEP_SECONDS:
            swept = now
            if sum(connection.drop_if_stalled(now) for connection in list(connections)) >= _WORTH_COLLECTING_BYTES:
                asyncio.get_running_loop().call_later(_SWEEP_SECONDS, _give_memory_back)
