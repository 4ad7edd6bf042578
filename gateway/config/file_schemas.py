"""JSON Schemas of a deployment's files, for editors. They come from the models that read the files."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from gateway.config.settings import Settings
from gateway.policy.files import PolicyFile
from tool_registry.definition import SCHEMA_KEYS, Alternative, Definition
from tool_registry.models import FileModel, Section

MODELS: dict[str, type[FileModel]] = {"settings": Settings, "tools": Definition, "policy": PolicyFile}

_DRAFT = "http://json-schema.org/draft-07/schema#"  # The one that every editor reads.
_FROM_ENVIRONMENT = {"type": "string", "pattern": r"\$\{"}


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

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class _WithEnvironment(_AsWritten):
    also = (_FROM_ENVIRONMENT,)


def file_schema(kind: str) -> dict[str, Any]:
    generator = _WithEnvironment if kind == "settings" else _AsWritten
    body = MODELS[kind].model_json_schema(ref_template="#/definitions/{model}", schema_generator=generator)
    definitions = body.pop("$defs")
    if kind == "tools":
        definitions["Definition"], one = body, {"$ref": "#/definitions/Definition"}
        body = {"anyOf": [one, {"type": "array", "items": one}]}
    return {"$schema": _DRAFT, **body, "title": f"Callgate {kind}", "definitions": definitions}
