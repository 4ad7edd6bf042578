"""The output schema that MCP clients are given, and the place for the gateway's notes in a result that meets it.

A client compiles that schema with its own validator, and throws away a result that fails it, though the tool has run.
So the view keeps only the keywords that all validators read alike, and accepts whatever the original accepts.
"""

import json
import re
from typing import Any

from callgate_registry.exports.inlining import NEVER, Json, add_sentence, inline_value
from callgate_registry.exports.portable import is_plain_pattern
from callgate_registry.schemas.vocabulary import ANNOTATIONS, LIMITS

NOTES_KEY = "callgate_notes"

_NOTES_KEYS = f"^_*{NOTES_KEY}$"
_NOTES = {"description": "The gateway's notes on this call, if it has any."}
_READ_DIFFERENTLY = {"format", "pattern", "multipleOf", "contentEncoding", "contentMediaType"}
_KEPT = {*ANNOTATIONS, *LIMITS, "type", "enum", "required"} - _READ_DIFFERENTLY
# Syntax that Python shares with JavaScript's Unicode mode, which refuses even `\-`.
_CLASS = r"\[\^?(?:[A-Za-z0-9]-[A-Za-z0-9]|[A-Za-z0-9 _.@+:/])+-?\]"
_ATOM = rf"[A-Za-z0-9 _@:/,=#.)-]|\\[dw.+*?()$|/]|{_CLASS}"
_COMMON_PATTERN = re.compile(rf"(?:[$^|]|\((?:\?:)?|(?:{_ATOM})(?:[*+?]|\{{[0-9]+(?:,[0-9]*)?\}})?)*")


def with_notes(result: Any, notes: list[str]) -> Json:
    """The notes come first, since clients cut a long result short. A key of the tool's own is never taken."""
    own, key = result if isinstance(result, dict) else {"result": result}, NOTES_KEY
    while key in own:
        key = f"_{key}"
    return {key: notes, **own}


def output_view(document: Json) -> Json:
    """Raises SchemaError."""
    view = _admitting_notes(_view(inline_value(document).schema))
    if view.get("type") != "object":
        view = {"anyOf": [view, {"type": "object", "required": [NOTES_KEY, "result"]}]}
    # Such as `x-fastmcp-wrap-result`. Ajv would look for schemas inside one that is an object.
    return view | {key: each for key, each in document.items() if key.startswith("x-") and not isinstance(each, dict)}


def or_verified(view: Json) -> Json:
    """Also accepts what stands for a lost answer, when a check shows that the write took effect."""
    verified = {"type": "object", "required": ["verified"], "description": "The answer was lost, but it took effect."}
    outer = {key: value for key, value in view.items() if key.startswith("x-") or (key, value) == ("type", "object")}
    return outer | {"anyOf": [view, verified]}


def _view(schema: Json) -> Json:
    if schema == NEVER or schema.get("enum") == []:
        return NEVER
    if "oneOf" in schema and "anyOf" not in schema:
        schema = {("anyOf" if key == "oneOf" else key): value for key, value in schema.items()}
    view: Json = {}
    for key, value in schema.items():
        if key in _KEPT or (key == "pattern" and _COMMON_PATTERN.fullmatch(value) and is_plain_pattern(value)):
            view[key] = value
        elif key == "anyOf":
            view[key] = [_view(branch) for branch in value]
        elif key == "properties":
            view[key] = {name: _view(member) for name, member in value.items()}
        elif key == "items" and "prefixItems" not in schema:
            view[key] = _view(value)
        elif key == "additionalProperties" and "patternProperties" not in schema:
            view[key] = value != NEVER and (_view(value) or True)
    told = {key: value for key, value in schema.items() if key not in view}
    return add_sentence(view, f"Also, in JSON Schema: {json.dumps(told, ensure_ascii=False)}") if told else view


def _admitting_notes(view: Json) -> Json:
    view = {key: value for key, value in view.items() if key != "enum"}
    if "anyOf" in view:
        view["anyOf"] = [_admitting_notes(branch) for branch in view["anyOf"]]
    if "properties" in view:
        view["properties"] = {
            name: each for name, each in view["properties"].items() if not re.match(_NOTES_KEYS, name)
        }
    if "maxProperties" in view:
        view["maxProperties"] += 1
    if view.get("additionalProperties", True) is not True:
        view["patternProperties"] = {_NOTES_KEYS: _NOTES}
    return view
