"""A step's output schema and condition. An agent wrote them, so their cost is bounded before they are compiled."""

import re
from typing import Any

from callgate_gateway.core.errors import shorten
from callgate_gateway.masking.text import MASKED
from callgate_gateway.policy.conditions import Expression, Failure, InvalidExpression, result_facts
from callgate_gateway.policy.inputs import Reads
from callgate_gateway.policy.steps import MAX_STEPS, pattern_cost
from callgate_registry.schemas import Schema, SchemaError, pointer_steps

MAX_SCHEMA_VALUES = 1000
# The first two can take time exponential in a schema's depth. The others would hide where a reference leads.
_UNBOUNDED = {"unevaluatedProperties", "unevaluatedItems", "$dynamicRef", "$recursiveRef", "$id", "$schema"}


class Unusable(Exception):
    """Its text says why, to whoever wrote the plan."""


def output_schema(document: dict[str, Any]) -> Schema:
    # Always the default dialect: in the oldest, any "id" moves a reference.
    document = {keyword: value for keyword, value in document.items() if keyword not in ("$schema", "$id")}
    _require_bounded(document)
    try:
        return Schema(document)
    except SchemaError as error:
        raise Unusable(f"This is not a valid JSON Schema. {shorten(str(error), 400)}") from None


def condition(text: str) -> Expression:
    try:
        return Expression(text, on_result=True)
    except (InvalidExpression, RecursionError) as error:
        example = "Write a test of `result`, such as result.status == 'paid'."
        raise Unusable(f"This is not a valid CEL condition: {shorten(str(error), 300)}. {example}") from None


def words_of(expect: str | None) -> set[str]:
    return set(re.findall(r"\w+", expect or ""))


def why_unmet(expect: str, schema: Schema, arguments: dict[str, Any], result: Any) -> str | None:
    """Raises Unusable if it would test a mask, on which `!=` passes and `==` fails whatever the true value."""
    expression = condition(expect)
    if _reads_a_mask(expression.result_reads, result, words_of(expect)):
        raise Unusable(f"`{expect}` reads a value that policy masks from you.")
    met = expression.test(result_facts(expression, schema, arguments, result))
    if isinstance(met, Failure):
        reason = shorten(met.reason, 200).rstrip(".")
        return f"`{expect}` cannot be tested on it, so the check itself may be faulty: {reason}"
    return None if met else f"`{expect}` is false"


def _reads_a_mask(reads: Reads, value: Any, words: set[str]) -> bool:
    if value == MASKED:
        return bool(reads.fields or reads.uses - {"presence"})
    fields = reads.fields.items() if isinstance(value, dict) else ()
    if any(_reads_a_mask(inner, value.get(name), words) for name, inner in fields):
        return True
    # Past an index or inside a macro the path is not known, so any field that the text names counts.
    reached = [value] if reads.uses - {"presence", "size"} else []
    for each in reached:
        if isinstance(each, dict):
            reached += (inner for name, inner in each.items() if name in words or isinstance(inner, dict | list))
        elif isinstance(each, list):
            reached += each
    return MASKED in reached


def _require_bounded(document: dict[str, Any]) -> None:
    """Goes through it with every reference written out, as a validator may."""
    values: list[Any] = [document]
    patterns: set[str] = set()
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.values()
            if keywords := _UNBOUNDED & value.keys():
                raise Unusable(f'A step\'s schema cannot use "{min(keywords)}". Leave it out.')
            if isinstance(reference := value.get("$ref"), str):
                values.append(_resolve(document, reference))
            if isinstance(pattern := value.get("pattern"), str):
                patterns.add(pattern)
            if isinstance(named := value.get("patternProperties"), dict):
                patterns.update(named)
        if len(values) > MAX_SCHEMA_VALUES:
            limit = f"{MAX_SCHEMA_VALUES:,} values once each $ref is written out, or refers to itself"
            raise Unusable(f"The schema has over {limit}. Use a simpler one.")
    if sum(pattern_cost(pattern)[0] for pattern in patterns) > MAX_STEPS:
        raise Unusable("The schema's patterns are too slow to compile. Write + for a count such as {1,64}.")


def _resolve(document: dict[str, Any], reference: str) -> Any:
    target: Any = document if reference.partition("/")[0] == "#" and "%" not in reference else None
    for name in pointer_steps(reference[1:]):
        target = target.get(name) if isinstance(target, dict) else None
    if target is None:
        raise Unusable(f'The $ref "{shorten(reference)}" is not in this schema. Write it as "#/$defs/name".')
    return target
