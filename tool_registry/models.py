"""The base for what people write in files, and the wording of their mistakes."""

import re
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, WithJsonSchema, model_validator
from pydantic_core import ErrorDetails

from tool_registry.files import Problem, Source
from tool_registry.nearest import did_you_mean

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "": 1}
_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?(ms|s|m|h|d|)")


def parse_duration(value: object) -> float:
    match = _DURATION.fullmatch(str(value))
    if match is None:
        raise ValueError(f'"{value}" is not a duration such as 250ms, 30s, 5m, 2h or 7d')
    return float(match[1]) * _UNIT_SECONDS[match[2]]


def format_duration(seconds: float) -> str:
    for unit in ("d", "h", "m"):
        if seconds >= _UNIT_SECONDS[unit] and seconds % _UNIT_SECONDS[unit] == 0:
            return f"{seconds / _UNIT_SECONDS[unit]:g}{unit}"
    return f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1000:g}ms"


Seconds = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(parse_duration),
    WithJsonSchema({"type": ["string", "number"], "pattern": f"^{_DURATION.pattern}$"}),
]
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
UpperCase = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class FileModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Section(FileModel):
    """A model in which a key with nothing after it, as when all its entries are commented out, is left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return data


Model = TypeVar("Model", bound=BaseModel)


def parse_model(model: type[Model], value: Any, source: Source, problems: list[Problem]) -> Model | None:
    try:
        return model.model_validate(value)
    except ValidationError as invalid:
        schema = model.model_json_schema()
        for error in invalid.errors():
            place = source.at(*(step for step in error["loc"] if step != "[key]"))
            problems.append(place.error(_describe(error, schema)))
        return None


def _describe(error: ErrorDetails, schema: dict[str, Any]) -> str:
    """One line on the fault. Only a rejected choice is quoted, since other values may be secrets."""
    names = [step for step in error["loc"] if isinstance(step, str) and step != "[key]"]
    subject = f"{names[-1]}: " if names else ""
    match error["type"]:
        case "extra_forbidden":
            valid = _keys_at(schema, error["loc"][:-1])
            return f'unknown key "{names[-1]}".' + (did_you_mean(names[-1], valid) or f" Valid: {', '.join(valid)}.")
        case "missing":
            return f'the key "{names[-1]}" is missing'
        case "literal_error" | "enum":
            choices = re.findall(r"'(.*?)'", error["ctx"]["expected"])
            given = str(error["input"])
            return f'{subject}"{given}" is not one of {", ".join(choices)}.{did_you_mean(given, choices)}'
        case "model_type" | "dict_type":
            return f"{subject}should be a mapping of keys to values"
        case "tuple_type" | "list_type" | "frozen_set_type":
            return f"{subject}should be a list, such as [a, b]"
        case "string_type":
            return f"{subject}should be text; put it in quotes"
    return subject + error["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _keys_at(root: dict[str, Any], location: tuple[str | int, ...]) -> list[str]:
    def resolve(schema: dict[str, Any]) -> Any:
        schema = schema.get("anyOf", [schema])[0]
        return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    schema = root
    for step in location:
        inner = schema.get("properties", {}).get(step) or schema.get("items") or schema.get("additionalProperties")
        schema = resolve(inner or {})
    return list(schema.get("properties", ()))
