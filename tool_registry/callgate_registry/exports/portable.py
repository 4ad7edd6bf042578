"""A view that a provider accepts and that forbids nothing valid. What it cannot state, its descriptions tell."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass

from callgate_registry.exports.inlining import NEVER, Json, add_sentence
from callgate_registry.schemas.values import types_of
from callgate_registry.schemas.vocabulary import ANNOTATIONS, ARRAY_LIMITS, NUMBER_LIMITS, OBJECT_LIMITS


@dataclass(frozen=True)
class Dialect:
    keywords: set[str]
    property_name: re.Pattern[str] = re.compile(".*", re.DOTALL)


_COMMON = {
    *("title", "description", "default", "type", "enum", "anyOf", "format", "pattern", "minLength", "maxLength"),
    *("minimum", "maximum", "items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_FULL = _COMMON.union(ANNOTATIONS, NUMBER_LIMITS, ARRAY_LIMITS, OBJECT_LIMITS)
OPENAI = Dialect(_FULL)
ANTHROPIC = Dialect(_FULL, re.compile(r"[A-Za-z0-9_.-]{1,64}"))
GEMINI = Dialect(_COMMON)


def portable(schema: Json, dialect: Dialect) -> Json:
    """Takes an inlined schema. No provider allows a choice at the root, so its branches become one object."""
    return _view(_flattened(schema), dialect, unsaid=("anyOf", "oneOf", "enum")) | {"type": "object"}


def is_plain_pattern(pattern: str) -> bool:
    """Providers refuse a whole request for a pattern that their own engine cannot read, such as `\\p{L}`."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError):
        return False
    return True


def _view(schema: Json, dialect: Dialect, unsaid: tuple[str, ...] = ()) -> Json:
    if "oneOf" in schema and "anyOf" not in schema and "oneOf" not in unsaid:
        schema = {("anyOf" if key == "oneOf" else key): value for key, value in schema.items()}
    view = {key: value for key, value in schema.items() if key in dialect.keywords and key not in unsaid}
    if not is_plain_pattern(view.get("pattern", "")):
        del view["pattern"]
    told = {key: value for key, value in schema.items() if key not in view}

    if "anyOf" in view:
        view["anyOf"] = [_view(branch, dialect) for branch in view["anyOf"]]
    if "prefixItems" in schema:
        members = [*schema["prefixItems"], schema.get("items", {})]
        view["items"] = {} if {} in members else {"anyOf": [member for member in members if member != NEVER]}
    if "items" in view or "array" in types_of(view):
        view["items"] = _view(view.get("items", {}), dialect)
    if "properties" in view or "object" in types_of(view):
        view["properties"] = {}
        for name, member in schema.get("properties", {}).items():
            if member != NEVER and dialect.property_name.fullmatch(name):
                view["properties"][name] = _view(member, dialect)
            else:
                told.setdefault("properties", {})[name] = member
    if not set(view.get("required", ())) <= set(view.get("properties", ())):
        told["required"] = view["required"]
        view["required"] = [name for name in view["required"] if name in view.get("properties", ())]
    if (other := view.pop("additionalProperties", None)) is not None:
        if "patternProperties" in told or "properties" in told:  # Alone, it would forbid the keys that they allow.
            told["additionalProperties"] = other
        else:
            view["additionalProperties"] = other != NEVER and (_view(other, dialect) or True)
    return add_sentence(view, f"Also, in JSON Schema: {json.dumps(told, ensure_ascii=False)}") if told else view


def _flattened(schema: Json) -> Json:
    """Declares the properties of every branch. The branches stay, to be told in words."""
    properties, required = dict(schema.get("properties", {})), list(schema.get("required", ()))
    for keyword in ("anyOf", "oneOf"):
        branches = [_flattened(branch) for branch in schema.get(keyword, ())]
        forms: dict[str, list[Json]] = defaultdict(list)
        for branch in branches:
            for name, member in branch["properties"].items():
                if member != NEVER and member not in forms[name]:
                    forms[name].append(member)
        for name, members in forms.items():
            properties.setdefault(name, members[0] if len(members) == 1 else {"anyOf": members})
        for name in branches[0].get("required", ()) if branches else ():
            if name not in required and all(name in branch.get("required", ()) for branch in branches):
                required.append(name)
    return schema | {"properties": properties} | ({"required": required} if required else {})
