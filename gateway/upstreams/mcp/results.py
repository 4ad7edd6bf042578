"""What a server's answer to `tools/call` means for the call."""

from mcp.shared.exceptions import MCPError
from mcp_types import (
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    SERVER_INFO_META_KEY,
    URL_ELICITATION_REQUIRED,
    CallToolResult,
)
from pydantic import ValidationError

from gateway.upstreams.delivery import Delivery, Fault, McpReply
from gateway.upstreams.mcp.channel import Message

_RESERVED_CODES = range(-32768, -31999)
_CODES_THAT_BLAME_THE_REQUEST = {
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_REQUIRED_CLIENT_CAPABILITY,
    URL_ELICITATION_REQUIRED,
}
_UNHANDLED_EXCEPTION = 0  # As sent by version 1 of the Python SDK.


def from_result(result: Message) -> Delivery:
    if result.pop("resultType", "complete") != "complete":
        return Delivery(_error_reply("The tool asked for more input instead of giving a result."), Fault.GARBLED)
    try:
        # Only a check. The model would drop the fields that it does not know.
        checked = CallToolResult.model_validate(result, strict=True, by_name=False)
    except ValidationError:
        return Delivery(fault=Fault.GARBLED)
    if meta := result.get("_meta"):
        meta.pop(SERVER_INFO_META_KEY, None)
        if not meta:
            del result["_meta"]
    return Delivery(McpReply(result), Fault.TOOL_ERROR if checked.is_error else None)


def from_error(error: MCPError) -> Delivery:
    is_tools_own = error.code not in _RESERVED_CODES and error.code != _UNHANDLED_EXCEPTION
    if is_tools_own or error.code in _CODES_THAT_BLAME_THE_REQUEST:
        return Delivery(_error_reply(error.message), Fault.TOOL_ERROR)
    return Delivery(_error_reply(error.message) if error.message else None, Fault.GARBLED)


def _error_reply(words: str) -> McpReply:
    return McpReply({"content": [{"type": "text", "text": words}], "isError": True})
