"""MCP between this process's standard streams and a gateway's `/mcp`. Messages of any protocol version pass through."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import anyio.to_thread
import httpx
import msgspec
from mcp.shared import inbound
from mcp_types import HEADER_MISMATCH, INTERNAL_ERROR, INVALID_REQUEST, PARSE_ERROR, PROTOCOL_VERSION_META_KEY

from callgate_gateway.cli import gemini_quirks
from callgate_gateway.cli.conversations import Conversations, UnknownRunError
from callgate_gateway.cli.signals import stop_event
from callgate_gateway.cli.terminal import say
from callgate_gateway.core.tasks import BackgroundTasks, reconnect_delays
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES
from callgate_gateway.upstreams.mcp.channel import Message, decode
from callgate_gateway.upstreams.mcp.framing import Events, Lines, Overlong

# Together under the 2 s that the official clients wait between closing our input and killing us.
FINISH_SECONDS = 1.0
CANCEL_SECONDS = 0.75
_GOODBYE_SECONDS = 0.2
# A result may be there twice, as text and as structure, and escaping makes each longer.
_MAX_EVENT_BYTES = 16 * MAX_RESULT_BYTES
# More than the gateway takes, so that the refusal is its own and finds its way to the right request.
_MAX_LINE_BYTES = 16 * 1024 * 1024
# The TypeScript clients hang up when their buffer passes 10 MiB, and it may hold a little of the next line.
_MAX_PAGE_BYTES = 10 * 1024 * 1024 - 128 * 1024
_CANCEL_AGAIN_SECONDS = 0.25
_OPEN_SECONDS = 5.0
_RECONNECT_SECONDS = (0.25, 5.0)
_SESSION_HEADER = "mcp-session-id"
_IN_A_RUN = ("tools/call", "resources/read", "prompts/get")
_HEADERS = {"accept": "application/json, text/event-stream", "content-type": "application/json"}


class _Fault(Exception):
    """The gateway gave no answer in MCP. The text is for the client's user."""


@dataclass
class _Request:
    message: Message
    run_id: str | None = None
    task: asyncio.Task[Any] = field(init=False)
    answer: Message | None = None
    arrived: asyncio.Event = field(default_factory=asyncio.Event)
    cancelled: bool = False


async def run_bridge(client: httpx.AsyncClient, conversations: Conversations | None = None) -> None:
    """Until the input ends or a signal comes. Without `conversations`, the client's own header names the run."""
    stop = stop_event()
    async with client:
        bridge = _Bridge(client, conversations)
        serving = asyncio.create_task(bridge.serve())
        serving.add_done_callback(lambda _: stop.set())
        await stop.wait()
        serving.cancel()
        await bridge.close()
        with suppress(asyncio.CancelledError):
            await serving


class _Bridge:
    def __init__(self, client: httpx.AsyncClient, conversations: Conversations | None) -> None:
        self._client = client
        self._conversations = conversations
        self._latest_run: str | None = None
        self._is_gemini = False
        self._place = client.base_url.netloc.decode()
        self._session_headers: dict[str, str] = {}
        self._mirrored_arguments: dict[str, dict[tuple[str, ...], str]] = {}
        self._requests: dict[str | int, _Request] = {}
        self._subscriptions: dict[str, _Request] = {}
        self._tasks = BackgroundTasks()
        self._listening: asyncio.Task[None] | None = None

    async def serve(self) -> None:
        async for line in _read_input():
            if isinstance(line, list):
                batch = [request for message in line if (request := self._take(message, alone=False))]
                self._tasks.spawn(_answer_together(batch))
            elif (request := self._take(line, alone=True)) and line["method"] == "initialize":
                await request.task  # What follows needs its session.
        await self._tasks.wait(FINISH_SECONDS)

    async def close(self) -> None:
        """Nobody is left to read an answer, so what is still running is cancelled."""
        if self._listening:
            self._listening.cancel()
        for request in self._requests.values():
            self._tasks.spawn(self._cancel(request))
        await self._tasks.close(CANCEL_SECONDS)
        if _SESSION_HEADER in self._session_headers:
            with suppress(httpx.HTTPError):
                await self._client.delete("mcp", headers=self._headers({}), timeout=_GOODBYE_SECONDS)

    def _take(self, message: Message, *, alone: bool) -> _Request | None:
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": str() | int() as request_id}}:
                if request := self._requests.get(request_id):
                    self._tasks.spawn(self._cancel(request))
            case {"method": str(), "id": str() | int() as request_id}:
                request = self._requests[request_id] = _Request(message)
                request.task = self._tasks.spawn(self._forward(request, alone=alone))
                return request
            case {"method": _, "id": _}:
                _write(_error(None, INVALID_REQUEST, "A request needs a method, and a string or integer as its id."))
            case _:
                self._tasks.spawn(self._tell(message))
        return None

    async def _forward(self, request: _Request, *, alone: bool) -> None:
        message = request.message
        try:
            request.run_id = await self._run_of(message)
            request.answer = {**await self._answer(request), "id": message["id"]}
        except _Fault as fault:
            if not request.cancelled:
                say(f"callgate: {fault}", stderr=True)
                request.answer = _error(message["id"], INTERNAL_ERROR, str(fault))
        finally:
            request.arrived.set()
            if self._requests.get(message["id"]) is request:
                del self._requests[message["id"]]
        if alone and request.answer and not request.cancelled:
            _write(request.answer)

    async def _run_of(self, message: Message) -> str | None:
        """Calls, reads and prompts put text before the model, so they must be in its run. A list need not be."""
        if self._conversations and message["method"] in _IN_A_RUN:
            params = message.get("params")
            meta = params.get("_meta") if isinstance(params, dict) else None
            try:
                self._latest_run = await self._conversations.run_of(meta if isinstance(meta, dict) else {})
            except (UnknownRunError, OSError, ValueError, msgspec.DecodeError) as error:
                raise _Fault(f"The run of this request is not known, so nothing was sent. {error}") from None
        return self._latest_run

    async def _answer(self, request: _Request) -> Message:
        message = request.message
        if self._is_gemini and message["method"] == "tools/call":
            gemini_quirks.mend_call(message)
            return gemini_quirks.mended_answer(await self._exchange(request))
        response = await self._exchange(request)
        match message, response:
            case {"method": "initialize"}, {"result": {"protocolVersion": str(version)} as result}:
                self._session_headers[inbound.MCP_PROTOCOL_VERSION_HEADER] = version
                self._is_gemini = gemini_quirks.is_gemini(message)
                await self._start_listening(result.get("capabilities", {}))
            case {"method": "tools/list"}, {"result": {"tools": list(tools)} as result}:
                result |= _page(tools, (message.get("params") or {}).get("cursor"))
            case {"method": "resources/subscribe", "params": {"uri": str(uri)}}, {"result": _}:
                self._subscriptions[uri] = request
            case {"method": "resources/unsubscribe", "params": {"uri": str(uri)}}, _:
                self._subscriptions.pop(uri, None)
            case {"method": "tools/call"}, {"error": {"code": code}} if code == HEADER_MISMATCH:
                # Turned away before it ran. A stdio client knows nothing of the arguments that HTTP mirrors.
                await self._learn_mirrored_arguments(request)
                return await self._exchange(request)
        return response

    async def _start_listening(self, capabilities: Message) -> None:
        """Returns once the stream is open, so that the client misses no change after its first list."""
        if self._listening:
            self._listening.cancel()
        tried = asyncio.Event()
        lists = [kind for kind in ("tools", "resources", "prompts") if capabilities.get(kind, {}).get("listChanged")]
        if lists:
            self._listening = asyncio.create_task(self._listen(lists, tried))
            with suppress(TimeoutError):  # A proxy may hold the headers back until the first event.
                await asyncio.wait_for(tried.wait(), _OPEN_SECONDS)
            tried.set()

    async def _listen(self, lists: list[str], tried: asyncio.Event) -> None:
        """Passes on what the gateway tells a legacy client outside any request, through restarts of the gateway."""
        for delay in reconnect_delays(*_RECONNECT_SECONDS):
            with suppress(httpx.HTTPError, _Fault):
                async with self._client.stream("GET", "mcp", headers=self._headers({})) as response:
                    if response.is_success and tried.is_set():
                        await self._catch_up(lists)
                    tried.set()
                    async for message in self._read_messages(response):
                        if "method" in message:
                            _write(message)
            tried.set()
            await asyncio.sleep(delay)

    async def _catch_up(self, lists: list[str]) -> None:
        """Anything may have changed while the stream was down, and the gateway may have forgotten the session."""
        for uri, request in list(self._subscriptions.items()):
            await self._exchange(request)
            _write({"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": uri}})
        for kind in lists:
            _write({"jsonrpc": "2.0", "method": f"notifications/{kind}/list_changed"})

    async def _exchange(self, request: _Request) -> Message:
        """Returns the response, having passed on whatever came before it."""
        body, headers = msgspec.json.encode(request.message), self._headers(request.message)
        if request.run_id:
            headers["x-run-id"] = request.run_id
        try:
            async with self._client.stream("POST", "mcp", content=body, headers=headers) as response:
                request.arrived.set()
                if session_id := response.headers.get(_SESSION_HEADER):
                    self._session_headers[_SESSION_HEADER] = session_id
                answer = None
                async for message in self._read_messages(response):
                    if "method" not in message:
                        answer = message  # Read on to the end, so that the connection can be used again.
                    elif not request.cancelled:
                        _write(message)
                if answer:
                    return answer
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise _Fault(f"Cannot reach a gateway at {self._place}, so nothing was sent: {error}") from None
        except httpx.HTTPError:
            pass
        raise _Fault(f"The gateway at {self._place} did not answer, and the request may have taken effect.")

    async def _read_messages(self, response: httpx.Response) -> AsyncIterator[Message]:
        if response.status_code == 401:
            raise _Fault(f"The gateway at {self._place} does not accept CALLGATE_KEY as an agent's key.")
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            yield self._as_message(await response.aread(), response)
            return
        events = Events(_MAX_EVENT_BYTES)
        async for chunk in response.aiter_bytes():
            for data in events.feed(chunk):
                yield self._as_message(data, response)

    def _as_message(self, data: bytes | Overlong, response: httpx.Response) -> Message:
        message = decode(data) if isinstance(data, bytes) else None
        if message is None or message.get("jsonrpc") != "2.0":
            raise _Fault(
                f"The answer from {self._place} (HTTP {response.status_code}) is not MCP. "
                "CALLGATE_URL should be the gateway's base URL, without /mcp."
            )
        return message

    async def _cancel(self, request: _Request) -> None:
        request.cancelled = True
        if _modern_version(request.message) is None:
            # Hanging up is no cancel for a legacy client, and a notification that overtakes its request does nothing.
            # Only the response's headers show that it has arrived, and they may wait for the tool's first word.
            params, arrived = {"requestId": request.message["id"]}, False
            while not arrived:
                with suppress(TimeoutError):
                    arrived = await asyncio.wait_for(request.arrived.wait(), _CANCEL_AGAIN_SECONDS)
                await self._tell({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": params})
        request.task.cancel()

    async def _tell(self, message: Message) -> None:
        """Sends a notification, or the answer to a tool's question."""
        try:
            response = await self._client.post(
                "mcp", content=msgspec.json.encode(message), headers=self._headers(message)
            )
            response.raise_for_status()
        except httpx.HTTPError:
            say(f"callgate: The gateway at {self._place} did not take a message.", stderr=True)

    async def _learn_mirrored_arguments(self, request: _Request) -> None:
        call = request.message
        meta = {key: value for key, value in call["params"]["_meta"].items() if key != "progressToken"}
        asked = _Request({**call, "method": "tools/list", "params": {"_meta": meta}}, request.run_id)
        listing = await self._exchange(asked)
        tools = listing.get("result", {}).get("tools", [])
        self._mirrored_arguments = {tool["name"]: inbound.x_mcp_header_map(tool["inputSchema"]) for tool in tools}

    def _headers(self, message: Message) -> dict[str, str]:
        if (version := _modern_version(message)) is None:
            return _HEADERS | self._session_headers
        named = {inbound.MCP_PROTOCOL_VERSION_HEADER: version, inbound.MCP_METHOD_HEADER: str(message.get("method"))}
        params, mirrored = message["params"], {}
        if isinstance(name := params.get(inbound.NAME_BEARING_METHODS.get(named[inbound.MCP_METHOD_HEADER])), str):
            named[inbound.MCP_NAME_HEADER] = name
            mirrored = inbound.mcp_param_headers(self._mirrored_arguments.get(name, {}), params.get("arguments"))
        return _HEADERS | {header: inbound.encode_header_value(value) for header, value in named.items()} | mirrored


async def _answer_together(batch: list[_Request]) -> None:
    await asyncio.gather(*(request.task for request in batch), return_exceptions=True)
    if answers := [request.answer for request in batch if request.answer and not request.cancelled]:
        _write(answers)


def _page(tools: list[Message], cursor: str | None) -> Message:
    """The gateway lists all at once, since some clients read only one page. A cursor is the next tool's name."""
    names = [tool["name"] for tool in tools]
    page: list[Message] = []
    room = _MAX_PAGE_BYTES
    for tool in tools[names.index(cursor) if cursor in names else 0 :]:
        size = len(msgspec.json.encode(tool)) + 1
        if size > _MAX_PAGE_BYTES:
            say(f"callgate: {tool['name']} is not listed, since it alone is about 10 MiB or more.", stderr=True)
        elif size > room:
            say("callgate: The list of tools is about 10 MiB or more, so it is sent in pages.", stderr=True)
            return {"tools": page, "nextCursor": tool["name"]}
        else:
            page.append(tool)
            room -= size
    return {"tools": page}


def _modern_version(message: Message) -> str | None:
    match message:
        case {"params": {"_meta": dict(meta)}} if isinstance(meta.get(PROTOCOL_VERSION_META_KEY), str):
            return str(meta[PROTOCOL_VERSION_META_KEY])
    return None


async def _read_input() -> AsyncIterator[Message | list[Message]]:
    lines, chunk = Lines(_MAX_LINE_BYTES), b"\n"
    while chunk:
        chunk = await anyio.to_thread.run_sync(os.read, sys.stdin.fileno(), 1 << 16, abandon_on_cancel=True)
        for line in lines.feed(chunk or b"\n"):
            if isinstance(line, Overlong):
                if line.head:
                    _write(_error(None, INVALID_REQUEST, f"A line is over {_MAX_LINE_BYTES >> 20} MiB."))
            elif (message := decode(line)) is not None:
                yield message
            elif batch := _as_batch(line):
                yield batch
            elif line.strip():
                _write(_error(None, PARSE_ERROR, "Each line should be one JSON-RPC message."))


def _as_batch(line: bytes) -> list[Message]:
    try:
        return msgspec.json.decode(line, type=list[Message])
    except (ValueError, RecursionError):
        return []


def _error(request_id: str | int | None, code: int, words: str) -> Message:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": words}}


def _write(message: Message | list[Message]) -> None:
    unwritten = memoryview(msgspec.json.encode(message) + b"\n")
    with suppress(BrokenPipeError):  # The client has gone, and our input is about to end.
        while unwritten:
            unwritten = unwritten[os.write(sys.stdout.fileno(), unwritten) :]
