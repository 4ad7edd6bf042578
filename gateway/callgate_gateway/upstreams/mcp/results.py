"""What a server's answer to `tools/call` means for the call."""

from typing import Any, Literal

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    SERVER_INFO_META_KEY,
    URL_ELICITATION_REQUIRED,
    CallToolResult,
    InputRequiredResult,
)
from pydantic import ValidationError

from callgate_gateway.core.call import RoundTrip
from callgate_gateway.core.result import McpReply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_gateway.upstreams.mcp.channel import Message

# In the `_meta` of a tool error: what the caller would have to declare.
REQUIRED_CAPABILITIES_KEY = "dev.callgate/required-capabilities"

_CAPABILITY_FOR = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
_RESERVED_CODES = range(-32768, -31999)
# The protocol has the caller make the same call again after these. A tool that has already acted may raise any other.
_CODES_THAT_ASK_AGAIN = {MISSING_REQUIRED_CLIENT_CAPABILITY, URL_ELICITATION_REQUIRED}
_CODES_THAT_BLAME_THE_REQUEST = {INVALID_PARAMS, INVALID_REQUEST, METHOD_NOT_FOUND, *_CODES_THAT_ASK_AGAIN}
_UNHANDLED_EXCEPTION = 0  # As sent by version 1 of the Python SDK.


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
    if not asks and result.pop("resultType", "complete") != "complete":
        return Delivery(fault=Fault.GARBLED)
    try:
        # Only a check. The model would drop the fields that it does not know.
        if asks or not is_plain(result):
            (InputRequiredResult if asks else CallToolResult).model_validate(result, strict=True, by_name=False)
    except ValidationError:
        return Delivery(fault=Fault.GARBLED)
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
        if (name := _CAPABILITY_FOR.get(question.get("method"))) is None:
            return Delivery(fault=Fault.GARBLED)
        declared = round_trip.capabilities.get(name) if round_trip else None
        if name == "elicitation" and declared == {}:
            declared = {"form": {}}  # As it meant before there were modes.
        needed = _refinements(name, question.get("params") or {})
        if declared is None or not needed.keys() <= declared.keys():
            required.setdefault(name, {}).update(needed)
    if required or round_trip is None:
        return _cannot_answer(required)
    # Nothing else is kept: `content` here would reach the caller with no check of the tool's output.
    kept = ("resultType", "inputRequests", "requestState", "_meta")
    return Delivery(McpReply({key: result[key] for key in kept if result.get(key) is not None}))


def _refinements(capability: str, params: Message) -> dict[str, Any]:
    if capability == "elicitation":
        return {params.get("mode") or "form": {}}
    return {"tools": {}} if capability == "sampling" and (params.get("tools") or params.get("toolChoice")) else {}


def _cannot_answer(required: dict[str, Any]) -> Delivery:
    need = f"an MCP client that supports {' and '.join(required) or '`input_required`'}"
    reply = _error_reply(f"The tool stopped to ask for input, which this caller cannot give. It needs {need}.")
    if required:
        reply.result["_meta"] = {REQUIRED_CAPABILITIES_KEY: required}
    return Delivery(reply, Fault.TOOL_ERROR, rejected=True)


def from_error(error: MCPError) -> Delivery:
    match error.data:
        case {"requiredCapabilities": dict(required)} if required and error.code == MISSING_REQUIRED_CLIENT_CAPABILITY:
            return _cannot_answer(required)
    is_tools_own = error.code not in _RESERVED_CODES and error.code != _UNHANDLED_EXCEPTION
    if is_tools_own or error.code in _CODES_THAT_BLAME_THE_REQUEST:
        return Delivery(_error_reply(error.message), Fault.TOOL_ERROR, rejected=error.code in _CODES_THAT_ASK_AGAIN)
    return Delivery(_error_reply(error.message) if error.message else None, Fault.GARBLED)


def _error_reply(words: str) -> McpReply:
    return McpReply({"content": [{"type": "text", "text": words}], "isError": True})
