"""A model's tool call as each provider writes it, and the message that answers it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Arguments = dict[str, Any] | str | None


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Arguments
    message: Callable[[str, bool], dict[str, Any]]
    """Takes the answer's text, and whether the call failed."""


def read_tool_call(call: object) -> ToolCall:
    """Takes a provider SDK's object, or the same as a dict."""
    kind = _field(call, "type")
    if kind in ("function", None) and (function := _field(call, "function")):
        return _openai_chat(call, function)
    if kind == "function_call" and _field(call, "call_id"):
        return _openai_responses(call)
    if kind == "tool_use":
        return _anthropic(call)
    gemini = _field(call, "function_call") or _field(call, "functionCall") or call
    if kind is None and _field(gemini, "name") and _field(gemini, "arguments") is None:
        return _gemini(gemini)
    raise TypeError(
        f"This {type(call).__name__} is not a tool call. Pass one of OpenAI's tool_calls or function_call items, "
        "an Anthropic tool_use block, or a Gemini function call."
    )


def _openai_chat(call: object, function: object) -> ToolCall:
    def message(text: str, _failed: bool) -> dict[str, Any]:
        return {"role": "tool", "tool_call_id": _field(call, "id"), "content": text}

    return ToolCall(_field(function, "name"), _field(function, "arguments"), message)


def _openai_responses(call: object) -> ToolCall:
    def message(text: str, _failed: bool) -> dict[str, Any]:
        return {"type": "function_call_output", "call_id": _field(call, "call_id"), "output": text}

    return ToolCall(_field(call, "name"), _field(call, "arguments"), message)


def _anthropic(call: object) -> ToolCall:
    def message(text: str, failed: bool) -> dict[str, Any]:
        return {"type": "tool_result", "tool_use_id": _field(call, "id"), "content": text, "is_error": failed}

    return ToolCall(_field(call, "name"), _field(call, "input"), message)


def _gemini(call: object) -> ToolCall:
    def message(text: str, failed: bool) -> dict[str, Any]:
        # As text, because Gemini takes a `$ref` key anywhere in a response for a reference of its own.
        response = {"name": _field(call, "name"), "response": {"error" if failed else "output": text}}
        return {"functionResponse": response | ({"id": _field(call, "id")} if _field(call, "id") else {})}

    return ToolCall(_field(call, "name"), _field(call, "args"), message)


def _field(holder: object, name: str) -> Any:
    return holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
