"""What a server's answer to `tools/call` means for the call."""

import re
from typing import Any, Literal

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import (
    HEADER_MISMATCH,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    SERVER_INFO_META_KEY,
    URL_ELICITATION_REQUIRED,
    InputRequiredResult,
)

from callgate_gateway.core.call import RoundTrip
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.result import McpReply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_gateway.upstreams.mcp.capabilities import CAPABILITY_FOR, declares, needed_for
from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, garbled
from callgate_gateway.upstreams.mcp.content import check, tidy_tool_result

# In the `_meta` of a tool error: what the caller would have to declare.
REQUIRED_CAPABILITIES_KEY = "dev.callgate/required-capabilities"
# There too: the pages that a person must visit first, as the params of URL elicitations.
URL_ELICITATIONS_KEY = "dev.callgate/url-elicitations"

_RESERVED_CODES = range(-32768, -31999)
_CODES_THAT_BLAME_THE_REQUEST = {INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY}
_UNHANDLED_EXCEPTION = 0  # As sent by version 1 of the Python SDK.
_WEB_URL = re.compile(r"https?://[^\s\x00-\x1f\x7f-\x9f]{1,8192}", re.IGNORECASE)
_MAX_URLS = 10
_MAX_MESSAGE_CHARS = 1000


class _Text(msgspec.Struct, forbid_unknown_fields=True):
    type: Literal["text"]
    text: str


class _Plain(msgspec.Struct, forbid_unknown_fields=True, rename="camel"):
    content: list[_Text]
    structured_content: dict[str, Any] = {}
    is_error: bool = False
    result_type: Literal["complete"] = "complete"
    meta: dict[str, dict[str, Any]] = msgspec.field(default={}, name="_meta")


def is_plain(result: Message) -> bool:
    """Whether it has only text and an object. The SDK's models, which are far slower, would pass that unchanged."""
    try:
        msgspec.convert(result, _Plain)
    except msgspec.ValidationError:
        return False
    return True


def from_result(result: Message, round_trip: RoundTrip | None) -> Delivery:
    asks = result.get("resultType") == "input_required"
    try:
        if asks:
            check(InputRequiredResult, result)
        elif result.pop("resultType", None) not in ("complete", None):
            raise garbled("its `resultType` is neither `complete` nor `input_required`")
        elif not is_plain(result):
            tidy_tool_result(result)
    except ChannelError as error:
        return error.delivery
    if meta := result.get("_meta"):
        meta.pop(SERVER_INFO_META_KEY, None)
        if not meta:
            del result["_meta"]
    if asks:
        return _from_questions(result, round_trip)
    return Delivery(McpReply(result), Fault.TOOL_ERROR if result.get("isError") else None)


def _from_questions(result: Message, round_trip: RoundTrip | None) -> Delivery:
    """A server should ask only for what the caller declared, but nothing makes it."""
    required: dict[str, Any] = {}
    for question in (result.get("inputRequests") or {}).values():
        if question.get("method") not in CAPABILITY_FOR:
            return garbled("it asks for input of an unknown kind").delivery
        name, refinement = needed_for(question["method"], question.get("params") or {})
        if not declares(round_trip.capabilities if round_trip else {}, name, refinement):
            required.setdefault(name, {}).update({refinement: {}} if refinement else {})
    if required or round_trip is None:
        return _cannot_answer(required, rejected=False)  # A tool may act, and then ask.
    # Nothing else is kept: `content` here would reach the caller with no check of the tool's output.
    kept = ("resultType", "inputRequests", "requestState", "_meta")
    return Delivery(McpReply({key: result[key] for key in kept if result.get(key) is not None}))


def _cannot_answer(required: dict[str, Any], *, rejected: bool) -> Delivery:
    need = f"an MCP client that supports {' and '.join(required) or '`input_required`'}"
    reply = _error_reply(f"The tool stopped to ask for input, which this caller cannot give. It needs {need}.")
    if required:
        reply.result["_meta"] = {REQUIRED_CAPABILITIES_KEY: required}
    return Delivery(reply, Fault.TOOL_ERROR, rejected=rejected)


def from_error(error: MCPError, modern: bool = True) -> Delivery:
    if error.code == URL_ELICITATION_REQUIRED:
        reply = _error_reply(error.message)
        reply.result["_meta"] = {URL_ELICITATIONS_KEY: _url_elicitations(error.data)}
        return Delivery(reply, Fault.NEEDS_USER, rejected=True)
    cause = f"The server answered with JSON-RPC error {error.code}."
    # Before the modern revision that code was free for a server's own use, even after its tool had acted.
    if error.code == HEADER_MISMATCH and (modern or "header" in error.message.lower()):
        cause = f"The server says that the call's headers do not match its arguments (JSON-RPC error {error.code})."
        return Delivery(_error_reply(error.message), Fault.OUT_OF_DATE, rejected=True, cause=cause)
    match error.data:
        case {"requiredCapabilities": dict(required)} if required and error.code == MISSING_REQUIRED_CLIENT_CAPABILITY:
            return _cannot_answer(required, rejected=True)
    is_tools_own = error.code not in _RESERVED_CODES and error.code != _UNHANDLED_EXCEPTION
    if is_tools_own or error.code in _CODES_THAT_BLAME_THE_REQUEST:
        # After this one the caller makes the same call again. A tool that has acted may raise any other.
        rejected = error.code == MISSING_REQUIRED_CLIENT_CAPABILITY
        return Delivery(_error_reply(error.message or cause), Fault.TOOL_ERROR, rejected=rejected)
    return Delivery(_error_reply(error.message) if error.message else None, Fault.GARBLED, cause=cause)


def _url_elicitations(data: Any) -> list[Message]:
    """Only web addresses, since a client may open them. Some servers give one alone, in place of the list."""
    given = data.get("elicitations", [data]) if isinstance(data, dict) else None
    return [
        {
            "mode": "url",
            "url": each["url"],
            "message": shorten(str(each.get("message") or "Open this page to continue."), _MAX_MESSAGE_CHARS),
            "elicitationId": shorten(str(each.get("elicitationId") or index), _MAX_MESSAGE_CHARS),
        }
        for index, each in enumerate(given[:_MAX_URLS] if isinstance(given, list) else ())
        if isinstance(each, dict) and isinstance(each.get("url"), str) and _WEB_URL.fullmatch(each["url"])
    ]


def tool_error(words: str) -> Delivery:
    return Delivery(_error_reply(words), Fault.TOOL_ERROR)


def _error_reply(words: str) -> McpReply:
    return McpReply({"content": [{"type": "text", "text": words}], "isError": True})
