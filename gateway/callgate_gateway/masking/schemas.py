"""The output schema that is published for a masked tool. It accepts whatever masking can make of a valid result."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from callgate_gateway.masking.masker import MASKED, Masker
from callgate_gateway.masking.settings import Hidden
from callgate_registry.exports.inlining import NEVER, inline_value
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.tool import Tool

_KEPT = {
    *("type", "title", "description", "deprecated", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_IS_MASKED = {"type": "string", "enum": [MASKED]}

_published: WeakKeyDictionary[Tool, dict[tuple[str, ...], Tool]] = WeakKeyDictionary()


def as_published(tool: Tool, masks: Sequence[Hidden]) -> Tool:
    imported = tool.mcp_fields.get("outputSchema")
    if not (masks and tool.route and (tool.output_schema or imported)):
        return tool
    known = _published.setdefault(tool, {})
    if (key := tuple(mask.digest for mask in masks)) not in known:
        masker, fields = Masker(masks), dict(tool.mcp_fields)
        if imported:
            fields["outputSchema"] = _document(masker, imported)
        written = tool.output_schema and Schema(_document(masker, tool.output_schema.document))
        known[key] = replace(tool, output_schema=written, mcp_fields=fields)
    return known[key]


def _document(masker: Masker, document: Any) -> dict[str, Any]:
    try:
        widened: dict[str, Any] = _widened(masker, inline_value(document).schema)
    except (SchemaError, RecursionError):
        return {}
    return widened | {key: each for key, each in document.items() if key.startswith("x-")}


def _widened(masker: Masker, schema: Any, *, is_row: bool = False) -> Any:
    """Any string may change in part, so nothing is promised of its form."""
    if not isinstance(schema, dict) or schema == NEVER:
        return schema
    wide = {key: value for key, value in schema.items() if key in _KEPT}
    types = [wide["type"]] if isinstance(wide.get("type"), str) else wide.get("type", [])
    if masker.reads_numbers and {"integer", "number"} & set(types) and "string" not in types:
        wide["type"] = [*types, "string"]
    if members := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        wide["enum"] = members + [each for each in masker.value(members) if each not in members]
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        wide["anyOf"] = [_widened(masker, branch, is_row=is_row) for branch in branches]
    if "items" in schema and "prefixItems" not in schema:
        items = _widened(masker, schema["items"], is_row=True)
        wide["items"] = {"anyOf": [items, _IS_MASKED]} if is_row and masker.has_fields else items
    names = [*schema.get("properties", ()), *schema.get("required", ())]
    renamed = {name for name, masked in zip(names, masker.value(names), strict=True) if name != masked}
    if "required" in schema:
        wide["required"] = [name for name in schema["required"] if name not in renamed]
    if "properties" in schema:
        wide["properties"] = {
            name: {"anyOf": [_widened(masker, each), _IS_MASKED]} if masker.names(name) else _widened(masker, each)
            for name, each in schema["properties"].items()
        }
    if (others := schema.get("additionalProperties", True)) is not True and not (
        renamed or "patternProperties" in schema
    ):
        is_closed = others is False or others == NEVER
        wide["additionalProperties"] = False if is_closed else {"anyOf": [_widened(masker, others), _IS_MASKED]}
    return wide
