"""A model's tool call as each provider writes it, and the message that answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

Arguments = dict[str, Any] | str | None
Message = Callable[[str, bool], dict[str, Any]]  # Takes the answer's text, and whether the call failed.


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Arguments
    message: Message


def read_tool_call(call: object) -> ToolCall:
    """Takes a provider SDK's object, or the same as a dict."""
    kind, call_id = _field(call, "type"), _field(call, "id")
    if kind in ("function", None) and (function := _field(call, "function")):
        reply = {"role": "tool", "tool_call_id": call_id}
        return _tool_call(function, "arguments", lambda text, _: reply | {"content": text})
    if kind == "function_call" and _field(call, "call_id"):
        reply = {"type": "function_call_output", "call_id": _field(call, "call_id")}
        return _tool_call(call, "arguments", lambda text, _: reply | {"output": text})
    if kind == "function_call" and isinstance(_field(call, "arguments"), Mapping):  # Gemini's Interactions API.
        reply = {"type": "function_result", "call_id": call_id, "name": _field(call, "name")}
        return _tool_call(call, "arguments", lambda text, failed: reply | {"result": text, "is_error": failed})
    if kind == "tool_use":
        reply = {"type": "tool_result", "tool_use_id": call_id}
        return _tool_call(call, "input", lambda text, failed: reply | {"content": text, "is_error": failed})
    gemini = _field(call, "function_call") or _field(call, "functionCall") or call
    if kind is None and _field(gemini, "name") and _field(gemini, "arguments") is None:
        return _tool_call(gemini, "args", partial(_gemini_message, gemini))
    raise TypeError(
        f"This {type(call).__name__} is not a tool call. Pass one of OpenAI's tool_calls or function_call items, "
        "an Anthropic tool_use block, or a Gemini function call."
    )


def _tool_call(call: object, arguments_field: str, message: Message) -> ToolCall:
    return ToolCall(_field(call, "name"), _field(call, arguments_field), message)


def _gemini_message(call: object, text: str, failed: bool) -> dict[str, Any]:
    # As text, because Gemini takes a `$ref` key anywhere in a response for a reference of its own.
    response = {"name": _field(call, "name"), "response": {"error" if failed else "output": text}}
    return {"functionResponse": response | ({"id": _field(call, "id")} if _field(call, "id") else {})}


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
