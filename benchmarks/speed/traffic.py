"""The calls that are sent, how each kind of server takes them, and what counts as a correct answer."""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from benchmarks.speed.service import MCP_REVISION, REGIONS, Json, answer

KEY = "a-key-for-the-speed-benchmark-on-loopback"
CALLS_A_RUN = 50
RUNS_AT_ONCE = 16

_encode = msgspec.json.encode
_META = {"io.modelcontextprotocol/protocolVersion": MCP_REVISION, "io.modelcontextprotocol/clientCapabilities": {}}


class Call(NamedTuple):
    number: int
    run: str
    tool: str
    arguments: Json


def calls(tools: Sequence[str]) -> Iterator[Call]:
    """No two have the same arguments, and no run was seen before. The tools take turns."""
    batch, first = secrets.token_hex(4), secrets.randbelow(10**9)
    for n in itertools.count():
        run = n // (CALLS_A_RUN * RUNS_AT_ONCE) * RUNS_AT_ONCE + n % RUNS_AT_ONCE
        yield Call(n, f"{batch}-{run}", tools[n % len(tools)], {"item": first + n, "region": REGIONS[n % 4]})


@dataclass(frozen=True)
class Dialect:
    request: Callable[[Call], bytes]
    result: Callable[[Call, Json], Any]
    greeting: bytes | None = None
    """What a real client would send once, before its calls."""

    def is_correct(self, call: Call, status: int, body: bytes) -> bool:
        try:
            return status == 200 and self.result(call, msgspec.json.decode(body)) == answer(call.arguments)
        except (msgspec.DecodeError, LookupError, TypeError):
            return False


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


def _mcp(method: str, number: int, run: str, params: Json, headers: str = "") -> bytes:
    message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params | {"_meta": _META}}
    headers += f"accept: application/json, text/event-stream\r\nmcp-protocol-version: {MCP_REVISION}\r\n"
    return _http("POST /mcp", run, _encode(message), f"{headers}mcp-method: {method}\r\n")


def _mcp_request(call: Call) -> bytes:
    params = {"name": call.tool, "arguments": call.arguments}
    return _mcp("tools/call", call.number, call.run, params, f"mcp-name: {call.tool}\r\n")


def _mcp_result(call: Call, reply: Json) -> Any:
    result = reply["result"]["structuredContent"]
    return result if reply["id"] == call.number and not reply["result"].get("isError") else None


SERVICE = Dialect(_service_request, lambda _, reply: reply)
BARE_PROXY = Dialect(_api_request, lambda _, reply: reply)
HTTP_API = Dialect(_api_request, lambda _, reply: reply["success"] and reply["result"])
MCP = Dialect(_mcp_request, _mcp_result, greeting=_mcp("tools/list", 0, "greeting", {}))
