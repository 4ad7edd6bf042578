"""A schema in one piece: draft 2020-12, with references written out and `allOf` merged."""

from contextlib import suppress
from functools import reduce
from typing import Any, NamedTuple

from callgate_registry.schemas import Schema
from callgate_registry.schemas.abridging import NOT_SHOWN
from callgate_registry.schemas.compiling import compile_schema
from callgate_registry.schemas.nodes import Node
from callgate_registry.schemas.values import type_of
from callgate_registry.schemas.vocabulary import ANNOTATIONS, ARRAY_LIMITS, NUMBER_LIMITS, OBJECT_LIMITS

Json = dict[str, Any]

NEVER: Json = {"not": {}}
_ASSERTIONS = (
    *("type", "enum", "required", "format", "pattern", "minLength", "maxLength", *NUMBER_LIMITS),
    *(*ARRAY_LIMITS, "minContains", "maxContains", *OBJECT_LIMITS, "dependentRequired"),
)
_SUBSCHEMAS = ("not", "if", "then", "else", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties")
_CONDITION = {"if", "then", "else"}

# Writing references out can multiply a schema's size, so a view that would be too large is made shallower.
_DEPTHS = (24, 8, 5, 4, 3, 2)
_SPARE_SUBSCHEMAS = 1000


class Inlined(NamedTuple):
    schema: Json
    whole: bool
    """False if some part is left open, because it recurs or lies too deep."""


def inline(schema: Schema) -> Inlined:
    """Of arguments, which are always an object."""
    inlined = _inline(schema.published_root())
    return Inlined(inlined.schema | {"type": "object"}, inlined.whole and schema.abridged.whole)


def inline_value(document: Json | bool) -> Inlined:
    return _inline(compile_schema(document).root)


def _inline(root: Node) -> Inlined:
    try:
        budget = _SPARE_SUBSCHEMAS + 2 * sum(map(_weight, root.subtree()))
        for depth in _DEPTHS:
            with suppress(_TooLarge):
                return _Writer(depth, budget).run(root)
        return _Writer(1, float("inf")).run(root)
    finally:
        root.dismantle()


def add_sentence(schema: Json, sentence: str) -> Json:
    return {**schema, "description": f"{schema.get('description', '').rstrip()}\n{sentence}".lstrip()}


class _TooLarge(Exception):
    pass


class _Writer:
    def __init__(self, depth: int, budget: float) -> None:
        self._depth = depth
        self._budget = budget
        self._path: list[Node] = []
        self._whole = True

    def run(self, root: Node) -> Inlined:
        return Inlined(self._write(root), self._whole)

    def _write(self, node: Node) -> Json:
        self._budget -= sum(map(_weight, node.always))
        if self._budget < 0:
            raise _TooLarge
        if any(part.contents is False for part in node.always):
            return NEVER
        if node in self._path or len(self._path) > self._depth:
            return self._left_open(node)
        self._path.append(node)
        merged = reduce(_merge, map(self._own_keywords, node.always))
        self._path.pop()
        if "type" not in merged and merged.get("enum"):
            types = sorted(set(map(type_of, merged["enum"])))
            merged["type"] = types[0] if len(types) == 1 else types
        return merged

    def _left_open(self, node: Node) -> Json:
        self._whole = False
        schema: Json = {"description": node.get("description", "")}
        if stated := node.get("type"):
            schema["type"] = stated
        recurs = node in self._path
        return add_sentence(schema, "Has the same form as above." if recurs else NOT_SHOWN)

    def _own_keywords(self, node: Node) -> Json:
        if len(node.parts) < len(node.references) + len(node.listed("allOf")):  # It refers to a metaschema.
            self._whole = False
        own = {key: node.written[key] for key in ANNOTATIONS if key in node.written}
        own |= {key: node.keywords[key] for key in _ASSERTIONS if key in node.keywords}
        if "const" in node.keywords:
            own["enum"] = [node.keywords["const"]]
        for name, needed in node.keywords.get("dependencies", {}).items():
            if isinstance(needed, list):
                own["dependentRequired"] = {**own.get("dependentRequired", {}), name: needed}

        single = {key: node.one(key) for key in _SUBSCHEMAS}
        single |= {"items": node.other_items, "additionalProperties": node.other_keys}
        own |= {key: self._write(child) for key, child in single.items() if child}
        listed = {**node.unions, "prefixItems": node.first_items}
        own |= {key: [self._write(child) for child in children] for key, children in listed.items() if children}
        named = {key: node.named(key) for key in ("properties", "patternProperties")}
        for key, children in (named | {"dependentSchemas": node.dependents}).items():
            if children or key in node.keywords:
                own[key] = {name: self._write(child) for name, child in children.items()}
        return own


def _merge(near: Json, far: Json) -> Json:
    """A schema that asks for both. What one keyword cannot say for the two stays under `allOf`."""
    if NEVER in (near, far):
        return NEVER
    merged = far | near
    if "required" in merged:
        merged["required"] = list(dict.fromkeys([*near.get("required", ()), *far.get("required", ())]))
    if "properties" in merged:
        names = near.get("properties", {}) | far.get("properties", {})
        merged["properties"] = {name: _merge(_member(near, name), _member(far, name)) for name in names}
    clashes = {key for key in near.keys() & far.keys() if near[key] != far[key]}
    clashes -= {*ANNOTATIONS, "required", "properties", "allOf"}
    if "if" in near and "if" in far:
        clashes |= _CONDITION
        merged = {key: value for key, value in merged.items() if key in near or key not in _CONDITION}
    leftover = [{key: value for key, value in far.items() if key in clashes}] if clashes else []
    if leftover := [*near.get("allOf", ()), *far.get("allOf", ()), *leftover]:
        merged["allOf"] = leftover
    return merged


def _member(schema: Json, name: str) -> Json:
    other = {} if "patternProperties" in schema else schema.get("additionalProperties", {})
    member: Json = schema.get("properties", {}).get(name, other)
    return member


def _weight(node: Node) -> int:
    return 1 + len(node.own_options) // 10
