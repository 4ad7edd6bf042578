"""MCP over HTTP. Each request has a connection to itself, so its failure is its own.

In Streamable HTTP the answer comes on that connection. In HTTP+SSE, the transport of 2024-11-05, the server only
accepts the request there, and answers on one stream that lasts as long as the session.
"""

import asyncio
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import aiohttp
import msgspec
from aiohttp import ClientResponse
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from mcp_types import HEADER_MISMATCH, URL_ELICITATION_REQUIRED
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.network_errors import describe_network_error
from callgate_gateway.core.result import HttpReply
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt, Fault, Requester, parse_retry_after
from callgate_gateway.upstreams.mcp import redirects
from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, addressee, garbled, too_large
from callgate_gateway.upstreams.mcp.cookies import Cookies
from callgate_gateway.upstreams.mcp.framing import EDGE_BYTES, Events, Overlong
from callgate_gateway.upstreams.mcp.inboxes import Inbox, InboxChannel, noted
from callgate_gateway.upstreams.mcp.messages import id_of_unreadable, is_json_rpc, is_log_line, read_messages
from callgate_gateway.upstreams.pool import USER_AGENT, read_body

BACKGROUND_SECONDS = 5.0  # For work that no call waits for.
CLOSE_SECONDS = 1.0
STREAM_OPEN_SECONDS = 3.0
RESUME_SECONDS = 0.5  # Unless the server names a wait.
MIN_RESUME_SECONDS = 0.05
MAX_FAILED_RESUMES = 3

_SESSION_HEADER = "mcp-session-id"
_EVENT_STREAM = "text/event-stream"
_NETWORK_ERRORS = (aiohttp.ClientError, OSError)
_PROTOCOL_HEADERS = {"accept": f"application/json, {_EVENT_STREAM}", "content-type": "application/json"}
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")
_STREAM_START = re.compile(rb"(\xef\xbb\xbf)?\s*(event|data|id|retry|):")
# The specification asks for 404. Many servers answer 400, each in its own words.
_UNKNOWN_SESSION = re.compile(rb"No valid session ID|Server not initialized")
_SESSION = re.compile(rb"session", re.IGNORECASE)
_GONE = re.compile(rb"invalid|unknown|expired|missing|terminated|not found|no (valid|transport|active)", re.IGNORECASE)
_ABOUT_MCP_SESSION = re.compile(
    r"(?i)(?:(?:bad request|not found|error|the|invalid|unknown|expired|missing|or|no|such|valid|mcp)\W+)*"
    r"(?:session|server not initialized)"
)
_BARE_404 = (b"", b"not found")
_DROPPED = "The connection ended before it answered."


class HttpChannel(InboxChannel):
    def __init__(self, url: str, headers: Mapping[str, str], pool: Requester) -> None:
        super().__init__()
        self._url = URL(url)
        self._pool = pool
        self._headers = CIMultiDict(headers)
        self._headers.update(_PROTOCOL_HEADERS)
        self._cookies = Cookies()
        self._initialized = False
        self._closed = False
        self._listening = asyncio.Event()
        self._http_sse: asyncio.Task[None] | None = None  # Reads that transport's stream.
        self._background = BackgroundTasks()

    async def open(self) -> None:
        """Each request makes its own connection."""

    async def close(self) -> None:
        self._closed = True
        if self._http_sse:
            self._http_sse.cancel()
        # A lost channel may still carry calls, which ending the session would cut short.
        elif self.problem is None and self.stateful:
            self._background.spawn(self._try_to_tell("DELETE", None))
        self.lose("The connection was closed.")
        await self._background.close(CLOSE_SECONDS)

    async def notify(self, message: Message) -> None:
        await self._tell("POST", message)

    async def listen(self) -> None:
        """Read the stream on which a legacy server speaks unprompted. Raises ChannelError when it ends."""
        attempt = Attempt({})
        try:
            if self._http_sse:
                await self.lost.wait()
            elif response := await self._get_stream({}, attempt):
                self.stream_opened()  # A change made before this moment was not announced.
                await self._read_shared_stream(response)
        except _NETWORK_ERRORS as error:
            raise self._network_fault(error, attempt) from None
        raise ChannelError("The server has no event stream open.", Fault.DROPPED)

    async def switch_to_http_sse(self) -> bool:
        """Whether the server speaks that transport. If so, all further messages use it."""
        endpoint: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        async def read() -> None:
            if response := await self._try_to_get_stream({}):
                await self._read_shared_stream(response, endpoint)
            if endpoint.done() and redirects.within_origin(self._url, endpoint.result()):
                self.lose("The server ended its event stream.")

        reading = self._http_sse = self._background.spawn(read())
        either: list[asyncio.Future[Any]] = [reading, endpoint]
        await asyncio.wait(either, timeout=BACKGROUND_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not endpoint.done():
            reading.cancel()
            return False
        if (url := redirects.within_origin(self._url, endpoint.result())) is None:
            problem = "The server's `endpoint` event names another origin, where its credentials may not go."
            raise ChannelError(problem, Fault.UNREACHABLE)
        self._url, self.stateful = url, True
        self._headers.popall(_SESSION_HEADER, None)
        return True

    def _send_soon(self, message: Message) -> None:
        self._background.spawn(self._try_to_tell("POST", message))

    async def _exchange(self, request: Message, headers: Mapping[str, str], attempt: Attempt) -> Message:
        inbox = None
        if self._initialized or self._http_sse:
            inbox = self._inboxes[request["id"]] = Inbox()  # Before sending, as the answer may overtake the 202.
        try:
            response = await self._send("POST", request, headers, attempt)
            if request["method"] == "initialize" and response.status == 200 and not self._http_sse:
                self._join_session(response)
            answer = await self._read_answer(response, request["id"], attempt)
            if answer is None:
                answer = await self._await_elsewhere(response.status, inbox, attempt)
        except _NETWORK_ERRORS as error:
            raise self._network_fault(error, attempt) from None
        except asyncio.CancelledError:
            # Hanging up cancels a modern request. A legacy server has to be told.
            if attempt.sent and headers.get(MCP_PROTOCOL_VERSION_HEADER) not in MODERN_PROTOCOL_VERSIONS:
                self._cancel(request)
            raise
        finally:
            self._inboxes.pop(request["id"], None)
        if request["method"] == "initialize" and isinstance(result := answer.get("result"), dict):
            self._initialized = True
            if isinstance(version := result.get("protocolVersion"), str):
                self._headers[MCP_PROTOCOL_VERSION_HEADER] = version
        return noted(answer, attempt)

    def _join_session(self, response: ClientResponse) -> None:
        if session_id := response.headers.get(_SESSION_HEADER):
            self._headers[_SESSION_HEADER] = session_id
            self.stateful = True

    async def _read_answer(self, response: ClientResponse, request_id: int, attempt: Attempt) -> Message | None:
        """None if the server only accepted the request. What the body is counts for more than what it is called."""
        try:
            start, succeeded = await response.content.readany(), 200 <= response.status < 300
            is_stream = (
                _STREAM_START.match(start) if response.content_type != _EVENT_STREAM else not _JSON_START.match(start)
            )
            if succeeded and is_stream and not self._http_sse:
                return await self._read_resuming(response, start, request_id, attempt)
            if (body := await read_body(response, start)) is None:
                raise too_large()
        except BaseException:
            response.close()
            raise
        messages = read_messages(body)
        if not succeeded:
            return await self._read_refusal(response, body, messages, request_id, attempt)
        if answer := await self._take(messages, request_id, attempt):
            return answer
        if self._http_sse or response.status == 202 or not body.strip():
            return None
        if messages:
            raise garbled("it is JSON, but no JSON-RPC response with the request's id")
        raise garbled("it is a web page, not JSON" if body.lstrip().startswith(b"<") else "it is not JSON")

    async def _take(self, messages: list[Message], request_id: int, attempt: Attempt) -> Message | None:
        """The answer, if it is among these messages from the request's own connection."""
        for message in filter(is_json_rpc, messages):
            if "method" in message and addressee(message) == request_id:
                await self._pass_on(message, attempt)
            elif _answers(message, request_id):
                return message
            else:
                self._sort(message, attempt)
        return None

    async def _await_elsewhere(self, status: int, inbox: Inbox | None, attempt: Attempt) -> Message:
        if inbox and (self._http_sse or status == 202):
            if inbox.empty() and not self._listening.is_set():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._listening.wait(), STREAM_OPEN_SECONDS)
            if self._listening.is_set() or not inbox.empty():
                return await self._await_answer(inbox, attempt)
        raise garbled(f"it has HTTP status {status} and no message")

    async def _read_resuming(
        self, response: ClientResponse, start: bytes, request_id: int, attempt: Attempt
    ) -> Message:
        """A stream that ends early is taken up after its last event. The request is never sent again."""
        events, failures = Events(MAX_RESULT_BYTES), 0
        stream: ClientResponse | None = response
        while True:
            if stream and (answer := await self._read_own_stream(stream, start, events, request_id, attempt)):
                return answer
            if not events.last_id:
                raise ChannelError("The server ended its stream without an answer.", Fault.DROPPED)
            if failures == MAX_FAILED_RESUMES or self._closed:
                raise ChannelError(
                    "The server ended its stream without an answer, and did not resume it.", Fault.DROPPED
                )
            wait_seconds = RESUME_SECONDS if events.retry_seconds is None else events.retry_seconds
            await asyncio.sleep(max(wait_seconds, MIN_RESUME_SECONDS))
            stream, start = await self._try_to_get_stream({"last-event-id": events.last_id}), b""
            events, failures = events.resumed(), 0 if stream else failures + 1

    async def _read_own_stream(
        self, response: ClientResponse, chunk: bytes, events: Events, request_id: int, attempt: Attempt
    ) -> Message | None:
        """None if it ends without the answer."""
        answer = None
        try:
            with suppress(*_NETWORK_ERRORS):
                while answer is None:
                    chunk = chunk or await response.content.readany()
                    for data in events.feed(chunk) if chunk else events.finish():
                        messages = _read_event(events.name, data, request_id, is_whole=bool(chunk))
                        if answer := await self._take(messages, request_id, attempt):
                            break
                    if not chunk:
                        break
                    chunk = b""
            return answer
        finally:
            if answer is None:
                response.close()
            elif not response.content.is_eof():
                # A stream ends just after its answer, and its connection can then be used again.
                closing = asyncio.get_running_loop().call_later(BACKGROUND_SECONDS, response.close)
                response.content.on_eof(closing.cancel)

    async def _read_shared_stream(self, response: ClientResponse, endpoint: asyncio.Future[str] | None = None) -> None:
        events = Events(MAX_RESULT_BYTES)
        self._listening.set()
        try:
            with suppress(*_NETWORK_ERRORS):
                while chunk := await response.content.readany():
                    for data in events.feed(chunk):
                        if events.name != "endpoint":
                            self._receive(data)
                        elif endpoint and not endpoint.done() and isinstance(data, bytes):
                            endpoint.set_result(data.decode(errors="replace").strip())
        finally:
            response.close()
            self._listening.clear()
            self._drop_all("The server's event stream ended before it answered.")

    async def _read_refusal(
        self, response: ClientResponse, body: bytes, messages: list[Message], request_id: int, attempt: Attempt
    ) -> Message:
        status = response.status
        error = next((each for each in messages if each.get("error") and "method" not in each), {})
        is_ours = addressee(error) == request_id
        if error and error["error"]["code"] in (HEADER_MISMATCH, URL_ELICITATION_REQUIRED) and 400 <= status < 500:
            return error
        own_error = error["error"]["message"] if is_ours else None
        if self.stateful and _is_forgotten(status, body, own_error) and await self._is_confirmed(body):
            attempt.sent = False  # It was turned away unread.
            self.lose(problem := "The server forgot its session.")
            raise ChannelError(problem, Fault.UNREACHABLE)
        if self.stateful and _SESSION.search(body):
            self.tools_changed.set()  # A listing will show whether the session is over, with no call sent twice.
        if is_ours and status in (400, 404):  # Modern servers give these two to ordinary JSON-RPC errors.
            return error
        why = ""
        if status in redirects.REDIRECTS and "location" in response.headers:
            leaves = redirects.within_origin(self._url, response.headers["location"]) is None
            why = ", a redirect " + (
                "to another origin, which is not followed" if leaves else "that is not safe to follow"
            )
        raise ChannelError(
            f"The server answered with HTTP status {status}{why}.",
            Fault.STATUS,
            HttpReply(status, response.headers.get("content-type", ""), body),
            parse_retry_after(response.headers.get("retry-after"), time.time()),
        )

    async def _is_confirmed(self, refusal: bytes) -> bool:
        """A 404 that does not speak of the session may be one that a tool met. A ping then tells the two apart."""
        if _SESSION.search(refusal) or _UNKNOWN_SESSION.search(refusal) or refusal.strip().lower() in _BARE_404:
            return True
        with suppress(*_NETWORK_ERRORS, ChannelError):
            ping = {"jsonrpc": "2.0", "id": self.new_id(), "method": "ping"}
            response = await self._send("POST", ping, {}, Attempt({}))
            response.close()
            return response.status == 404
        return False

    async def _get_stream(self, headers: Mapping[str, str], attempt: Attempt) -> ClientResponse | None:
        response = await self._send("GET", None, {**headers, "accept": _EVENT_STREAM}, attempt)
        if response.status == 200 and response.content_type == _EVENT_STREAM:
            return response
        response.close()
        return None

    async def _try_to_get_stream(self, headers: Mapping[str, str]) -> ClientResponse | None:
        with suppress(*_NETWORK_ERRORS, ChannelError):
            return await self._get_stream(headers, Attempt({}))
        return None

    async def _send(
        self, verb: str, message: Message | None, headers: Mapping[str, str], attempt: Attempt
    ) -> ClientResponse:
        merged = CIMultiDict({"User-Agent": USER_AGENT, **attempt.headers})
        merged.update(self._headers)
        merged.update(headers)
        url, body = self._url, msgspec.json.encode(message) if message else None
        for _ in range(redirects.MAX_REDIRECTS + 1):
            # All agents share a channel that has no session, so it sends no cookies.
            with_cookies = self._cookies.added_to(merged, url) if self.stateful else merged
            response = await self._pool.request(verb, url, with_cookies, body, attempt)
            if self.stateful or message is None or message.get("method") == "initialize":
                self._cookies.keep(response, url)
            if (status := response.status) not in redirects.REDIRECTS or "location" not in response.headers:
                return response
            moved = redirects.within_origin(url, response.headers["location"])
            if moved is None or (message and message.get("method") == "tools/call" and status not in redirects.UNREAD):
                return response
            response.close()
            attempt.sent = False
            if url == self._url and not self._initialized and redirects.is_lasting(status, url, moved):
                self._url = moved
            url = moved
        raise ChannelError(f"The server redirected more than {redirects.MAX_REDIRECTS} times.", Fault.UNREACHABLE)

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
            not_http = isinstance(error, aiohttp.ClientResponseError)
            return ChannelError("The server's answer is not valid HTTP." if not_http else _DROPPED, Fault.DROPPED)
        self.lose(problem := describe_network_error(error))
        return ChannelError(problem, Fault.UNREACHABLE)


def _answers(message: Message, request_id: int) -> bool:
    """On a request's own connection, a response that names no other request is its answer."""
    if "method" in message:
        return False
    if (named := addressee(message)) is not None:
        return named == request_id
    return bool(message.get("error")) or ("result" in message and "id" not in message)


def _read_event(name: str, data: bytes | Overlong, request_id: int, *, is_whole: bool) -> list[Message]:
    """Events that are not JSON-RPC, such as pings and `[DONE]`, are skipped."""
    if isinstance(data, Overlong):
        raise too_large()
    if name == "endpoint":
        raise garbled("it is the stream of the HTTP+SSE transport")
    messages = read_messages(data)
    if not messages and is_whole and id_of_unreadable(data[:EDGE_BYTES], data[-EDGE_BYTES:]) == request_id:
        raise garbled("it is not JSON")
    return [
        each
        for each in messages
        if "jsonrpc" in each or (name == "message" and each.keys() & {"id", "method"} and not is_log_line(each))
    ]


def _is_forgotten(status: int, body: bytes, own_error: str | None) -> bool:
    """`own_error` is the message of an error that names the request.

    That server has read the request, and a tool that ran may have a session of its own to speak of.
    """
    if own_error is not None and not _ABOUT_MCP_SESSION.match(own_error):
        return False
    if status == 404 or (status == 400 and _UNKNOWN_SESSION.search(body)):
        return True
    return status in (400, 410) and own_error is None and bool(_SESSION.search(body) and _GONE.search(body))
