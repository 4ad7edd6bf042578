"""MCP over Streamable HTTP. Each request has a connection to itself, so its failure is its own."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, Coroutine, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from yarl import URL

from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt, Fault, parse_retry_after
from callgate_gateway.upstreams.mcp.channel import (
    HANDSHAKE_METHODS,
    Channel,
    ChannelError,
    Message,
    SessionForgotten,
    addressee,
    decode,
    garbled,
    report_log,
    report_progress,
    too_large,
)
from callgate_gateway.upstreams.mcp.framing import Events, Overlong
from callgate_gateway.upstreams.pool import Pool, read_body

ERRAND_SECONDS = 5.0
FAREWELL_SECONDS = 1.0

_SESSION_HEADER = "mcp-session-id"
_EVENT_STREAM = "text/event-stream"
_PROTOCOL_HEADERS = {"accept": f"application/json, {_EVENT_STREAM}", "content-type": "application/json"}
# The specification asks for 404. Servers that follow the TypeScript SDK's examples answer 400 with these words.
_UNKNOWN_SESSION = re.compile(rb"No valid session ID|Server not initialized")


@dataclass(frozen=True)
class HttpTarget:
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)


class HttpChannel(Channel):
    def __init__(self, target: HttpTarget, pool: Pool) -> None:
        super().__init__()
        self._target = target
        self._pool = pool
        self._session_headers: dict[str, str] = {}
        self._errands: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        self._url = URL(self._target.url)

    async def close(self) -> None:
        # A lost channel may still carry calls, which ending the session would cut short.
        if self.problem is None and _SESSION_HEADER in self._session_headers:
            self._run_errand(self._tell("DELETE", None))
        self.lose("The connection was closed.")
        if self._errands:
            await asyncio.wait(self._errands, timeout=FAREWELL_SECONDS)
        for errand in self._errands:
            errand.cancel()

    async def notify(self, message: Message) -> None:
        await self._tell("POST", message)

    async def listen(self) -> None:
        """Read the stream on which a legacy server speaks unprompted, until it ends."""
        attempt = Attempt({})
        with self._network_faults(attempt):
            async with await self._send("GET", None, {}, attempt) as response:
                if response.status != 200 or response.content_type != _EVENT_STREAM:
                    raise ChannelError("The server offers no event stream.", Fault.STATUS)
                self.tools_changed.set()  # A change made before this moment was not announced.
                async for message in _messages(response):
                    self._handle_unprompted(message)

    def _send_soon(self, message: Message) -> None:
        self._run_errand(self.notify(message))

    async def _exchange(self, request: Message, headers: Mapping[str, str], attempt: Attempt) -> Message:
        try:
            with self._network_faults(attempt):
                response = await self._send("POST", request, headers, attempt)
                if request["method"] in HANDSHAKE_METHODS and self._follow_redirect(response):
                    response.close()
                    response = await self._send("POST", request, headers, attempt)
                try:
                    answer = await self._read_answer(response, request["id"], attempt)
                except BaseException:
                    response.close()
                    raise
        except asyncio.CancelledError:
            # Hanging up cancels a modern request. A legacy server has to be told.
            if attempt.sent and headers.get(MCP_PROTOCOL_VERSION_HEADER) not in MODERN_PROTOCOL_VERSIONS:
                self._cancel(request)
            raise
        if not response.content.is_eof():
            self._run_errand(_finish_reading(response))
        if request["method"] == "initialize":
            self._join_session(response, answer)
        return answer

    def _follow_redirect(self, response: aiohttp.ClientResponse) -> bool:
        """Move within the origin only, as from `/mcp` to `/mcp/`: the headers hold credentials."""
        if response.status not in (307, 308):
            return False
        moved = self._url.join(URL(response.headers.get("location", "")))
        if moved.origin() != self._url.origin():
            return False
        self._url = moved
        return True

    def _join_session(self, response: aiohttp.ClientResponse, answer: Message) -> None:
        match answer:
            case {"result": {"protocolVersion": str(version)}}:
                self._session_headers[MCP_PROTOCOL_VERSION_HEADER] = version
                if session_id := response.headers.get(_SESSION_HEADER):
                    self._session_headers[_SESSION_HEADER] = session_id
                    self.stateful = True

    async def _read_answer(self, response: aiohttp.ClientResponse, request_id: int, attempt: Attempt) -> Message:
        if not 200 <= response.status < 300:
            return await self._read_refusal(response, request_id, attempt)
        if response.content_type != _EVENT_STREAM:
            answer = decode(await _read_body(response))
            if answer is None or (addressee(answer) != request_id and "error" not in answer):
                raise garbled()
            return answer
        async with aclosing(_messages(response)) as messages:
            async for message in messages:
                # A log message names no request. Only its stream says whose it is, so stdio's are never passed on.
                if message.get("method") == "notifications/message":
                    report_log(message, attempt)
                elif addressee(message) != request_id:
                    self._handle_unprompted(message)
                elif "method" in message:
                    await report_progress(message, attempt)
                else:
                    return message
        raise ChannelError("The server ended its stream without an answer.", Fault.DROPPED)

    async def _read_refusal(self, response: aiohttp.ClientResponse, request_id: int, attempt: Attempt) -> Message:
        status, body = response.status, await _read_body(response)
        # Modern servers give these two statuses to ordinary JSON-RPC errors.
        answer = decode(body) if status in (400, 404) else None
        if answer and "error" in answer and addressee(answer) == request_id and not self._session_headers:
            return answer
        if _SESSION_HEADER in self._session_headers and (
            status == 404 or (status == 400 and _UNKNOWN_SESSION.search(body))
        ):
            forgotten = SessionForgotten()
            attempt.sent = False
            self.lose(forgotten.problem)
            raise forgotten
        raise ChannelError(
            f"The server answered with HTTP status {status}.",
            Fault.STATUS,
            HttpReply(status, response.headers.get("content-type", ""), body),
            parse_retry_after(response.headers.get("retry-after"), time.time()),
        )

    async def _send(
        self, verb: str, message: Message | None, headers: Mapping[str, str], attempt: Attempt
    ) -> aiohttp.ClientResponse:
        layers = (attempt.headers, self._target.headers, _PROTOCOL_HEADERS, self._session_headers, headers)
        merged = {name.lower(): value for layer in layers for name, value in layer.items()}
        body = aiohttp.BytesPayload(msgspec.json.encode(message)) if message else None
        return await self._pool.request(verb, self._url, merged, body, attempt)

    async def _tell(self, verb: str, message: Message | None) -> None:
        attempt = Attempt({})
        with self._network_faults(attempt):
            (await self._send(verb, message, {}, attempt)).release()

    @contextmanager
    def _network_faults(self, attempt: Attempt) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, OSError) as error:
            if attempt.sent:
                raise ChannelError("The connection ended without an answer.", Fault.DROPPED) from None
            problem = _describe_unreachable(error)
            self.lose(problem)
            raise ChannelError(problem, Fault.UNREACHABLE) from None

    def _run_errand(self, work: Coroutine[Any, Any, None]) -> None:
        """Do something that no call waits for, and whose failure changes nothing."""
        errand = asyncio.create_task(work)
        deadline = asyncio.get_running_loop().call_later(ERRAND_SECONDS, errand.cancel)

        def forget(_: object) -> None:
            deadline.cancel()
            self._errands.discard(errand)
            with suppress(asyncio.CancelledError):
                errand.exception()

        self._errands.add(errand)
        errand.add_done_callback(forget)


def _describe_unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientSSLError):
        return "A secure connection to the server could not be made."
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "The server's host name was not found."
    return "The server does not accept connections."


async def _read_body(response: aiohttp.ClientResponse) -> bytes:
    if (body := await read_body(response)) is None:
        raise too_large()
    return body


async def _messages(response: aiohttp.ClientResponse) -> AsyncGenerator[Message, None]:
    events = Events(MAX_RESULT_BYTES)
    async for chunk in response.content.iter_any():
        for data in events.feed(chunk):
            if isinstance(data, Overlong):
                raise too_large()
            if (message := decode(data)) is None:
                raise garbled()
            yield message


async def _finish_reading(response: aiohttp.ClientResponse) -> None:
    """A stream ends just after its answer. Reading to the end lets its connection be used again."""
    async with response:
        await response.content.wait_eof()
