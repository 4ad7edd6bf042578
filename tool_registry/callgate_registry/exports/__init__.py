"""Tools in the forms that model providers accept. A view is only published: calls are checked against the original."""

from collections.abc import Callable
from typing import Any

from callgate_registry.exports.inlining import inline
from callgate_registry.exports.portable import ANTHROPIC, GEMINI, OPENAI, Dialect, portable
from callgate_registry.exports.strict import strict
from callgate_registry.tool import Tool

__all__ = ["FORMATS", "export"]


def _openai(tool: Tool) -> dict[str, Any]:
    return _function(tool, _parameters(tool, OPENAI), is_strict=False)


def _openai_strict(tool: Tool) -> dict[str, Any]:
    parameters = strict(inline(tool.schema), drops_nulls=tool.drops_nulls)
    return _function(tool, parameters, is_strict=True) if parameters else _openai(tool)


def _anthropic(tool: Tool) -> dict[str, Any]:
    return {**_heading(tool), "input_schema": _parameters(tool, ANTHROPIC)}


def _gemini(tool: Tool) -> dict[str, Any]:
    # Not `parameters`, whose OpenAPI subset has no maps, no numeric enums and no hyphen in an argument's name.
    return {**_heading(tool), "parametersJsonSchema": _parameters(tool, GEMINI)}


def _function(tool: Tool, parameters: dict[str, Any], *, is_strict: bool) -> dict[str, Any]:
    return {"type": "function", "function": {**_heading(tool), "parameters": parameters, "strict": is_strict}}


def _heading(tool: Tool) -> dict[str, str]:
    return {"name": tool.name, "description": tool.full_description or tool.name}


def _parameters(tool: Tool, dialect: Dialect) -> dict[str, Any]:
    return portable(inline(tool.schema).schema, dialect)


FORMATS: dict[str, Callable[[Tool], dict[str, Any]]] = {
    "openai": _openai,
    "openai-strict": _openai_strict,
    "anthropic": _anthropic,
    "gemini": _gemini,
}


def export(tool: Tool, format: str) -> dict[str, Any]:
    """The tool in one of FORMATS."""
    return FORMATS[format](tool)
