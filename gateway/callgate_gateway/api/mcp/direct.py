"""Answering a plain `tools/call` without the SDK's server, which costs more than the call.

It takes only what the SDK would accept, and for which nothing but the answer will be sent. All else, and so every
protocol error in a request, is left to the SDK. tests/gateway/api/mcp/test_direct.py holds the two to one behaviour.
"""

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

from callgate_gateway.api.mcp.legacy_call import HeldCall
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import StateSeal, answerable, modern_result
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.translate import legacy_result
from callgate_gateway.api.patience import WhenSlow, abandon_on_hang_up
from callgate_gateway.core.call import Call, RoundTrip
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.results import is_plain
from callgate_registry.routes import McpRoute

MODERN = "2026-07-28"

_LEGACY = ("2025-06-18", "2025-11-25")
_JUDGED = frozenset([b"mcp-protocol-version", b"mcp-method", b"mcp-name", b"accept", b"content-type"])
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_CAPABILITIES_META_KEY, types.CLIENT_INFO_META_KEY)
_MAX_CACHED_BYTES = 2048
_PARAMS = {"name", "arguments", "_meta"}


class Direct:
    def __init__(self, gateway: Gateway, sessions: Sessions, server_info: dict[str, Any]) -> None:
        self._gateway = gateway
        self._sessions = sessions
        self._server_info = server_info

    def takes(self, request: Request, message: dict[str, Any], call: Call) -> str | None:
        """The revision in which it will answer, if it will."""
        params, tool = message["params"], self._gateway.snapshots.snapshot.tools.get(call.tool_name)
        meta = params.get("_meta", {})
        if tool is None or tool.mirrors_arguments or call.error or type(meta) is not dict or request.method != "POST":
            return None
        if len(message) != 4 or message.get("jsonrpc") != "2.0" or not _is_id(message.get("id")):
            return None
        if not params.keys() <= _PARAMS or types.LOG_LEVEL_META_KEY in meta or not _is_id(meta.get("progressToken", 0)):
            return None
        headers = tuple([pair for pair in request.scope["headers"] if pair[0] in _JUDGED])
        envelope = msgspec.json.encode({key: meta[key] for key in _ENVELOPE if key in meta})
        if len(envelope) + sum([len(value) for _, value in headers]) > _MAX_CACHED_BYTES:
            return None
        revision = _accepted_revision(headers, envelope, tool.name)
        # Only an MCP tool can say anything before its answer.
        if isinstance(tool.route, McpRoute) and (
            "progressToken" in meta or (revision != MODERN and self._sessions.listens(Session.of(request)))
        ):
            return None
        return revision

    async def serve(self, revision: str, request: Request, message: dict[str, Any], call: Call, send: Send) -> None:
        response = Reply(send, message["id"])
        try:
            if revision == MODERN:
                result = _as_the_sdk_would(await self._call(request, message, call, response), revision)
                result["_meta"][types.SERVER_INFO_META_KEY] = self._server_info
            elif answer := await self._call_legacy(request, message, call, response):
                result = _as_the_sdk_would(answer, revision)
            else:
                return await response.end_cancelled()
            status, reply = 200, {"result": result}
        except MCPError as error:
            status = ERROR_CODE_HTTP_STATUS.get(error.code, 200)
            reply = {"error": error.error.model_dump(exclude_none=True)}
        return await response.end(status, msgspec.json.encode({"jsonrpc": "2.0", "id": message["id"], **reply}))

    async def _call(self, request: Request, message: dict[str, Any], call: Call, response: Reply) -> dict[str, Any]:
        call.round_trip = RoundTrip(answerable(message["params"]["_meta"][types.CLIENT_CAPABILITIES_META_KEY]))
        seal = StateSeal(call, self._gateway.fingerprints, self._gateway.clock)
        with WhenSlow(partial(abandon_on_hang_up, request.receive, call), response.keep_pinging):
            await self._gateway.call(call)
        return await modern_result(call, seal)

    async def _call_legacy(
        self, request: Request, message: dict[str, Any], call: Call, response: Reply
    ) -> dict[str, Any] | None:
        """In these revisions hanging up does not cancel a call, and one that is cancelled gets no answer."""
        held = HeldCall(message["id"], call)
        with self._sessions.holding(Session.of(request), held), WhenSlow(response.acknowledge, response.keep_pinging):
            await self._gateway.call(call)
        return None if call.abandoned else await legacy_result(call)


def _is_id(value: object) -> bool:
    return type(value) is str or (type(value) is int and abs(value) < 2**63)


@lru_cache(maxsize=1024)
def _accepted_revision(headers: tuple[tuple[bytes, bytes], ...], envelope: bytes, tool_name: str) -> str | None:
    """By the SDK's own checks. A client sends the same headers and envelope with every call of a tool."""
    request, meta = Request({"type": "http", "headers": list(headers)}), msgspec.json.decode(envelope)
    given, revision = request.headers, request.headers.get("mcp-protocol-version")
    if len(dict(headers)) != len(headers) or not all(check_accept_headers(request)):
        return None
    if given.get("content-type", "").partition(";")[0] != "application/json":
        return None
    if revision != MODERN:
        return revision if revision in _LEGACY and not meta else None
    try:
        validate_client_request("tools/call", MODERN, {"name": tool_name, "_meta": meta})
    except ValidationError:
        return None
    routing = given.get("mcp-method"), given.get("mcp-name"), meta[types.PROTOCOL_VERSION_META_KEY]
    return MODERN if routing == ("tools/call", tool_name, MODERN) else None


def _as_the_sdk_would(result: dict[str, Any], revision: str) -> dict[str, Any]:
    try:
        return result if is_plain(result) else serialize_server_result("tools/call", revision, result)
    except ValidationError:
        raise MCPError(types.INTERNAL_ERROR, "Handler returned an invalid result") from None
