"""JSON Schemas of a deployment's files, for editors. They come from the models that read the files."""

import re
from collections.abc import Iterable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from callgate_gateway.config.settings import Settings
from callgate_gateway.policy.files import PolicyFile
from callgate_registry.definition import SCHEMA_KEYS, Alternative, Definition
from callgate_registry.models import BOOLEANS, FileModel, Section, any_case

MODELS: dict[str, type[FileModel]] = {"settings": Settings, "tools": Definition, "policy": PolicyFile}

_DRAFT = "http://json-schema.org/draft-07/schema#"  # The one that every editor reads.
_FROM_ENVIRONMENT = {"type": "string", "pattern": r"\$\{"}
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9][0-9_]*(\.[0-9]+)?$"}


def _words(choices: Iterable[object]) -> JsonSchemaValue:
    return {"type": "string", "pattern": f"^({'|'.join(any_case(re.escape(str(each))) for each in choices)})$"}


class _AsWritten(GenerateJsonSchema):
    """Adds the spellings that the loader accepts before a model sees the value."""

    also: tuple[JsonSchemaValue, ...] = ()

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        made, model = super().model_schema(schema), schema["cls"]
        properties = made["properties"]
        for name, described in properties.items():
            may_be_blank = issubclass(model, Section) and name not in made.get("required", ())
            if others := [*self.also, *[{"type": "null"}] * may_be_blank]:
                notes = {key: described.pop(key) for key in ("description", "default") if key in described}
                properties[name] = {**notes, "anyOf": [*described.get("anyOf", [described]), *others]}
        if model is Definition:
            properties |= dict.fromkeys(SCHEMA_KEYS, properties[SCHEMA_KEYS[0]])
        if model is Alternative:
            made["type"] = ["object", "string"]
        return made

    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        made = super().tuple_schema(schema)
        return {"anyOf": [made, made["items"]]}

    def frozenset_schema(self, schema: core_schema.FrozenSetSchema) -> JsonSchemaValue:
        item = super().frozenset_schema(schema)["items"]
        return {"anyOf": [{"type": "array", "items": item}, item]}

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return self._or(super().bool_schema(schema), _words(BOOLEANS), {"enum": [0, 1]})

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return self._or(super().int_schema(schema), _NUMBER_AS_TEXT)

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return self._or(super().float_schema(schema), _NUMBER_AS_TEXT)

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchemaValue:
        return self._or(super().literal_schema(schema), _words(schema["expected"]))

    def enum_schema(self, schema: core_schema.EnumSchema) -> JsonSchemaValue:
        return self._or(super().enum_schema(schema), _words(schema["members"]))

    def _or(self, *forms: JsonSchemaValue) -> JsonSchemaValue:
        return {"anyOf": [*forms, *self.also]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _WithEnvironment(_AsWritten):
    also = (_FROM_ENVIRONMENT,)


def file_schema(kind: str) -> dict[str, Any]:
    generator = _WithEnvironment if kind == "settings" else _AsWritten
    body = MODELS[kind].model_json_schema(ref_template="#/definitions/{model}", schema_generator=generator)
    definitions = body.pop("$defs")
    body["properties"]["$schema"] = {"type": "string"}
    if kind == "tools":
        definitions["Definition"], one = body, {"$ref": "#/definitions/Definition"}
        body = {"anyOf": [one, {"type": "array", "items": one}]}
    return {"$schema": _DRAFT, **body, "title": f"Callgate {kind}", "definitions": definitions}
