"""Knowing a plain `tools/call` for valid without the SDK's server, which costs more than the call.

It takes only what the SDK would accept. All else, and so every protocol error in a request, is left to the SDK.
tests/gateway/api/mcp/test_direct.py holds the two to one behaviour.
"""

from functools import lru_cache
from typing import Any

import mcp_types as types
import msgspec
from mcp.server.streamable_http import check_accept_headers
from mcp_types.methods import validate_client_request
from pydantic import ValidationError
from starlette.requests import Request

from callgate_gateway.api.mcp.round_trips import MODERN as MODERN
from callgate_gateway.core.call import Call
from callgate_gateway.pipeline.gateway import Gateway

_LEGACY = ("2025-06-18", "2025-11-25")
_JUDGED = (b"mcp-protocol-version", b"mcp-method", b"mcp-name", b"accept", b"content-type")
_ENVELOPE = (types.PROTOCOL_VERSION_META_KEY, types.CLIENT_CAPABILITIES_META_KEY, types.CLIENT_INFO_META_KEY)
_SET = (True,) * len(_ENVELOPE)  # As the default of each, so that only a null is None.
_MAX_CACHED_BYTES = 2048
_PARAMS = {"name", "arguments", "_meta"}


class Direct:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def takes(self, request: Request, message: dict[str, Any], call: Call) -> str | None:
        """The revision in which it will answer, if it will."""
        params, tool = message["params"], self._gateway.snapshots.snapshot.tools.get(call.tool_name)
        meta = params.get("_meta", {})
        if tool is None or tool.mirrors_arguments or call.error or type(meta) is not dict:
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
