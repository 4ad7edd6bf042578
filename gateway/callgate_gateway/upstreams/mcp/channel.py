"""JSON-RPC with one server: the part that both transports share.

The SDK's own transports cannot say whether a request left, hide HTTP statuses, and read lines of any length.
"""

import asyncio
import itertools
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError

from callgate_gateway.core.result import Reply
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault

log = logging.getLogger("callgate.upstream")

Message = dict[str, Any]

LOG_METHOD = "notifications/message"
HANDSHAKE_METHODS = ("server/discover", "initialize")
_DECODER = msgspec.json.Decoder(Message)
_HIGH, _LOW = rb"[dD][89abAB][0-9a-fA-F]{2}", rb"[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"\\u(?:%b(?!\\u%b)|(?<!\\u%b\\u)%b)" % (_HIGH, _LOW, _HIGH, _LOW))


class _Progress(msgspec.Struct):
    progress: float
    total: float | None = None
    message: str | None = None


class _Log(msgspec.Struct):
    level: str
    data: Any
    logger: str | None = None


class ChannelError(Exception):
    """A request got no JSON-RPC answer. `problem` is for the operator, and never quotes the target or the server."""

    def __init__(self, problem: str, fault: Fault, reply: Reply | None = None, retry_after: float | None = None):
        super().__init__(problem)
        self.problem = problem
        self.delivery = Delivery(reply, fault, retry_after, cause=problem)


def too_large() -> ChannelError:
    return ChannelError("The server's answer is too large.", Fault.TOO_LARGE)


def garbled(why: str = "it cannot be read") -> ChannelError:
    return ChannelError(f"The server's answer is not valid MCP: {why}.", Fault.GARBLED)


def describe(error: ChannelError | MCPError | TimeoutError) -> str:
    """For the operator."""
    if isinstance(error, MCPError):
        return f"The server answered with JSON-RPC error {error.code}."
    return error.problem if isinstance(error, ChannelError) else "The server did not answer in time."


def pass_on_log(params: object, attempt: Attempt) -> None:
    """Log messages are a courtesy, and must not cost the call its result."""
    try:
        if attempt.log_listener:
            entry = msgspec.convert(params, _Log)
            attempt.log_listener.hear(entry.level, entry.logger, entry.data)
    except Exception:
        log.debug("A log message was dropped.", exc_info=True)


class Channel(ABC):
    def __init__(self) -> None:
        self.problem: str | None = None  # Once set, the channel takes no new calls.
        self.stateful = False  # Whether the server may remember one call at the next.
        self.lost = asyncio.Event()
        self.tools_changed = asyncio.Event()  # Or the prompts, which are read with them.
        self.on_message: Callable[[Message, Attempt | None], None] = lambda message, attempt: None
        self.on_stream_opened: Callable[[], None] = lambda: None
        self.new_id = itertools.count(1).__next__

    @abstractmethod
    async def open(self) -> None: ...

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    def _send_soon(self, message: Message) -> None:
        """Send a message that has no answer, without waiting or failing."""

    @abstractmethod
    async def _exchange(self, request: Message, headers: Mapping[str, str], attempt: Attempt) -> Message:
        """Send a request and return its response. Cancelling this cancels the request at the server."""

    async def request(
        self,
        method: str,
        params: Message,
        headers: Mapping[str, str],
        attempt: Attempt | None = None,
        request_id: int | None = None,
    ) -> Message:
        """Return the result, or raise `MCPError` for a JSON-RPC error and `ChannelError` for anything else."""
        attempt = attempt or Attempt({})
        request_id = request_id or self.new_id()
        if attempt.on_progress:
            params = {**params, "_meta": {**params.get("_meta", {}), "progressToken": request_id}}
        request = {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}
        response = await self._exchange(request, headers, attempt)
        match response.get("error"):
            case {"code": int(code), "message": str(words), **rest}:
                raise MCPError(code, words, rest.get("data"))
        if isinstance(result := response.get("result"), dict):
            return result
        raise garbled("it has neither a `result` object nor an `error`")

    async def notify(self, message: Message) -> None:
        """Send a message that has no answer, and wait until later ones cannot overtake it."""
        self._send_soon(message)

    def stream_opened(self) -> None:
        """A change made before this moment was not announced."""
        self.tools_changed.set()
        self.on_stream_opened()

    def tell(self, message: Message) -> None:
        self._send_soon(message)

    def lose(self, problem: str) -> None:
        self.problem = self.problem or problem
        self.lost.set()

    def _cancel(self, request: Message) -> None:
        if request["method"] not in HANDSHAKE_METHODS:
            params = {"requestId": request["id"]}
            self._send_soon({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})

    async def _pass_on(self, notification: Message, attempt: Attempt) -> None:
        """Progress is a courtesy, and must not cost the call its result."""
        if notification["method"] != "notifications/progress":
            self._handle_unprompted(notification, attempt)
        elif attempt.on_progress:
            try:
                report = msgspec.convert(notification["params"], _Progress)
                await attempt.on_progress(report.progress, report.total, report.message)
            except Exception:
                log.debug("A progress report was dropped.", exc_info=True)

    def _handle_unprompted(self, message: Message, attempt: Attempt | None = None) -> None:
        """`attempt` is the request on whose own stream the message came."""
        match message:
            case {"method": "ping", "id": request_id}:
                self._send_soon({"jsonrpc": "2.0", "id": request_id, "result": {}})
            case _:
                self.on_message(message, attempt)


def decode(data: bytes) -> Message | None:
    try:
        return _DECODER.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError):
        # JavaScript writes half of a surrogate pair where it cuts a string inside an emoji. Each escaped backslash is
        # respelt first, so that what follows one is not taken for an escape.
        fixed, halves = _HALF_PAIR.subn(rb"\\ufffd", data.replace(rb"\\", rb"\u005c"))
    return decode(fixed) if halves else None


def addressee(message: Message) -> int | None:
    """The request of ours that a response or a progress report belongs to."""
    request_id = None if "method" in message else message.get("id")
    if message.get("method") == "notifications/progress" and isinstance(params := message.get("params"), dict):
        request_id = params.get("progressToken")
    return request_id if isinstance(request_id, int) else None
