"""Reading arguments out of a request without changing them, even one that was written for the service itself."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any
from urllib.parse import parse_qsl

import msgspec

from callgate_registry.schemas import Schema
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import quote

MAX_FIELDS = 10_000

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]{1,99})?([eE][-+]?[0-9]{1,3})?")
_BOOLEANS = {"true": True, "false": False}

Pairs = list[tuple[str, str]]


@dataclass(frozen=True, slots=True)
class Incoming:
    path: Pairs  # Placeholders and their text. Like the query, decoded.
    query: Pairs
    headers: Mapping[str, Sequence[str]]  # By lower-case name.
    body: bytes

    @property
    def content_type(self) -> str:
        return only("Content-Type", self.headers.get("content-type", [""]))


class Unreadable(Exception):
    """A request that cannot be turned into arguments without losing or guessing something."""


class Undeclared(Unreadable):
    """A query parameter that the route does not have."""


def given_twice(name: str) -> Unreadable:
    return Unreadable(f"{quote(name)} is given more than once.")


def only(name: str, texts: Sequence[str]) -> str:
    if len(texts) > 1:
        raise given_twice(name)
    return texts[0]


def put(arguments: dict[str, Any], name: str, value: Any) -> None:
    if name in arguments:
        raise given_twice(name)
    arguments[name] = value


def grouped(pairs: Pairs) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, text in pairs:
        groups.setdefault(name, []).append(text)
    return groups


def path_texts(request: Incoming) -> dict[str, str]:
    """A template may use a placeholder twice, and then both places must agree."""
    return {name: only(name, list(set(texts))) for name, texts in grouped(request.path).items()}


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


def is_json(content_type: str) -> bool:
    return media_type(content_type).endswith(("/json", "+json"))


def shape_of(schema: Schema) -> Shape:
    return schema.shape


def read_pairs(encoded: bytes) -> Pairs:
    try:
        return parse_qsl(encoded.decode(), keep_blank_values=True, errors="strict", max_num_fields=MAX_FIELDS)
    except UnicodeError:
        raise Unreadable("A query or form is not UTF-8.") from None
    except ValueError:
        raise Unreadable(f"A query or form has more than {MAX_FIELDS:,} fields.") from None


def typed(text: str, shape: Shape) -> Any:
    """Text as the type that the schema wants. What does not spell one stays text, for validation to explain."""
    value: Any = text
    if "boolean" in shape.types and text.lower() in _BOOLEANS:
        value = _BOOLEANS[text.lower()]
    elif shape.types & {"integer", "number"} and _NUMBER.fullmatch(text):
        value = read_json(text)
    elif shape.types & {"object", "array"} and "string" not in shape.types and text.startswith(("{", "[")):
        return read_json(text)
    if value is not text and "string" in shape.types:
        # It may have been meant as text, so it is read otherwise only if it would be sent on unchanged.
        return value if json.dumps(value) == text and shape.nodes[0].accepts(value) else text
    return value


def typed_repeats(name: str, texts: Sequence[str], shape: Shape) -> Any:
    """A key that is repeated for each item of an array, or else given once."""
    if "array" in shape.types and (len(texts) > 1 or shape.types <= {"array", "null"}):
        return [typed(text, shape.member(index)) for index, text in enumerate(texts)]
    return typed(only(name, texts), shape)


def read_json(text: str | bytes) -> Any:
    """Raises RecursionError if it is nested too deeply."""
    try:
        msgspec.json.decode(text)  # Stricter than `json`, but it cannot report a repeated key.
        return json.loads(text, object_pairs_hook=_unique, parse_float=_exact_number)
    except (ValueError, ArithmeticError) as error:
        raise Unreadable(f"The JSON is not valid ({str(error).removeprefix('JSON is malformed: ')}).") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        put(members, name, value)
    return members


class Inexact(msgspec.Struct):
    """A number that neither a double nor an integer can stand for."""

    text: str


def read_fraction(text: str) -> float | int | Inexact:
    """A JSON number that has a fraction or an exponent, read so that its value is sent on unchanged."""
    number = float(text)
    if len(text) <= 15 and 1e-300 < abs(number) < 1e300:
        return number
    exact = Decimal(text)
    if exact == Decimal(repr(number)):
        return number
    if abs(exact.adjusted()) < 100 and exact == int(exact):
        return int(exact)
    # Seventeen digits is how some languages write a double.
    return number if 1e-300 < abs(number) < 1e300 and len(exact.as_tuple().digits) <= 17 else Inexact(text)


def _exact_number(text: str) -> float | int:
    if isinstance(number := read_fraction(text), Inexact):
        raise Unreadable(f"The number {quote(text)} cannot be sent on without changing it.")
    return number
