"""A document's schemas as JSON Schema 2020-12, each with only the definitions that it can reach."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from callgate_registry.openapi.document import Document, Unsupported
from callgate_registry.openapi.references import is_schema_name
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
_BRANCHING = ("allOf", "anyOf", "oneOf")
_LOCAL = "#/$defs/"
_AS_PATCH = ":patch"  # No other name has a colon.

_Source = tuple[str, frozenset[str]]  # A reference, and what is left out of its target at that place.


class Converter:
    """For one direction: a request leaves out `readOnly` properties, and a response `writeOnly` ones."""

    def __init__(self, document: Document, *, leave_out: str) -> None:
        self._document = document
        self._leave_out = leave_out
        self._names: dict[_Source, str] = {}
        self._sources: dict[str, _Source] = {}
        self._definitions: dict[str, tuple[Any, list[str]]] = {}
        self._shared = SharedDefinitions()

    def convert(self, schema: Any, inherited: frozenset[str] = frozenset()) -> Any:
        """Its references lead to `$defs` that `standalone` adds. Raises Unsupported.

        `inherited` names the properties that another schema of the same value leaves out.
        """
        if not isinstance(schema, dict):
            return {} if schema is None else schema  # Compiling reports what is no schema.
        if "$dynamicRef" in schema:
            raise Unsupported("a schema uses $dynamicRef")
        # A bundler would replace these references, which JSON Schema has no place for.
        if _is_reference(schema.get("properties")):
            schema = schema | {"properties": self._document.follow(schema["properties"])}
        if _is_reference(schema.get("description")):
            schema = schema | {"description": self._document.prose(schema["description"])}
        before_3_1 = self._document.version < "3.1"
        heeded = ANNOTATIONS if "$ref" in schema and before_3_1 else schema.keys()
        kept = [key for key in schema if key in heeded and _is_kept(key, schema[key])]
        names_properties = not {"properties", "required", *_BRANCHING}.isdisjoint(kept)
        unwanted = inherited | self._unwanted(schema) if names_properties else inherited
        converted = {key: self._keyword(key, schema[key], unwanted) for key in kept}
        if "$ref" in schema:
            converted["$ref"] = _LOCAL + self._name(schema["$ref"], unwanted)
        if "example" in schema:
            converted.setdefault("examples", [schema["example"]])
        # Branches may overlap if the server goes by a tag, or if what told them apart is left out.
        is_choice = "oneOf" in converted and "anyOf" not in converted
        if is_choice and ("discriminator" in schema or self._named_in({"oneOf": schema["oneOf"]}, unwanted)):
            converted["anyOf"] = converted.pop("oneOf")
        if "anyOf" in converted and isinstance(schema.get("discriminator"), dict):
            converted["anyOf"] = self._tagged(schema, converted["anyOf"], unwanted)
        _modernise(converted)
        if is_int_or_string(schema) and converted.get("type", "string") == "string":
            converted["type"] = ["integer", "string"]  # Swagger 2.0 had no way to say so.
        _leave_out(converted, unwanted)
        return _or_null(converted) if True in (schema.get("nullable"), schema.get("x-nullable")) else converted

    def as_merge_patch(self, converted: Any) -> Any:
        """In a merge patch, null removes a member of any object that is not inside an array (RFC 7396)."""
        if not isinstance(converted, dict):
            return converted
        patch = dict(converted)
        if "$ref" in patch:
            patch["$ref"] += _AS_PATCH
        for key in patch.keys() & _BRANCHING:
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

    def _tagged(self, schema: dict[str, Any], branches: Any, unwanted: frozenset[str]) -> Any:
        """The branches, none of which takes the tag of another, since the server reads a value as its tag says."""
        written, name = schema.get("anyOf") or schema.get("oneOf"), schema["discriminator"].get("propertyName")
        if not (isinstance(written, list) and isinstance(name, str)) or name in unwanted:
            return branches
        mapped = self._mapped_tags(schema["discriminator"].get("mapping"))
        stated = [
            mapped.get(id(self._document.target(each["$ref"])), []) if _is_reference(each) else [] for each in written
        ]
        # With no mapping, a branch's tag is the name of its schema.
        tags = [
            own or ([each["$ref"].rpartition("/")[2]] if _is_reference(each) else [])
            for own, each in zip(stated, written, strict=True)
        ]
        tagged = []
        for at, branch in enumerate(branches):
            declared = self._declarations(written[at], name)
            allowed = [[each["const"]] if "const" in each else each.get("enum") for each in declared]
            limits = [each for each in allowed if isinstance(each, list)]
            foreign = [tag for own in tags for tag in own if tag not in tags[at] and all(tag in e for e in limits)]
            # A branch that allows only one tag has said which is its own.
            if foreign and _is_reference(branch) and all(len(each) > 1 for each in limits):
                is_text = any(each.get("type") == "string" for each in declared)
                rule = {"enum": stated[at]} if stated[at] and is_text else {"not": {"enum": foreign}}
                tagged.append(branch | {"properties": {name: rule} | branch.get("properties", {})})
            else:
                tagged.append(branch)
        return tagged

    def _mapped_tags(self, mapping: Any) -> dict[int, list[str]]:
        """By the identity of the schema that they name, since references to it may be spelt differently."""
        tags: dict[int, list[str]] = {}
        for tag, target in mapping.items() if isinstance(mapping, dict) else ():
            reference = f"#/components/schemas/{target}" if is_schema_name(str(target)) else target
            with suppress(Unsupported):  # Then it names none of the branches.
                tags.setdefault(id(self._document.target(reference)), []).append(str(tag))
        return tags

    def _declarations(self, schema: Any, name: str) -> list[dict[str, Any]]:
        """All that the parts of a schema say of one property."""
        parts = [part for part in _parts(schema, self._document.target) if isinstance(part, dict)]
        found = [self._properties(part).get(name) for part in parts if isinstance(part.get("properties"), dict)]
        return [own for each in found for own in _parts(each, self._document.target) if isinstance(own, dict)]

    def _keyword(self, key: str, value: Any, unwanted: frozenset[str]) -> Any:
        if key in _BRANCHING and isinstance(value, list):
            return [self.convert(each, unwanted) for each in value]
        if key in _NAMED and isinstance(value, dict):
            return {name: self.convert(each) for name, each in value.items()}
        if (key in _LISTED or key == "items") and isinstance(value, list):
            return [self.convert(each) for each in value]
        return self.convert(value) if key in _ONE else value

    def _name(self, reference: Any, unwanted: frozenset[str]) -> str:
        self._document.follow({"$ref": reference})
        if unwanted := self._named_in({"$ref": reference}, unwanted):
            unwanted -= self._unwanted({"$ref": reference})
        if (source := (reference, unwanted)) not in self._names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", reference.rpartition("/")[2])
            while name in self._sources:
                name += "_"
            self._names[source], self._sources[name] = name, source
        return self._names[source]

    def _definition(self, name: str) -> tuple[Any, list[str]]:
        if name not in self._definitions:
            reference, unwanted = self._sources[name.removesuffix(_AS_PATCH)]
            converted = self.convert(self._document.target(reference), unwanted)
            if name.endswith(_AS_PATCH):
                converted = self.as_merge_patch(converted)
            self._definitions[name] = converted, list(dict.fromkeys(_names_in(converted)))
        return self._definitions[name]

    def _unwanted(self, schema: Any) -> frozenset[str]:
        """The properties to leave out, whichever part of the schema says so."""
        return frozenset(
            name
            for part in _parts(schema, self._document.target)
            if isinstance(part, dict) and isinstance(part.get("properties"), dict)
            for name, each in self._properties(part).items()
            if isinstance(each, dict) and each.get(self._leave_out) is not False
            if any(isinstance(own, dict) and own.get(self._leave_out) is True for own in self._own_parts(each))
        )

    def _properties(self, schema: dict[str, Any]) -> dict[str, Any]:
        written = schema["properties"]
        return self._document.read(written, dict[str, Any], "properties") if _is_reference(written) else written

    def _own_parts(self, schema: dict[str, Any]) -> list[Any]:
        return _parts(schema, self._document.target) if "$ref" in schema or "allOf" in schema else [schema]

    def _named_in(self, schema: Any, names: frozenset[str]) -> frozenset[str]:
        """Those of the names that it, or any of its branches, declares or requires."""
        parts = _parts(schema, self._document.target, _BRANCHING) if names else []
        stated = [part.get(key) for part in parts if isinstance(part, dict) for key in ("properties", "required")]
        return names.intersection(str(name) for each in stated if isinstance(each, dict | list) for name in each)


def _leave_out(converted: dict[str, Any], unwanted: frozenset[str]) -> None:
    if isinstance(converted.get("properties"), dict):
        converted["properties"] = {k: each for k, each in converted["properties"].items() if k not in unwanted}
    if isinstance(converted.get("required"), list):
        converted["required"] = [name for name in converted["required"] if str(name) not in unwanted]


def _parts(schema: Any, target: Callable[[Any], Any], through: tuple[str, ...] = ("allOf",)) -> list[Any]:
    found, seen = [schema], set()
    for part in found:
        if isinstance(part, dict):
            found += [each for key in through if isinstance(part.get(key), list) for each in part[key]]
            if "$ref" in part and str(part["$ref"]) not in seen:
                seen.add(str(part["$ref"]))
                found.append(target(part["$ref"]))
    return found


def _is_reference(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("$ref"), str)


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
