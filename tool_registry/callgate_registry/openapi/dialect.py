"""A document's schemas as JSON Schema 2020-12, each with only the definitions that it can reach."""

import re
from collections.abc import Callable
from typing import Any

from callgate_registry.openapi.document import Document, Unsupported
from callgate_registry.schemas import Schema, vocabulary
from callgate_registry.schemas.dialects import bounds_from_flags
from callgate_registry.schemas.nodes import is_int_or_string
from callgate_registry.schemas.sharing import SharedDefinitions

_ONE = set(vocabulary.ONE_SCHEMA) - {"additionalItems", "contentSchema"}
_LISTED = set(vocabulary.LISTED_SCHEMAS)
_NAMED = {"properties", "patternProperties", "dependentSchemas"}
ANNOTATIONS = {*vocabulary.ANNOTATIONS, "readOnly", "writeOnly"}
_KEPT = ANNOTATIONS.union(_LISTED, _NAMED, vocabulary.LIMITS)
_KEPT |= {"type", "enum", "const", "required", "dependentRequired", "minContains", "maxContains"}
_LOCAL = "#/$defs/"
_AS_PATCH = ":patch"  # No other name has a colon.


class Converter:
    """For one direction: a request leaves out `readOnly` properties, and a response `writeOnly` ones."""

    def __init__(self, document: Document, *, leave_out: str) -> None:
        self._document = document
        self._leave_out = leave_out
        self._names: dict[str, str] = {}
        self._references: dict[str, str] = {}
        self._definitions: dict[str, tuple[Any, list[str]]] = {}
        self._shared = SharedDefinitions()

    def convert(self, schema: Any) -> Any:
        """Its references lead to `$defs` that `standalone` adds. Raises Unsupported."""
        if not isinstance(schema, dict):
            return {} if schema is None else schema  # Compiling reports what is no schema.
        if "$dynamicRef" in schema:
            raise Unsupported("a schema uses $dynamicRef")
        before_3_1 = self._document.version != "3.1"
        heeded = ANNOTATIONS if "$ref" in schema and before_3_1 else schema.keys()
        kept = [key for key in schema if key in heeded and _is_kept(key, schema[key])]
        converted = {key: self._keyword(key, schema[key]) for key in kept}
        if "$ref" in schema:
            converted["$ref"] = _LOCAL + self._name(schema["$ref"])
        if "example" in schema:
            converted.setdefault("examples", [schema["example"]])
        if "discriminator" in schema and "oneOf" in converted and "anyOf" not in converted:
            converted["anyOf"] = converted.pop("oneOf")  # Branches may overlap, since the server goes by the tag.
        _modernise(converted)
        if is_int_or_string(schema) and converted.get("type", "string") == "string":
            converted["type"] = ["integer", "string"]  # Swagger 2.0 had no way to say so.
        self._leave_out_properties(schema, converted)
        return _or_null(converted) if True in (schema.get("nullable"), schema.get("x-nullable")) else converted

    def as_merge_patch(self, converted: Any) -> Any:
        """In a merge patch, null removes a member of any object that is not inside an array (RFC 7396)."""
        if not isinstance(converted, dict):
            return converted
        patch = dict(converted)
        if "$ref" in patch:
            patch["$ref"] += _AS_PATCH
        for key in patch.keys() & {"allOf", "anyOf", "oneOf"}:
            patch[key] = [self.as_merge_patch(each) for each in patch[key]]
        if "additionalProperties" in patch:
            patch["additionalProperties"] = self._removable(patch["additionalProperties"])
        if "properties" in patch:
            patch["properties"] = {
                name: self.as_merge_patch(each) if name in patch.get("required", ()) else self._removable(each)
                for name, each in patch["properties"].items()
            }
        return patch

    def _removable(self, converted: Any) -> Any:
        return _or_null(self.as_merge_patch(converted)) if isinstance(converted, dict) else converted

    def standalone(self, converted: dict[str, Any]) -> dict[str, Any]:
        definitions, waiting = {}, _names_in(converted)
        while waiting:
            if (name := waiting.pop()) not in definitions:
                definitions[name], names = self._definition(name)
                waiting += names
        return converted | {"$defs": dict(sorted(definitions.items()))} if definitions else converted

    def compile(self, standalone: dict[str, Any]) -> Schema:
        """A definition is compiled once, however many schemas reach it. Raises SchemaError."""
        return Schema(standalone, lenient=True, shared=self._shared)

    def parts(self, converted: Any) -> list[Any]:
        """A converted schema, and all that its `$ref` and `allOf` bring."""
        return _parts(converted, lambda reference: self._definition(reference.removeprefix(_LOCAL))[0])

    def _keyword(self, key: str, value: Any) -> Any:
        if key in _NAMED and isinstance(value, dict):
            return {name: self.convert(each) for name, each in value.items()}
        if (key in _LISTED or key == "items") and isinstance(value, list):
            return [self.convert(each) for each in value]
        return self.convert(value) if key in _ONE else value

    def _name(self, reference: Any) -> str:
        self._document.follow({"$ref": reference})
        if reference not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])
            while name in self._references:
                name += "_"
            self._names[reference], self._references[name] = name, reference
        return self._names[reference]

    def _definition(self, name: str) -> tuple[Any, list[str]]:
        if name not in self._definitions:
            converted = self.convert(self._document.target(self._references[name.removesuffix(_AS_PATCH)]))
            if name.endswith(_AS_PATCH):
                converted = self.as_merge_patch(converted)
            self._definitions[name] = converted, list(dict.fromkeys(_names_in(converted)))
        return self._definitions[name]

    def _leave_out_properties(self, schema: dict[str, Any], converted: dict[str, Any]) -> None:
        if not isinstance(converted.get("properties", {}), dict) or not converted.keys() & {"properties", "required"}:
            return
        unwanted = {  # With those that are inherited.
            name
            for part in _parts(schema, self._document.target)
            if isinstance(part, dict) and isinstance(part.get("properties"), dict)
            for name, each in part["properties"].items()
            if isinstance(target := self._document.follow(each), dict) and target.get(self._leave_out) is True
        }
        if "properties" in converted:
            converted["properties"] = {k: each for k, each in converted["properties"].items() if k not in unwanted}
        if isinstance(converted.get("required"), list):
            converted["required"] = [name for name in converted["required"] if str(name) not in unwanted]


def _parts(schema: Any, target: Callable[[Any], Any]) -> list[Any]:
    found, seen = [schema], set()
    for part in found:
        if isinstance(part, dict):
            found += part["allOf"] if isinstance(part.get("allOf"), list) else []
            if "$ref" in part and str(part["$ref"]) not in seen:
                seen.add(str(part["$ref"]))
                found.append(target(part["$ref"]))
    return found


def _is_kept(key: str, value: Any) -> bool:
    misused = (
        (value is None and key not in ("const", "default"))
        or (key == "required" and isinstance(value, bool))
        or (key == "examples" and not isinstance(value, list))
    )
    return key in _ONE or (key in _KEPT and not misused)


def _modernise(schema: dict[str, Any]) -> None:
    bounds_from_flags(schema)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if schema.get("type") == "file":
        schema.update(type="string", format="binary")


def _or_null(schema: dict[str, Any]) -> dict[str, Any]:
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "not", "const"}:
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        return {key: schema[key] for key in schema if key in ANNOTATIONS} | {"anyOf": [rules, {"type": "null"}]}
    if isinstance(schema.get("type"), str) and schema["type"] != "null":
        schema["type"] = [schema["type"], "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema


def _names_in(converted: Any) -> list[str]:
    names, schemas = [], [converted]
    for schema in schemas:
        for key, value in schema.items() if isinstance(schema, dict) else ():
            if key == "$ref":
                names.append(value.removeprefix(_LOCAL))
            elif key in _ONE:
                schemas.append(value)
            elif key in _LISTED and isinstance(value, list):
                schemas += value
            elif key in _NAMED and isinstance(value, dict):
                schemas += value.values()
    return names
