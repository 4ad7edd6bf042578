"""JSON values, and places within them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

Location = tuple[str | int, ...]

DROP = object()
"""As a replacement: remove the key."""

EXACT_FLOATS = 2**53
"""From here on, a float may be the rounding of some other whole number."""

_QUOTED_LENGTH = 60
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def type_of(value: Any) -> str:
    return _TYPES.get(type(value)) or next((name for cls, name in _TYPES.items() if isinstance(value, cls)), "unknown")


def types_of(schema: dict[str, Any]) -> list[str]:
    stated = schema.get("type", [])
    return list(map(str, stated if isinstance(stated, list) else [stated]))


def has_type(value: Any, types: Collection[str]) -> bool:
    name = type_of(value)
    return (
        name in types
        or (name == "integer" and "number" in types)
        or (name == "number" and "integer" in types and value.is_integer())
    )


def cut(text: str, length: int = _QUOTED_LENGTH) -> str:
    return text if len(text) <= length else text[:length] + "…"


def quote(value: Any) -> str:
    """The value as short JSON."""
    if isinstance(value, str):
        return json.dumps(cut(value), ensure_ascii=False)
    return cut(json.dumps(value, ensure_ascii=False, default=str))


def pointer(location: Location) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in location)


def pointer_steps(text: str) -> list[str]:
    return [step.replace("~1", "/").replace("~0", "~") for step in text.split("/")[1:]]


def value_at(value: Any, location: Location) -> Any:
    for step in location:
        value = value[step]
    return value


def replaced(value: Any, replacements: Mapping[Location, Any]) -> Any:
    """The value with some parts replaced. Only containers on the way to a replacement are copied."""
    if not replacements:
        return value
    copies: dict[Location, Any] = {(): value.copy()}
    for location, replacement in replacements.items():
        parent = copies.get(location[:-1]) or _copy_at(location[:-1], copies, replacements)
        if parent is not None and replacement is DROP:
            del parent[location[-1]]
        elif parent is not None:
            parent[location[-1]] = replacement
    return copies[()]


def _copy_at(location: Location, copies: dict[Location, Any], replacements: Mapping[Location, Any]) -> Any:
    """None for a container that is itself replaced, or is inside one that is."""
    if location not in copies:
        parent = None if location in replacements else _copy_at(location[:-1], copies, replacements)
        if parent is None:
            return None
        copies[location] = parent[location[-1]] = parent[location[-1]].copy()
    return copies[location]
