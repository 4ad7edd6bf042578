"""Reads, prompts and completions: their requests as calls, and their outcomes as results or errors.

Unlike a tool's result, theirs has no place for a failure, so each is a JSON-RPC error.
"""

from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from msgspec.structs import replace
from starlette.requests import Request

from callgate_gateway.api.mcp.lists import UNCACHED
from callgate_gateway.api.mcp.revisions import block_in
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.translate import CALL_KEY, read_call
from callgate_gateway.api.responses import identify_answer
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import HTTP_STATUS, Code
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.offers import as_call

Message = dict[str, Any]

NOTES_KEY = "dev.callgate/notes"

_LEGACY_RESOURCE_NOT_FOUND = -32002
_FAULTS_OF_THE_PARAMS = (Code.NOT_FOUND, Code.INVALID_ARGUMENTS, Code.MALFORMED_REQUEST)


def call_of(request: Request, method: str, params: Mapping[str, Any], size_bytes: int = 0) -> Call:
    """From a valid request."""
    call = read_call(request, request.state.agent, {"name": "", "_meta": params.get("_meta")}, size_bytes)
    return as_call(replace(call, idempotency_key=None), method, params)


async def offering_result(method: str, params: Mapping[str, Any], outcome: Outcome, revision: str) -> Message:
    """Raises MCPError."""
    if outcome.error:
        raise offering_error(method, params, outcome, revision)
    assert outcome.result
    given = outcome.result.value
    result = dict(given)
    # A note among the contents would become part of the file.
    notes = {NOTES_KEY: outcome.notes} if outcome.notes else {}
    result["_meta"] = {**(given.get("_meta") or {}), CALL_KEY: identify_answer(outcome), **notes}
    if method == "prompts/get":
        result["messages"] = [each | {"content": block_in(revision, each["content"])} for each in given["messages"]]
    elif method == "resources/read" and revision == MODERN:
        result |= UNCACHED
    return result


def offering_error(method: str, params: Mapping[str, Any], outcome: Outcome, revision: str) -> MCPError:
    assert outcome.error
    error, is_resource = outcome.error, method.startswith("resources/")
    if error.code is Code.NOT_FOUND and is_resource and revision != MODERN:
        code = _LEGACY_RESOURCE_NOT_FOUND
    elif error.code in _FAULTS_OF_THE_PARAMS:
        code = INVALID_PARAMS
    else:  # The protocol has no code for a refusal, and keeps the negative ones for itself.
        code = status if (status := HTTP_STATUS[error.code]) < 500 else INTERNAL_ERROR
    data = error.to_json() | identify_answer(outcome) | ({"uri": params["uri"]} if is_resource else {})
    return MCPError(code, error.to_text(), data)
