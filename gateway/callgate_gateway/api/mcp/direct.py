"""Answering a plain `tools/call` without the SDK's server, which costs more than the call.

It takes only what the SDK would accept. All else, and so every protocol error in a request, is left to the SDK.
tests/gateway/api/mcp/test_direct.py holds the two to one behaviour.
"""

from functools import lru_cache
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.streamable_http import check_accept_headers
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS
from mcp_types.methods import serialize_server_result, validate_client_request
from pydantic import ValidationError
from starlette.requests import Request

from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.notifications import notifications_for
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import answerable, modern_result
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.translate import legacy_result
from callgate_gateway.core.call import Call, RoundTrip
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.results import is_plain

MODERN = "2026-07-28"

_LEGACY = ("2025-06-18", "2025-11-25")
_JUDGED = (b"mcp-protocol-version", b"mcp-method", b"mcp-name", b"accept", b"content-type")
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_CAPABILITIES_META_KEY, types.CLIENT_INFO_META_KEY)
_SET = (True,) * len(_ENVELOPE)  # As the default of each, so that only a null is None.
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
        headers = request.scope["first_headers"]
        judged, envelope = tuple(map(headers.get, _JUDGED)), msgspec.json.encode(tuple(map(meta.get, _ENVELOPE)))
        if len(envelope) + sum(map(len, filter(None, judged))) > _MAX_CACHED_BYTES:
            return None
        if None in map(meta.get, _ENVELOPE, _SET) or len(headers) != len(request.scope["headers"]):
            return None  # Part of the envelope is null, or a header is repeated.
        return _accepted_revision(judged, envelope, tool.name)

    async def serve(self, revision: str, message: Any, call: Call, reply: Reply, legacy: LegacyCall | None) -> None:
        meta, gateway, connection = message["params"].get("_meta", {}), self._gateway, reply.connection
        session = Session.of(reply.request) if legacy else None
        token, log_level = meta.get("progressToken"), session and self._sessions.log_level(session)
        is_heard = token is not None or log_level
        notifications = notifications_for(gateway, call, token, log_level, reply.notify) if is_heard else None
        reply.keep_alive(acknowledge=legacy is not None)
        try:
            if legacy:
                connection.watch(legacy.stop_asking)  # In these revisions, hanging up does not cancel a call.
                with self._sessions.holding(session, legacy):
                    outcome = await legacy.run(gateway, session.capabilities if session else {}, notifications)
            else:
                call.caller.round_trip = RoundTrip(answerable(meta[types.CLIENT_CAPABILITIES_META_KEY]))
                if notifications:
                    notifications.follow(call.caller)
                connection.watch(call.caller.leave)
                outcome = await gateway.call(call)
            if notifications:
                await notifications.flush()
        finally:
            reply.stop_pinging()
            if legacy:
                connection.watch(None)  # Or an idle connection would keep the arguments.
        if reply.cancelled:
            return await reply.end_cancelled()
        status, answer = 200, {"jsonrpc": "2.0", "id": message["id"]}
        try:
            result = await (legacy_result(outcome) if legacy else modern_result(call, outcome, gateway))
            answer["result"] = result = _as_the_sdk_would(result, revision)
            if not legacy:
                result["_meta"][types.SERVER_INFO_META_KEY] = self._server_info
        except MCPError as error:
            status = ERROR_CODE_HTTP_STATUS.get(error.code, 200)
            answer["error"] = error.error.model_dump(exclude_none=True)
        return await reply.end(status, msgspec.json.encode(answer))


def _is_id(value: object) -> bool:
    return type(value) is str or (type(value) is int and abs(value) < 2**63)


@lru_cache(maxsize=1024)
def _accepted_revision(judged: tuple[bytes | None, ...], envelope: bytes, tool_name: str) -> str | None:
    """By the SDK's own checks. A client sends the same headers and envelope with every call of a tool."""
    headers = [(name, value) for name, value in zip(_JUDGED, judged, strict=True) if value is not None]
    meta = {
        key: value for key, value in zip(_ENVELOPE, msgspec.json.decode(envelope), strict=True) if value is not None
    }
    request = Request({"type": "http", "headers": headers})
    given, revision = request.headers, request.headers.get("mcp-protocol-version")
    if not all(check_accept_headers(request)):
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
