"""What the validator is given for a value that is not light, so that its time is linear and other threads get a turn.

Its own `uniqueItems` and `enum` compare pair by pair, and it turns a number of an unusual size into a big fraction for
each comparison. It holds the interpreter lock throughout, except while a custom keyword runs.
"""

import operator
from collections.abc import Callable, Iterator
from decimal import MAX_PREC, Context, Decimal
from typing import Any

from callgate_registry.schemas.allowance import allowance
from callgate_registry.schemas.patterns import linear_test, pattern_test
from callgate_registry.schemas.values import EXACT_FLOATS
from callgate_registry.schemas.vocabulary import LISTED_SCHEMAS, NAMED_SCHEMAS, ONE_SCHEMA

Test = Callable[[Any], bool]

LOCAL = "#/$defs/"

_OWN = "x-callgate-"
REFERENCE = _OWN + "ref"
_PAUSE = _OWN + "pause"
_FEW_OPTIONS = 3
_FOR_EACH_MEMBER = {"items", "additionalItems", "unevaluatedItems", "contains"}
_FOR_EACH_MEMBER |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_DATA = {"const", "enum", "default", "examples", "dependentRequired"}
_NUMBERS = (int, float)
_EXACT = Context(prec=MAX_PREC)


def bounded_copy(schema: Any, draft7: bool, unusual_numbers: bool) -> Any:
    """With KEYWORDS for those that could be slow. Every subschema stays where it was, so references still hold."""
    counts_evaluated = any("unevaluatedProperties" in each for each in objects_in(schema))

    def copy_of(schema: Any, *, pause: bool = False) -> Any:
        if isinstance(schema, list):
            return [copy_of(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        copy: dict[str, Any] = {}
        for key, value in schema.items():
            if _could_be_slow(key, value, unusual_numbers):
                copy[_OWN + key] = value
            elif key in NAMED_SCHEMAS and isinstance(value, dict):
                copy[key] = {name: copy_of(each, pause=key == "patternProperties") for name, each in value.items()}
            else:
                copy[key] = value if key in _DATA else copy_of(value, pause=key in _FOR_EACH_MEMBER)
        if "patternProperties" in copy and copy.get("additionalProperties", not counts_evaluated) in (True, {}):
            copy["additionalProperties"] = {_PAUSE: True}  # A key that no pattern matches has been tried on all.
        if pause and draft7 and "$ref" in copy:  # There, whatever stands beside a reference is ignored.
            return {"allOf": [copy], _PAUSE: True}
        return copy | {_PAUSE: True} if pause and copy else copy

    return copy_of(schema)


def with_references_as_calls(schema: Any) -> Any:
    """With REFERENCE for each `$ref`, so that the validator compiles nothing beyond it."""
    if isinstance(schema, list):
        return [with_references_as_calls(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key == "$ref":
            copy[REFERENCE] = copy.pop(key)
        elif key in NAMED_SCHEMAS and isinstance(value, dict):
            copy[key] = {name: with_references_as_calls(each) for name, each in value.items()}
        elif key in ONE_SCHEMA or key in LISTED_SCHEMAS:
            copy[key] = with_references_as_calls(value)
    return copy


def _could_be_slow(keyword: str, stated: Any, unusual_numbers: bool) -> bool:
    if keyword == "pattern":
        return isinstance(stated, str) and not linear_test(stated)
    if keyword == "enum" and isinstance(stated, list):
        return (unusual_numbers or len(stated) > _FEW_OPTIONS) and any(type(each) is not str for each in stated)
    if keyword == "const":
        return unusual_numbers and type(stated) is not str
    return unusual_numbers and _OWN + keyword in KEYWORDS and type(stated) in _NUMBERS


def backtracking_key_patterns(schema: Any) -> list[str]:
    """The validator cannot hand these to a custom keyword, so they are timed on a value's keys before it runs."""
    named = [each["patternProperties"] for each in objects_in(schema) if type(each.get("patternProperties")) is dict]
    return [pattern for patterns in named for pattern in patterns if not linear_test(pattern)]


def objects_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for member in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(member, dict | list):
            yield from objects_in(member)


def _identity(value: Any) -> str:
    """Equal for values that JSON Schema calls equal. It is text because numbers can be chosen to share a hash."""
    kind = type(value)
    if kind is list:
        return f"[{','.join(map(_identity, value))}]"
    if kind is dict:
        return f"{{{','.join(sorted(f'{key!r}:{_identity(member)}' for key, member in value.items()))}}}"
    if kind is float and value.is_integer() and abs(value) < EXACT_FLOATS:
        return repr(int(value))
    if kind is int and abs(value) >= EXACT_FLOATS:
        return repr(float(value)) if value.bit_length() < 1024 and float(value) == value else hex(value)
    return repr(value)


def _unique_items(wanted: bool) -> Test:
    def test(value: Any) -> bool:
        if not wanted or type(value) is not list or len(value) < 2:
            return True
        return len(set(map(_identity, value))) == len(value)

    return test


def _enum(options: list[Any]) -> Test:
    texts = {option for option in options if type(option) is str}
    others = {_identity(option) for option in options if type(option) is not str}
    containers = {type(option) for option in options} & {dict, list}

    def test(value: Any) -> bool:
        kind = type(value)
        if kind is str:
            return value in texts
        return ((kind is not dict and kind is not list) or kind in containers) and _identity(value) in others

    return test


def _multiple_of(step: float) -> Test:
    exact = Decimal(repr(step))
    numerator = exact.as_integer_ratio()[0]

    def test(value: Any) -> bool:
        if type(value) is int:
            return value % numerator == 0
        return type(value) is not float or not _EXACT.remainder(Decimal(repr(value)), exact)

    return test


def _bound(holds: Callable[[float, float], bool]) -> Callable[[float], Test]:
    return lambda limit: lambda value: type(value) not in _NUMBERS or holds(value, limit)


def _pattern(pattern: str) -> Test:
    matches = pattern_test(pattern)
    return lambda value: type(value) is not str or matches(value)


def keyword_for(make_test: Callable[[Any], Test]) -> type:
    class Keyword:
        def __init__(self, _schema: Any, stated: Any, _path: Any) -> None:
            self._test = make_test(stated)

        def validate(self, value: Any) -> None:
            try:
                met = self._test(value)
            except Exception:
                allowance.exceeded = "it is nested too deeply, or is not plain JSON"
                raise
            if not met:
                raise ValueError

    return Keyword


class _Pause:
    """A call into Python for each item, at which another thread can take its turn."""

    def __init__(self, *_: Any) -> None:
        pass

    def validate(self, _: Any) -> None:
        allowance.items_visited += 1


KEYWORDS: dict[str, Any] = {
    _PAUSE: _Pause,
    "uniqueItems": keyword_for(_unique_items),
    _OWN + "enum": keyword_for(_enum),
    _OWN + "const": keyword_for(lambda option: _enum([option])),
    _OWN + "pattern": keyword_for(_pattern),
    _OWN + "multipleOf": keyword_for(_multiple_of),
    _OWN + "minimum": keyword_for(_bound(operator.ge)),
    _OWN + "maximum": keyword_for(_bound(operator.le)),
    _OWN + "exclusiveMinimum": keyword_for(_bound(operator.gt)),
    _OWN + "exclusiveMaximum": keyword_for(_bound(operator.lt)),
}
