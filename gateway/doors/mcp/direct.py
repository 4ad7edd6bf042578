"""Answering the plain `tools/call` of the current revision without the SDK's server, which costs more than the call.

It takes only what the SDK would accept, and for which nothing but the answer will be sent. All else, and so every
protocol error in a request, is left to the SDK. tests/gateway/doors/mcp/test_direct.py holds the two to one behaviour.
"""

import asyncio
from functools import lru_cache, partial
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.streamable_http import check_accept_headers
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS
from mcp_types.methods import serialize_server_result, validate_client_request
from pydantic import ValidationError
from starlette.requests import Request
from starlette.types import Send

from gateway.call import Call
from gateway.doors.mcp.round_trips import StateSeal, answerable, modern_result
from gateway.doors.patience import WhenSlow, abandon_on_hang_up
from gateway.doors.responses import JSON, send_body
from gateway.service import Gateway
from gateway.upstreams.delivery import RoundTrip
from gateway.upstreams.mcp.results import is_plain
from tool_registry.routes import McpRoute

REVISION = "2026-07-28"
PING_SECONDS = 15  # As in the SDK. A proxy or client that hears nothing for long hangs up.

_ROUTING = {b"mcp-protocol-version": REVISION.encode(), b"mcp-method": b"tools/call"}
_JUDGED = frozenset([*_ROUTING, b"mcp-name", b"accept", b"content-type"])
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_CAPABILITIES_META_KEY, types.CLIENT_INFO_META_KEY)
_MAX_CACHED_BYTES = 2048
_PARAMS = {"name", "arguments", "_meta"}
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Direct:
    def __init__(self, gateway: Gateway, server_info: dict[str, Any]) -> None:
        self._gateway = gateway
        self._server_info = server_info

    def takes(self, request: Request, message: dict[str, Any], call: Call) -> bool:
        params, tool = message["params"], self._gateway.live.snapshot.tools.get(call.tool_name)
        meta = params.get("_meta")
        if tool is None or tool.mirrors_arguments or call.error or type(meta) is not dict:
            return False
        if len(message) != 4 or message.get("jsonrpc") != "2.0" or not _is_id(message.get("id")):
            return False
        if not params.keys() <= _PARAMS or types.LOG_LEVEL_META_KEY in meta:
            return False
        # Only an MCP tool can report progress.
        if "progressToken" in meta and (isinstance(tool.route, McpRoute) or not _is_id(meta["progressToken"])):
            return False
        headers = tuple([pair for pair in request.scope["headers"] if pair[0] in _JUDGED])
        envelope = msgspec.json.encode({key: meta[key] for key in _ENVELOPE if key in meta})
        return (
            request.method == "POST"
            and len(envelope) + sum([len(value) for _, value in headers]) < _MAX_CACHED_BYTES
            and _is_accepted(headers, envelope, tool.name)
        )

    async def serve(self, request: Request, message: dict[str, Any], call: Call, send: Send) -> None:
        call.round_trip = RoundTrip(answerable(message["params"]["_meta"][types.CLIENT_CAPABILITIES_META_KEY]))
        seal, pings = StateSeal(call, self._gateway.fingerprints, self._gateway.clock), _Pings(send)
        with WhenSlow(partial(abandon_on_hang_up, request.receive, call), pings.keep_sending):
            await self._gateway.call(call)
        try:
            status, reply = 200, {"result": self._on_the_wire(modern_result(call, seal))}
        except MCPError as error:
            status = ERROR_CODE_HTTP_STATUS.get(error.code, 200)
            reply = {"error": error.error.model_dump(exclude_none=True)}
        body = msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], **reply})
        if pings.begun:
            await send({"type": "http.response.body", "body": b"event: message\r\ndata: %s\r\n\r\n" % body})
        else:
            await send_body(send, status, [JSON], body)

    def _on_the_wire(self, result: dict[str, Any]) -> dict[str, Any]:
        if not is_plain(result):
            try:
                result = serialize_server_result("tools/call", REVISION, result)
            except ValidationError:
                raise MCPError(types.INTERNAL_ERROR, "Handler returned an invalid result") from None
        result["_meta"][types.SERVER_INFO_META_KEY] = self._server_info
        return result


class _Pings:
    def __init__(self, send: Send) -> None:
        self._send = send
        self.begun = False

    async def keep_sending(self) -> None:
        while True:
            await asyncio.sleep(PING_SECONDS)
            if not self.begun:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM})
                self.begun = True
            await self._send({"type": "http.response.body", "body": b": ping\r\n\r\n", "more_body": True})


def _is_id(value: object) -> bool:
    return type(value) is str or (type(value) is int and abs(value) < 2**63)


@lru_cache(maxsize=1024)
def _is_accepted(headers: tuple[tuple[bytes, bytes], ...], envelope: bytes, tool_name: str) -> bool:
    """By the SDK's own checks. A client sends the same headers and envelope with every call of a tool."""
    given, meta = dict(headers), msgspec.json.decode(envelope)
    expected = {**_ROUTING, b"mcp-name": tool_name.encode()}
    if len(given) != len(headers) or not expected.items() <= given.items():
        return False
    try:
        validate_client_request("tools/call", REVISION, {"name": tool_name, "_meta": meta})
    except ValidationError:
        return False
    return (
        meta[types.PROTOCOL_VERSION_META_KEY] == REVISION
        and given.get(b"content-type", b"").partition(b";")[0] == b"application/json"
        and all(check_accept_headers(Request({"type": "http", "headers": list(headers)})))
    )
