"""The base for what people write in files, and the wording of their mistakes."""

import re
from functools import cache
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, ValidationError, ValidationInfo, WithJsonSchema
from pydantic_core import ErrorDetails

from callgate_registry.files import Problem, Source
from callgate_registry.nearest import did_you_mean

_UNIT_SECONDS = {
    "w|wks?|weeks?": 604_800,
    "d|days?": 86_400,
    "h|hrs?|hours?": 3600,
    "m|mins?|minutes?": 60,
    "s|secs?|seconds?": 1,
    "ms|msecs?|millis|milliseconds?": 0.001,
}
_AMOUNT = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n", "0"), False),
}


def any_case(pattern: str) -> str:
    """The patterns of JSON Schema take no flags."""
    return re.sub("[A-Za-z]", lambda letter: f"[{letter[0].lower()}{letter[0].upper()}]", pattern)


# A number of seconds, or amounts with their units, the largest first.
_PARTS = "".join(rf"(?:{_AMOUNT}\s?(?:{any_case(names)})(?:,? (?:and )?)?)?" for names in _UNIT_SECONDS)
_DURATION = re.compile(f"{_AMOUNT}|(?=.){_PARTS}")


def parse_duration(value: object) -> float:
    text = " ".join(str(value).split())
    if re.fullmatch(r"[0-9.]+ ?M", text):
        raise ValueError(f'"{text}" could be minutes or months; write m for minutes, or give days, as in 30d')
    if (match := _DURATION.fullmatch(text)) is None:
        raise ValueError(f'"{value}" is not a duration such as 250ms, 30s, 5m, 1h30m or 7d')
    amounts = zip(match.groups(), (1, *_UNIT_SECONDS.values()), strict=True)
    return sum(float(amount) * seconds for amount, seconds in amounts if amount)


def parse_boolean(value: object) -> bool:
    if (meant := BOOLEANS.get(str(value).lower())) is None:
        raise ValueError("should be true or false")
    return meant


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= length and seconds % length == 0:
            return f"{seconds / length:g}{unit}"
    return f"{seconds:g}s" if seconds >= 1 else f"{seconds * 1000:g}ms"


_AS_DURATION = WithJsonSchema({"type": ["string", "number"], "pattern": f"^(?:{_DURATION.pattern})$"})
Seconds = Annotated[float, Field(gt=0), BeforeValidator(parse_duration), _AS_DURATION]
SecondsOrZero = Annotated[float, BeforeValidator(parse_duration), _AS_DURATION]
# For a list whose single value may hold anything, a comma included.
OneOrMany = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
UpperCase = BeforeValidator(lambda value: value.upper() if isinstance(value, str) else value)


class FileModel(BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)

    @pydantic.field_validator("*", mode="before")
    @classmethod
    def _as_meant(cls, value: Any, info: ValidationInfo) -> Any:
        kinds = _kinds(cls, info.field_name)
        if isinstance(value, bool) and kinds & {int, float}:
            raise ValueError("should be a number")
        if kinds & {tuple, frozenset} and isinstance(value, str | int | float | dict):
            return [_single(value)]
        return value


@cache
def _kinds(model: type[BaseModel], name: str) -> set[Any]:
    """The types that a field takes, unless it reads its own input."""
    field = model.model_fields[name]
    if any(isinstance(each, BeforeValidator) for each in field.metadata):
        return set()
    members = get_args(field.annotation) if get_origin(field.annotation) in (Union, UnionType) else [field.annotation]
    return {get_origin(member) or member for member in members}


def _single(value: Any) -> Any:
    """One value in place of a list, unless it looks like a list that was mistyped."""
    if isinstance(value, str):
        if not value.strip():
            raise ValueError("cannot be empty; [] is a list of nothing")
        if value.startswith("-"):
            raise ValueError("each item of a list needs a space after its -")
        if re.search(r"[,;|\s]", value):
            raise ValueError('several values go in brackets, as in [a, b]; so does one such as ["a, b"] or [a b]')
    return value


class Section(FileModel):
    """A model in which a key with nothing after it, as when all its entries are commented out, is left out."""

    @pydantic.model_validator(mode="before")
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
            keys = ", ".join(_keys_at(schema, error["loc"]))
            return f"{subject}should be a mapping of keys to values" + (f". Its keys: {keys}." if keys else "")
        case "bool_parsing" | "bool_type":
            return f"{subject}should be true or false"
        case "tuple_type" | "list_type" | "frozen_set_type":
            return f"{subject}should be a list, such as [a, b]"
        case "string_type" if error["input"] is None:
            return f"{subject}is blank; give it a value, or remove it"
        case "string_type":
            return f"{subject}should be text; put it in quotes"
    return subject + error["msg"].removeprefix("Value error, ").removeprefix("Input ")


def _keys_at(root: dict[str, Any], location: tuple[str | int, ...]) -> list[str]:
    def resolve(schema: dict[str, Any]) -> Any:
        schema = schema.get("anyOf", [schema])[0]
        return root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    schema = resolve(root)
    for step in location:
        inner = schema.get("properties", {}).get(step) or schema.get("items") or schema.get("additionalProperties")
        schema = resolve(inner if isinstance(inner, dict) else {})
    return list(schema.get("properties", ()))
