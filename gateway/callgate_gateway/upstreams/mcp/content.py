"""Putting an untidy tool result in the form that every client accepts, with nothing lost."""

from typing import Any

import mcp_types
import msgspec
from pydantic import BaseModel, ValidationError

from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, garbled

_BLOCKS: dict[str, type[BaseModel]] = {
    "text": mcp_types.TextContent,
    "image": mcp_types.ImageContent,
    "audio": mcp_types.AudioContent,
    "resource": mcp_types.EmbeddedResource,
    "resource_link": mcp_types.ResourceLink,
}
_OWN_FIELDS = ("content", "structuredContent", "isError", "_meta")
_ALIASES = {"is_error": "isError", "structured_content": "structuredContent", "mime_type": "mimeType"}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}


def check(model: type[BaseModel], value: Message, at: str = "") -> None:
    """Raises a ChannelError that names the field. Only a check: the model would drop fields that it does not know."""
    try:
        model.model_validate(value, strict=True, by_name=False)
    except ValidationError as error:
        first = error.errors()[0]
        if not first["loc"]:
            raise garbled("it lacks a field that its kind needs") from None
        is_absent = first["type"] == "missing" and len(first["loc"]) == 1
        raise garbled(f"its `{at}{first['loc'][0]}` is {'missing' if is_absent else 'malformed'}") from None


def tidy_tool_result(result: Message) -> None:
    """Changes it in place. Raises ChannelError if its meaning is in doubt."""
    _restore_aliases(result)
    for key in _OWN_FIELDS:
        if key in result and (result[key] is None or (key == "_meta" and result[key] == [])):
            del result[key]
    if "isError" in result:
        result["isError"] = _BOOLEANS.get(str(result["isError"]).lower(), result["isError"])
    if "content" not in result:
        # An answer in fields of the server's own, such as the `toolResult` of early SDKs, would reach no model.
        others = [] if "structuredContent" in result else [key for key in result if key not in _OWN_FIELDS]
        result["content"] = [_as_text({key: result.pop(key) for key in others})] if others else []
    blocks = result["content"]
    if isinstance(blocks, str | dict):
        blocks = [blocks]
    if not isinstance(blocks, list):
        raise garbled("its `content` is not a list")
    result["content"] = [_tidy_block(block, index) for index, block in enumerate(blocks) if block is not None]
    check(mcp_types.CallToolResult, {**result, "content": []})


def _tidy_block(given: Any, index: int) -> Message:
    if not isinstance(given, dict):
        return _as_text(given)
    block = _without_nulls(given)
    _restore_aliases(block)
    if "text" in block:
        block.setdefault("type", "text")
    if (model := _BLOCKS.get(str(block.get("type")))) is None:
        return _as_text(given)
    if block["type"] == "text" and "text" in given:
        block |= _as_text("" if given["text"] is None else given["text"])
    elif block["type"] == "resource_link" and "uri" in block:
        block.setdefault("name", block["uri"])
    try:
        check(model, block)
    except ChannelError:
        block.pop("annotations", None)  # Only hints, and not worth the answer.
        check(model, block, f"content[{index}].")
    return block


def _restore_aliases(fields: Message) -> None:
    """For a server that writes its models out in snake case. Its failures would otherwise pass for successes."""
    for name, alias in _ALIASES.items():
        if name in fields and alias not in fields:
            fields[alias] = fields.pop(name)


def _without_nulls(block: Message) -> Message:
    """The TypeScript SDK refuses a null where a field is optional."""
    kept = {key: value for key, value in block.items() if value is not None}
    for key in ("annotations", "resource"):
        if isinstance(inner := kept.get(key), dict):
            kept[key] = {name: value for name, value in inner.items() if value is not None}
    return kept


def _as_text(value: Any) -> Message:
    return {"type": "text", "text": value if isinstance(value, str) else msgspec.json.encode(value).decode()}
