"""Older dialects of JSON Schema, rewritten as the draft-07 or 2020-12 schema that gives the same verdicts."""

import re
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from callgate_registry.schemas.nodes import Document, Node
from callgate_registry.schemas.vocabulary import NAMED_SCHEMAS

Json = dict[str, Any]

DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"
DRAFT_7 = "http://json-schema.org/draft-07/schema#"

_NAMED = re.compile(r"(?:https?://)?json-schema\.org/(?:draft/)?(?:([\w-]+)/)?schema#?")
_SINCE_7 = ("if", "then", "else", "contentEncoding", "contentMediaType")
_SINCE_6 = ("const", "contains", "propertyNames", "$id")
_NEVER_NULL = ("title", "description", "examples", "format", "pattern", "enum", "items", "properties", "required")
_RECURSIVE_ANCHOR = "recursive-anchor"


@dataclass(frozen=True, slots=True)
class Dialect:
    name: str
    run_as: str
    lacks: tuple[str, ...] = ()  # Keywords of the one that it is run as,
    own: tuple[str, ...] = ()  # and those that that one lacks.


_DIALECTS = {
    dialect.name: dialect
    for dialect in (
        Dialect("2020-12", DRAFT_2020),
        Dialect(
            "2019-09",
            DRAFT_2020,
            ("prefixItems", "$dynamicRef", "$dynamicAnchor"),
            ("$recursiveRef", "$recursiveAnchor"),
        ),
        Dialect("draft-07", DRAFT_7),
        Dialect("draft-06", DRAFT_7, _SINCE_7),
        Dialect("draft-04", DRAFT_7, (*_SINCE_7, *_SINCE_6), ("id",)),
    )
}
SUPPORTED = ", ".join(_DIALECTS)


def dialect_of(schema: Json | bool) -> Dialect | None:
    """None if it names one that is not supported. The address with no version in it was last draft-07's."""
    named = _NAMED.fullmatch(str(schema.get("$schema", DRAFT_2020)) if isinstance(schema, dict) else DRAFT_2020)
    return _DIALECTS.get(named[1] or "draft-07") if named else None


def translated(schema: Json, dialect: Dialect) -> Json:
    """The schema itself, if its dialect needs no rewriting."""
    if not dialect.lacks:
        return schema if "draft" in schema.get("$schema", DRAFT_2020) else schema | {"$schema": dialect.run_as}
    schema = deepcopy(schema)
    parts = list(subschemas(schema))
    anchors = {id(each.written) for each in Document(schema, draft7=False).root.subtree() if _is_in_anchored(each)}
    counts_items = any("unevaluatedItems" in part for part in parts)
    for part in parts:
        for keyword in ("$schema", *dialect.lacks):
            part.pop(keyword, None)
        if dialect.name == "draft-04":
            bounds_from_flags(part)
            if isinstance(part.get("id"), str):
                part["$id"] = part.pop("id")
        elif dialect.name == "2019-09":
            _from_2019(part, is_anchored=id(part) in anchors, counts_items=counts_items)
    return schema | {"$schema": dialect.run_as}


def without_old_forms(schema: Json) -> Json:
    """For generators that write older drafts' forms, whatever dialect they name, or slips that have one meaning."""
    schema, dialect = deepcopy(schema), dialect_of(schema)
    for part in list(subschemas(schema)):
        bounds_from_flags(part)
        _mend_slips(part)
        if dialect and dialect.name == "2020-12":
            _move_tuple(part)
    return schema


def subschemas(schema: Json) -> Iterator[Json]:
    """Each one once, with those under unknown keywords that a reference leads to."""
    pending, seen = [Document(schema, draft7=False).root], set()
    while pending:
        if id((top := pending.pop()).written) not in seen:
            for node in top.subtree():
                if id(node.written) not in seen:
                    seen.add(id(node.written))
                    pending += node.parts
                    yield node.written


def bounds_from_flags(schema: Json) -> None:
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)


def _mend_slips(schema: Json) -> None:
    for keyword in _NEVER_NULL:
        if schema.get(keyword, ...) is None:
            del schema[keyword]
    if schema.get("properties") == []:  # PHP's empty object.
        schema["properties"] = {}
    if not isinstance(schema.get("examples", []), list):
        schema["examples"] = [schema["examples"]]
    if isinstance(schema.get("required"), bool):  # Draft-03's, which its parent has taken up.
        del schema["required"]
    named = properties.items() if isinstance(properties := schema.get("properties"), dict) else ()
    flagged = [name for name, each in named if isinstance(each, dict) and each.get("required") is True]
    listed = schema.get("required", [])
    if isinstance(listed, list) and (listed or flagged) and all(isinstance(name, str) for name in listed):
        schema["required"] = list(dict.fromkeys(listed + flagged))


def _is_in_anchored(node: Node) -> bool:
    resource = node.document.resolve("#", node.base) if "$recursiveRef" in node.written else None
    return resource is not None and resource.written.get("$recursiveAnchor") is True


def _from_2019(schema: Json, *, is_anchored: bool, counts_items: bool) -> None:
    _move_tuple(schema)
    if schema.pop("$recursiveAnchor", None) is True:
        schema["$dynamicAnchor"] = _RECURSIVE_ANCHOR
    if schema.pop("$recursiveRef", None) is not None:
        schema["$dynamicRef"] = f"#{_RECURSIVE_ANCHOR}" if is_anchored else "#"
    if counts_items and "contains" in schema and isinstance(schema.get("allOf", []), list):
        # Only since 2020-12 do the items that it matches count as evaluated, and under `not` none do.
        contains = {key: schema.pop(key) for key in ("contains", "minContains", "maxContains") if key in schema}
        schema["allOf"] = [*schema.get("allOf", []), {"not": {"not": contains}}]


def _move_tuple(schema: Json) -> None:
    if isinstance(schema.get("items"), list) and "prefixItems" not in schema:
        if first := schema.pop("items"):
            schema["prefixItems"] = first
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    if isinstance(reference := schema.get("$ref"), str) and "#/" in reference:
        address, _, pointer = reference.partition("#/")
        steps, is_name = pointer.split("/"), False
        for index, step in enumerate(steps):
            if not is_name and step == "items" and "".join(steps[index + 1 : index + 2]).isdigit():
                steps[index] = "prefixItems"
            elif not is_name and step == "additionalItems":
                steps[index] = "items"
            is_name = not is_name and step in NAMED_SCHEMAS
        schema["$ref"] = f"{address}#/{'/'.join(steps)}"
