"""The calls that are sent, how each kind of server takes them, and what counts as a correct answer."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec

from benchmarks.speed.service import LEGACY_REVISION, MCP_REVISION, REGIONS, Json, answer, progress_notification

KEY = "a-key-for-the-speed-benchmark-on-loopback"
CALLS_A_RUN = 50
RUNS_AT_ONCE = 16
MCP_ACCEPT = "application/json, text/event-stream"

_encode = msgspec.json.encode


class Call(NamedTuple):
    number: int
    run: str
    tool: str
    arguments: Json


def calls(tools: Sequence[str], more: Json | None = None) -> Iterator[Call]:
    """No two have the same arguments, and no run was seen before. The tools take turns."""
    batch, first = secrets.token_hex(4), secrets.randbelow(10**9)
    for n in itertools.count():
        run = n // (CALLS_A_RUN * RUNS_AT_ONCE) * RUNS_AT_ONCE + n % RUNS_AT_ONCE
        arguments = {"item": first + n, "region": REGIONS[n % 4], **(more or {})}
        yield Call(n, f"{batch}-{run}", tools[n % len(tools)], arguments)


@dataclass(frozen=True)
class Dialect:
    request: Callable[[Call], bytes]
    result: Callable[[Call, Json], Any]
    greeting: bytes | None = None
    """What a real client would send once, before its calls."""
    progress: Sequence[Json] = ()
    """The reports that must come before each answer."""
    initialize: Json | None = None
    """With these parameters a legacy MCP client opens its session."""

    def is_correct(self, call: Call, status: int, body: bytes) -> bool:
        try:
            *reports, reply = _messages(body)
            expected = [progress_notification(call.number, each) for each in self.progress]
            return status == 200 and reports == expected and self.result(call, reply) == answer(call.arguments)
        except (ValueError, LookupError, TypeError):
            return False

    def in_session(self, session_id: str) -> "Dialect":
        header = f"\r\nmcp-session-id: {session_id}\r\n".encode()
        return replace(
            self,
            request=lambda call: self.request(call).replace(b"\r\n", header, 1),
            greeting=self.greeting and self.greeting.replace(b"\r\n", header, 1),
        )


def _messages(body: bytes) -> list[Any]:
    """Of a JSON body, or of an event stream with a line for each."""
    if body.lstrip().startswith(b"{"):  # A slow answer to a legacy client begins with white space.
        return [msgspec.json.decode(body)]
    return [msgspec.json.decode(line[5:]) for line in body.splitlines() if line.startswith(b"data:")]


def _http(line: str, run: str, body: bytes = b"", headers: str = "") -> bytes:
    return (
        f"{line} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {KEY}\r\nx-run-id: {run}\r\n{headers}"
        f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
    ).encode() + body


def _service_request(call: Call) -> bytes:
    if call.tool == "order":
        return _http("POST /orders", call.run, _encode(call.arguments))
    query = "&".join(f"{name}={value}" for name, value in call.arguments.items() if name != "item")
    return _http(f"GET /items/{call.arguments['item']}?{query}", call.run)


def _api_request(call: Call) -> bytes:
    return _http(f"POST /v1/tools/{call.tool}", call.run, _encode(call.arguments))


def mcp_client(
    *, legacy: bool = False, capabilities: Json | None = None, progress: Sequence[Json] | None = None
) -> Dialect:
    """With `progress`, even if it is empty, each call carries a progress token."""
    revision, capabilities = LEGACY_REVISION if legacy else MCP_REVISION, capabilities or {}
    envelope = {
        "io.modelcontextprotocol/protocolVersion": revision,
        "io.modelcontextprotocol/clientCapabilities": capabilities,
    }

    def request(method: str, number: int, run: str, params: Json) -> bytes:
        headers = f"accept: {MCP_ACCEPT}\r\nmcp-protocol-version: {revision}\r\n"
        if not legacy:
            params = params | {"_meta": envelope | params.get("_meta", {})}
            headers += f"mcp-method: {method}\r\n" + (f"mcp-name: {params['name']}\r\n" if "name" in params else "")
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
        return _http("POST /mcp", run, _encode(message), headers)

    def call_tool(call: Call) -> bytes:
        token = {} if progress is None else {"_meta": {"progressToken": call.number}}
        return request("tools/call", call.number, call.run, {"name": call.tool, "arguments": call.arguments, **token})

    initialize = {
        "protocolVersion": revision,
        "capabilities": capabilities,
        "clientInfo": {"name": "load", "version": "1"},
    }
    greeting = request("tools/list", 0, "greeting", {})
    return Dialect(call_tool, _mcp_result, greeting, progress or (), initialize if legacy else None)


def _mcp_result(call: Call, reply: Json) -> Any:
    result = reply["result"]["structuredContent"]
    return result if reply["id"] == call.number and not reply["result"].get("isError") else None


SERVICE = Dialect(_service_request, lambda _, reply: reply)
BARE_PROXY = Dialect(_api_request, lambda _, reply: reply)
HTTP_API = Dialect(_api_request, lambda _, reply: reply["success"] and reply["result"])
MCP = mcp_client()
