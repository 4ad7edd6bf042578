"""Tools in the forms that model providers accept. A view is only published: calls are checked against the original."""

from collections.abc import Callable

from callgate_registry.exports.inlining import Json, inline
from callgate_registry.exports.portable import ANTHROPIC, GEMINI, OPENAI, Dialect, portable
from callgate_registry.exports.strict import strict
from callgate_registry.tool import Tool

__all__ = ["FORMATS", "export"]


def _openai(tool: Tool, *, try_strict: bool = False) -> Json:
    inlined = inline(tool.shown)
    strict_parameters = strict(inlined, drops_nulls=tool.drops_nulls) if try_strict else None
    parameters = strict_parameters or portable(inlined.schema, OPENAI)
    function = {**_heading(tool), "parameters": parameters, "strict": bool(strict_parameters)}
    return {"type": "function", "function": function}


def _openai_strict(tool: Tool) -> Json:
    return _openai(tool, try_strict=True)


def _anthropic(tool: Tool) -> Json:
    return {**_heading(tool), "input_schema": _parameters(tool, ANTHROPIC)}


def _gemini(tool: Tool) -> Json:
    # Not `parameters`, whose OpenAPI subset has no maps, no numeric enums and no hyphen in an argument's name.
    return {**_heading(tool), "parametersJsonSchema": _parameters(tool, GEMINI)}


def _heading(tool: Tool) -> dict[str, str]:
    return {"name": tool.name, "description": tool.full_description or tool.name}


def _parameters(tool: Tool, dialect: Dialect) -> Json:
    return portable(inline(tool.shown).schema, dialect)


FORMATS: dict[str, Callable[[Tool], Json]] = {
    "openai": _openai,
    "openai-strict": _openai_strict,
    "anthropic": _anthropic,
    "gemini": _gemini,
}


def export(tool: Tool, format: str) -> Json:
    """The tool in one of FORMATS."""
    return FORMATS[format](tool)
