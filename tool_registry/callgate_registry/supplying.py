"""`set`: a tool with some of its arguments taken out of agents' hands, and out of their sight."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import replace
from typing import Any

import msgspec

from callgate_registry.exports.inlining import Json, inline
from callgate_registry.files import Problem, Source
from callgate_registry.nearest import did_you_mean
from callgate_registry.rivals import Rivals
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool

_DEPENDENTS = ("dependentRequired", "dependentSchemas", "dependencies")


def supplying(tool: Tool, added: Mapping[str, str], source: Source, problems: list[Problem]) -> Tool:
    """`source` is the place of `set`."""
    if not added:
        return tool
    supplied = {**tool.supplied, **added}
    rivals = Rivals.of(supplied, tool.schema, tool.route)
    problems += [source.at(name).error(f"set: {fault}") for name in added for fault in _faults(tool, name)]
    for name in sorted((rivals.withheld - supplied.keys()) & tool.schema.required):
        problems.append(source.error(f'set: "{name}" is required, and could pass for one of these; set it too'))
    shown = Schema.imported(_without(_in_one_piece(tool.schema), rivals.withheld))
    tool = replace(tool, supplied=supplied, rivals=rivals, narrowed=shown)
    return replace(tool, examples=tuple(map(tool.visible, tool.examples)))


def _faults(tool: Tool, name: str) -> Iterator[str]:
    in_path = map(tool.http.argument_for, tool.http.template.names) if tool.http else ()
    known = {*tool.schema.properties, *tool.schema.required, *in_path}
    root = tool.schema.abridged.document
    takes_others = root.get("additionalProperties", not tool.schema.properties) is not False
    # Were it misspelt, the real argument would stay in the agent's hands.
    if name not in known and ((hint := did_you_mean(name, known)) or not takes_others):
        yield f'"{name}" is not an argument of {tool.name}.{hint}'
    if name in tool.supplied:
        yield f'"{name}" is already set by {tool.originals[0]}; another name for a tool can only add to its set'


def _in_one_piece(schema: Schema) -> Json:
    """A definition may also describe a nested value, which keeps its members."""
    document = schema.abridged.document
    text = msgspec.json.encode(document)
    return inline(schema).schema if b'"$ref"' in text or b'"$dynamicRef"' in text else document


def _without(schema: Any, names: Set[str]) -> Any:
    """Accepts whatever the whole schema would once those arguments are added, and perhaps more."""
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if key == "required" and isinstance(value, list):
            if rest := [name for name in value if name not in names]:
                kept[key] = rest
        elif key == "properties":
            kept[key] = {name: each for name, each in value.items() if name not in names}
        elif key in _DEPENDENTS:
            kept[key] = {name: _dependent(each, names) for name, each in value.items() if name not in names}
        elif key in ("allOf", "anyOf", "oneOf"):
            branches = [_without(each, names) for each in value]
            if key == "oneOf" and branches != value:  # What told them apart may be gone.
                kept |= {} if "anyOf" in schema else {"anyOf": branches}
            else:
                kept[key] = branches
        elif key in ("then", "else"):
            if not _mentions(schema.get("if"), names):
                kept[key] = _without(value, names)
        elif key in ("examples", "example", "default"):
            kept[key] = _values_without(value, names)
        elif key == "minProperties":
            kept[key] = max(0, value - len(names))
        elif not (key in ("if", "not", "enum", "const", "propertyNames") and _mentions(value, names)):
            kept[key] = value
    return kept


def _dependent(value: Any, names: Set[str]) -> Any:
    return [name for name in value if name not in names] if isinstance(value, list) else _without(value, names)


def _values_without(value: Any, names: Set[str]) -> Any:
    if isinstance(value, list):
        return [_values_without(each, names) for each in value]
    return {key: each for key, each in value.items() if key not in names} if isinstance(value, dict) else value


def _mentions(value: Any, names: Set[str]) -> bool:
    text = msgspec.json.encode(value)
    return any(msgspec.json.encode(name) in text for name in names)
