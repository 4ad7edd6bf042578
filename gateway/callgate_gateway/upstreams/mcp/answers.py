"""What a server's answer to a read, a prompt or a completion means for the call."""

from typing import Any

import mcp_types
from mcp.shared.exceptions import MCPError
from pydantic import BaseModel

from callgate_gateway.core.call import RoundTrip
from callgate_gateway.core.result import McpReply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_gateway.upstreams.mcp import results
from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, garbled
from callgate_gateway.upstreams.mcp.content import check

_MODELS: dict[str, type[BaseModel]] = {
    "resources/read": mcp_types.ReadResourceResult,
    "prompts/get": mcp_types.GetPromptResult,
    "completion/complete": mcp_types.CompleteResult,
}
_NO_SUCH_RESOURCE = -32002  # Before the modern revision.
_MAX_COMPLETIONS = 100
_NESTING = ("contents", "messages", "content", "resource", "annotations", "completion")


def from_result(method: str, result: Message, round_trip: RoundTrip | None) -> Delivery:
    if method == "tools/call" or result.get("resultType") == "input_required":
        return results.from_result(result, round_trip)
    result = _without_nulls(result)
    # How long an answer may be kept, and by whom, is for the gateway to say.
    for key in ("ttlMs", "cacheScope"):
        result.pop(key, None)
    match result:
        case {"completion": {"values": list(values)} as completion} if len(values) > _MAX_COMPLETIONS:
            completion.update(values=values[:_MAX_COMPLETIONS], hasMore=True)
    try:
        if result.pop("resultType", "complete") != "complete":
            raise garbled("its `resultType` is neither `complete` nor `input_required`")
        check(_MODELS[method], result)
    except ChannelError as error:
        return error.delivery
    if meta := result.pop("_meta", None):
        meta.pop(mcp_types.SERVER_INFO_META_KEY, None)
    return Delivery(McpReply({**result, "_meta": meta} if meta else result))


def from_error(method: str, error: MCPError, *, modern: bool) -> Delivery:
    delivery = results.from_error(error, modern)
    delivery.code = error.code
    if method == "resources/read" and error.code == _NO_SUCH_RESOURCE and delivery.reply:
        delivery.fault = Fault.TOOL_ERROR
    return delivery


def _without_nulls(value: Any, depth: int = 6) -> Any:
    """The TypeScript SDK refuses a null where a field is optional. `_meta` and unknown fields are left as they are."""
    if depth and isinstance(value, list):
        return [_without_nulls(each, depth - 1) for each in value]
    if not depth or not isinstance(value, dict):
        return value
    present = ((key, each) for key, each in value.items() if each is not None)
    return {key: _without_nulls(each, depth - 1) if key in _NESTING else each for key, each in present}
