"""MCP over Streamable HTTP. Each request has a connection to itself, so its failure is its own."""

import asyncio
import re
import time
from collections.abc import Awaitable, Mapping
from contextlib import suppress

import aiohttp
import msgspec
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.result import HttpReply
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt, Fault, parse_retry_after
from callgate_gateway.upstreams.mcp import channel
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message, addressee, decode, garbled, too_large
from callgate_gateway.upstreams.mcp.framing import Events, Overlong
from callgate_gateway.upstreams.pool import USER_AGENT, Pool, read_body

BACKGROUND_SECONDS = 5.0  # For work that no call waits for.
CLOSE_SECONDS = 1.0

_SESSION_HEADER = "mcp-session-id"
_EVENT_STREAM = "text/event-stream"
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_PROTOCOL_HEADERS = {"accept": f"application/json, {_EVENT_STREAM}", "content-type": "application/json"}
# The specification asks for 404. Servers that follow the TypeScript SDK's examples answer 400 with these words.
_UNKNOWN_SESSION = re.compile(rb"No valid session ID|Server not initialized")


class HttpChannel(Channel):
    def __init__(self, url: str, headers: Mapping[str, str], pool: Pool) -> None:
        super().__init__()
        self._url = URL(url)
        self._pool = pool
        self._headers = CIMultiDict(headers)
        self._headers.update(_PROTOCOL_HEADERS)
        self._initialized = False
        self._background = BackgroundTasks()

    async def open(self) -> None:
        """Each request makes its own connection."""

    async def close(self) -> None:
        # A lost channel may still carry calls, which ending the session would cut short.
        if self.problem is None and self.stateful:
            self._background.spawn(self._try_to_tell("DELETE", None))
        self.lose("The connection was closed.")
        await self._background.close(CLOSE_SECONDS)

    async def notify(self, message: Message) -> None:
        await self._tell("POST", message)

    async def listen(self) -> None:
        """Read the stream on which a legacy server speaks unprompted. Raises ChannelError when it ends."""
        attempt = Attempt({})
        try:
            async with await self._send("GET", None, {}, attempt) as response:
                if response.status != 200 or response.content_type != _EVENT_STREAM:
                    raise ChannelError("The server offers no event stream.", Fault.STATUS)
                self.tools_changed.set()  # A change made before this moment was not announced.
                await self._read_stream(response, None, attempt)
        except _NETWORK_ERRORS as error:
            raise self._network_fault(error, attempt) from None

    def _send_soon(self, message: Message) -> None:
        self._background.spawn(self._try_to_tell("POST", message))

    async def _exchange(self, request: Message, headers: Mapping[str, str], attempt: Attempt) -> Message:
        try:
            response = await self._send("POST", request, headers, attempt)
            if request["method"] in channel.HANDSHAKE_METHODS and self._follow_redirect(response):
                response.close()
                response = await self._send("POST", request, headers, attempt)
            try:
                is_stream = 200 <= response.status < 300 and response.content_type == _EVENT_STREAM
                answer = await (self._read_stream if is_stream else self._read_whole)(response, request["id"], attempt)
            except BaseException:
                response.close()
                raise
        except _NETWORK_ERRORS as error:
            raise self._network_fault(error, attempt) from None
        except asyncio.CancelledError:
            # Hanging up cancels a modern request. A legacy server has to be told.
            if attempt.sent and headers.get(MCP_PROTOCOL_VERSION_HEADER) not in MODERN_PROTOCOL_VERSIONS:
                self._cancel(request)
            raise
        if not response.content.is_eof():
            # A stream ends just after its answer, and its connection can then be used again.
            response.content.on_eof(asyncio.get_running_loop().call_later(BACKGROUND_SECONDS, response.close).cancel)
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
                self._headers[MCP_PROTOCOL_VERSION_HEADER] = version
                self._initialized = True
                if session_id := response.headers.get(_SESSION_HEADER):
                    self._headers[_SESSION_HEADER] = session_id
                    self.stateful = True

    async def _read_stream(self, response: aiohttp.ClientResponse, request_id: int | None, attempt: Attempt) -> Message:
        events = Events(MAX_RESULT_BYTES)
        while chunk := await response.content.readany():
            for data in events.feed(chunk):
                if isinstance(data, Overlong):
                    raise too_large()
                if (message := decode(data)) is None:
                    raise garbled()
                # A log message names no request. Only its stream says whose it is, so stdio's are never passed on.
                if message.get("method") == channel.LOG_METHOD:
                    await self._pass_on(message, attempt)
                elif request_id is None or addressee(message) != request_id:
                    self._handle_unprompted(message)
                elif "method" in message:
                    await self._pass_on(message, attempt)
                else:
                    return message
        raise ChannelError("The server ended its stream without an answer.", Fault.DROPPED)

    async def _read_whole(self, response: aiohttp.ClientResponse, request_id: int, attempt: Attempt) -> Message:
        status, body = response.status, await read_body(response)
        if body is None:
            raise too_large()
        if 200 <= status < 300:
            answer = decode(body)
            if answer is None or (addressee(answer) != request_id and "error" not in answer):
                raise garbled()
            return answer
        # Modern servers give these two statuses to ordinary JSON-RPC errors.
        answer = decode(body) if status in (400, 404) else None
        if answer and "error" in answer and addressee(answer) == request_id and not self._initialized:
            return answer
        if self.stateful and (status == 404 or (status == 400 and _UNKNOWN_SESSION.search(body))):
            attempt.sent = False  # It was turned away unread.
            self.lose(problem := "The server forgot its session.")
            raise ChannelError(problem, Fault.UNREACHABLE)
        raise ChannelError(
            f"The server answered with HTTP status {status}.",
            Fault.STATUS,
            HttpReply(status, response.headers.get("content-type", ""), body),
            parse_retry_after(response.headers.get("retry-after"), time.time()),
        )

    def _send(
        self, verb: str, message: Message | None, headers: Mapping[str, str], attempt: Attempt
    ) -> Awaitable[aiohttp.ClientResponse]:
        merged = CIMultiDict({"User-Agent": USER_AGENT, **attempt.headers})
        merged.update(self._headers)
        merged.update(headers)
        return self._pool.request(verb, self._url, merged, msgspec.json.encode(message) if message else None, attempt)

    async def _tell(self, verb: str, message: Message | None) -> None:
        attempt = Attempt({})
        try:
            (await self._send(verb, message, {}, attempt)).release()
        except _NETWORK_ERRORS as error:
            raise self._network_fault(error, attempt) from None

    async def _try_to_tell(self, verb: str, message: Message | None) -> None:
        """No call waits for this, and its failure changes nothing."""
        with suppress(Exception):
            async with asyncio.timeout(BACKGROUND_SECONDS):
                await self._tell(verb, message)

    def _network_fault(self, error: Exception, attempt: Attempt) -> ChannelError:
        if attempt.sent:
            return ChannelError("The connection ended without an answer.", Fault.DROPPED)
        problem = "The server does not accept connections."
        if isinstance(error, aiohttp.ClientSSLError):
            problem = "A secure connection to the server could not be made."
        elif isinstance(error, aiohttp.ClientConnectorDNSError):
            problem = "The server's host name was not found."
        self.lose(problem)
        return ChannelError(problem, Fault.UNREACHABLE)
