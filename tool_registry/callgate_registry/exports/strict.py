"""OpenAI's strict mode, for the schemas that it can state exactly. The rest are left non-strict, never narrowed."""

import json
import re
from collections import Counter

from callgate_registry.exports.inlining import NEVER, Inlined, Json, add_sentence
from callgate_registry.exports.portable import is_plain_pattern
from callgate_registry.schemas.values import types_of
from callgate_registry.schemas.vocabulary import ANNOTATIONS, NUMBER_LIMITS

_CONSTRAINTS = {
    *("type", "enum", "pattern", "format", *NUMBER_LIMITS),
    *("items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9]")
_UNQUOTABLE = re.compile(r'["\n]')  # Refused in a property's name or an enum's value.
_LIMITS = {"properties": 5000, "enum values": 1000, "characters": 120_000}
_MAX_DEPTH = 10
_LONG_ENUM_VALUES, _LONG_ENUM_CHARACTERS = 250, 15_000


def strict(inlined: Inlined, *, drops_nulls: bool) -> Json | None:
    """Strict mode has no optional fields. They become nullable, which needs a gateway that drops those nulls."""
    if not inlined.whole or inlined.schema.keys() & {"anyOf", "oneOf", "enum"}:
        return None
    try:
        return _Converter().convert(inlined.schema, 1, drops_nulls)
    except _Inexact:
        return None


class _Inexact(Exception):
    pass


def _need(condition: object) -> None:
    if not condition:
        raise _Inexact


class _Converter:
    def __init__(self) -> None:
        self._used: Counter[str] = Counter()

    def convert(self, schema: Json, depth: int, drops_nulls: bool) -> Json:
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if rules.keys() in ({"anyOf"}, {"oneOf"}):
            view = self._union(rules, depth, drops_nulls)
        else:
            view = self._typed(rules, depth, drops_nulls)
        view |= {key: schema[key] for key in ("title", "description") if key in schema}
        if schema.get("default") is not None:
            view = add_sentence(view, f"Default: {json.dumps(schema['default'], ensure_ascii=False)}")
        return view

    def _union(self, rules: Json, depth: int, drops_nulls: bool) -> Json:
        [(keyword, branches)] = rules.items()
        kinds = [{"number" if name == "integer" else name for name in types_of(branch)} for branch in branches]
        distinct = all(kinds) and sum(map(len, kinds)) == len(set().union(*kinds))
        _need(distinct or keyword == "anyOf")
        # A null is only dropped where there is no doubt which branch was meant.
        return {"anyOf": [self.convert(branch, depth, drops_nulls and distinct) for branch in branches]}

    def _typed(self, rules: Json, depth: int, drops_nulls: bool) -> Json:
        view, types = dict(rules), types_of(rules)
        _need(types and rules.keys() <= _CONSTRAINTS)
        if "string" not in types:
            view.pop("format", None)  # Such as int32, which asserts nothing.
        _need(view.get("format", "date") in _FORMATS)
        pattern = view.get("pattern", "")
        _need(is_plain_pattern(pattern) and not _LOOKAROUND_OR_BACKREFERENCE.search(pattern))
        if "enum" in view:
            self._count_enum(view["enum"])
        if "array" in types or "items" in view:
            _need("array" in types and depth <= _MAX_DEPTH)
            view["items"] = self.convert(view.get("items", {}), depth + 1, drops_nulls)
        if "object" in types or view.keys() & {"properties", "required", "additionalProperties"}:
            _need("object" in types and depth <= _MAX_DEPTH)
            view |= self._object(rules, depth, drops_nulls)
        return view

    def _object(self, rules: Json, depth: int, drops_nulls: bool) -> Json:
        declared, required = rules.get("properties", {}), rules.get("required", ())
        if "additionalProperties" in rules:
            _need(rules["additionalProperties"] == NEVER)
        else:  # With no properties it is a free-form map, but `properties: {}` at the root means "no arguments".
            _need(declared or (depth == 1 and "properties" in rules))
        _need(set(required) <= declared.keys())
        self._count("properties", list(declared))
        properties = {}
        for name, member in declared.items():
            view = self.convert(member, depth + 1, drops_nulls)
            if name not in required and _allows_null(view):
                # This null would reach the tool, where it may mean "clear the field" rather than "not given".
                _need(member.get("default", ...) is None)
            elif name not in required:
                _need(drops_nulls)
                view = _or_null(view)
            properties[name] = view
        return {"properties": properties, "required": list(properties), "additionalProperties": False}

    def _count_enum(self, values: list[object]) -> None:
        _need(values and not any(isinstance(value, dict | list) for value in values))
        texts = list(map(str, values))
        _need(len(texts) <= _LONG_ENUM_VALUES or sum(map(len, texts)) <= _LONG_ENUM_CHARACTERS)
        self._count("enum values", texts)

    def _count(self, what: str, texts: list[str]) -> None:
        _need(not any(map(_UNQUOTABLE.search, texts)))
        self._used.update({what: len(texts), "characters": sum(map(len, texts))})
        _need(all(self._used[name] <= limit for name, limit in _LIMITS.items()))


def _allows_null(view: Json) -> bool:
    if "anyOf" in view:
        return any(map(_allows_null, view["anyOf"]))
    return "null" in types_of(view) and None in view.get("enum", [None])


def _or_null(view: Json) -> Json:
    if "anyOf" in view:
        return view | {"anyOf": [*view["anyOf"], {"type": "null"}]}
    if "enum" in view or {"object", "array", "null"} & set(types_of(view)):
        words = {key: value for key, value in view.items() if key in ANNOTATIONS}
        return {"anyOf": [{key: view[key] for key in view if key not in words}, {"type": "null"}], **words}
    return view | {"type": [*types_of(view), "null"]}
