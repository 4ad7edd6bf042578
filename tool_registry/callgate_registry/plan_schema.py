"""The shape of a plan, as models are shown it. A harness's plan is held to the same."""

from functools import cache
from typing import Any

from callgate_registry.schemas import Schema

MAX_STEPS = 1000

STEP_ID = {"type": "string", "minLength": 1, "maxLength": 64, "pattern": "^[^\\x00-\\x1f]*$"}
_TOOL = {"type": "string", "minLength": 1, "maxLength": 200}


def _object(required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": [required], "additionalProperties": False}


def _list(item: dict[str, Any], most: int, description: str) -> dict[str, Any]:
    return {"type": "array", "items": item, "maxItems": most, "description": description}


_CHECK = _object(
    "tool",
    tool=_TOOL | {"description": "A tool that only reads."},
    args={"type": "object", "description": "Its arguments."},
    expect={"type": "string", "maxLength": 500, "description": "CEL that must be true, such as result.paid == true"},
)
_STEP = _object(
    "id",
    id=STEP_ID | {"description": "A short name for the step."},
    goal={"type": "string", "maxLength": 1000, "description": "What the step must achieve."},
    input={"description": "Anything that the step needs to know."},
    tools=_list(_TOOL, 50, "The exact names of the tools that it calls."),
    needs=_list(STEP_ID, MAX_STEPS, "The ids of the steps that must finish first."),
    attempts={"type": "integer", "minimum": 1, "maximum": 20, "default": 3},
    output_schema={"type": "object", "description": "A JSON Schema for the step's output."},
    check=_CHECK | {"description": "A read that shows that the step has worked."},
)
PLAN = _list(_STEP, MAX_STEPS, "The steps.") | {"minItems": 1}


def well_formed_parts(plan: list[Any]) -> list[dict[str, Any]]:
    """Each step in its place, without the keys that miss the schema, so that the rest can still be checked."""
    return [{"id": f"(step {number})"} | _well_formed(step) for number, step in enumerate(plan, 1)]


def _well_formed(step: Any) -> dict[str, Any]:
    given = step if isinstance(step, dict) else {}
    return {key: given[key] for key in _STEP["properties"] if key in given and not _schema(key).violations(given[key])}


@cache
def _schema(key: str) -> Schema:
    return Schema(_STEP["properties"][key])
