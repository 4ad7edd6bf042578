"""The built-in tools, as agents see them."""

from typing import Any

from tool_registry.definition import Effect
from tool_registry.schemas import Schema
from tool_registry.tool import Tool


def _arguments(*required: str, **properties: dict[str, Any]) -> Schema:
    return Schema(
        {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}
    )


BUILTIN_TOOLS = (
    Tool(
        "gate_find_tools",
        "",
        None,
        Effect.READ,
        _arguments(
            "query",
            query={"type": "string", "minLength": 1, "maxLength": 1000, "description": "What you want to do."},
            limit={"type": "integer", "minimum": 1, "maximum": 25, "default": 5},
        ),
        description="Searches the tools that you may call, and returns the best matches with their arguments.",
        when_to_use="You need a tool and do not know its name.",
        when_not_to_use="To search for data. It finds only tools.",
        examples=({"query": "list open issues"},),
    ),
)
