"""Say what is wrong, and what was repaired, to a model that sees nothing else."""

import re
from collections.abc import Iterable
from typing import Any

from callgate_registry.nearest import did_you_mean
from callgate_registry.schemas.examples import FORMATS, example_of
from callgate_registry.schemas.faults import Fault
from callgate_registry.schemas.nodes import Node
from callgate_registry.schemas.repairs import LONGEST_JSON_TEXT, options_of, texts_among
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import DROP, Location, cut, quote, type_of

_MOST_LISTED = 20
_LONGEST_MEANING = 160
_SENTENCE_END = re.compile(r"(?<=\w\w\.) (?=[A-Z])")
_NULL_NOT_LEFT_OUT = " It cannot be cleared with null. To keep its present value, leave it out."
TYPE_NAMES = {
    "string": "a string",
    "integer": "an integer",
    "number": "a number",
    "boolean": "a boolean",
    "array": "a list",
    "object": "an object",
    "null": "null",
}
_LIMITS = {
    "minimum": "is too small: the minimum is {}",
    "maximum": "is too large: the maximum is {}",
    "exclusiveMinimum": "is too small: it must be more than {}",
    "exclusiveMaximum": "is too large: it must be less than {}",
    "multipleOf": "is not a multiple of {}",
    "minLength": "is too short: the minimum length is {}",
    "maxLength": "is too long: the maximum length is {}",
    "pattern": "does not match the pattern {}",
    "contentEncoding": "is not valid {}",
    "contentMediaType": "is not valid {}",
    "minItems": "has too few items: the minimum is {}",
    "maxItems": "has too many items: the maximum is {}",
    "uniqueItems": "repeats an item: all must differ",
    "minProperties": "has too few keys: the minimum is {}",
    "maxProperties": "has too many keys: the maximum is {}",
}


def explain(fault: Fault, parent: Shape, *, secret: bool) -> str:
    """`parent` is the shape of the container that holds, or lacks, the value."""
    node, subject = fault.node, _subject(fault.value, secret)
    match fault.rule:
        case "kind" | "tag":
            return _wrong_kind(fault, subject, secret)
        case "required":
            declared = node.member(fault.location[-1]) or parent.member(fault.location[-1]).nodes
            cause = f" with {fault.related}" if fault.related else ""
            wanted = f"{_expected(declared[0])}.{_meaning(declared[0])}" if declared else "any value."
            return f"Required{cause}: {wanted}"
        case "choice":
            return f"Required: {cut(fault.related, 300)}."
        case "undeclared":
            names = [name for each in node.possible for name in each.properties]
            key = str(fault.location[-1])
            advice = did_you_mean(key, names) or (f" Use only {_listing(names)}." if names else " Leave it out.")
            return f"{quote(key)} is not a known name.{advice}"
        case "case":
            return f"{quote(fault.location[-1])} differs only by case from {quote(fault.related)}. Use that name alone."
        case "propertyNames":
            return f"The name {quote(fault.location[-1])} is not allowed. It must be {_expected(node)}."
        case "format":
            return f"{subject} is not {_expected(node)}."
        case "contains":
            least, most = node.keywords.get("minContains", 1), node.keywords.get("maxContains")
            count = f"at least {least}" if most is None else f"{least} to {most}"
            return f"The list must have {count} of this: {_expected(node.one('contains') or node)}."
        case "oneOf":
            forms = [" and ".join(branch.required) for branch in node.unions["oneOf"]]
            if all(forms) and len(set(forms)) == len(forms):
                return f"Give only one of these: {cut(', or '.join(forms), 300)}."
            return f"{subject} fits more than one of the allowed forms, and must fit exactly one."
        case "not":
            if list(node.keywords) == ["required"] and isinstance(fault.value, dict):
                return f"Do not give {' together with '.join(node.required)}."
            return f"{subject} is not allowed: it must not match {quote(node.contents)}."
        case "false":
            return "No value is allowed here. Leave it out."
        case "other":
            return f"{subject} does not meet the schema {quote(node.contents)}."
    return f"{subject} {_LIMITS[fault.rule].format(cut(str(node.keywords[fault.rule]), 200))}."


def repair_note(location: Location, before: Any, after: Any, *, secret: bool) -> str:
    if after is DROP:
        return f"{_name(location)}: left out, as it is optional and cannot be null"
    if secret:
        return f"{_name(location)}: read the value as {type_names([type_of(after)])}"
    if isinstance(after, dict | list):
        return f"{_name(location)}: read the JSON text as {type_names([type_of(after)])}"
    return f"{_name(location)}: read {quote(before)} as {quote(after)}"


def nesting_note(location: Location, names: Iterable[str]) -> str:
    return f"{_name(location)}: moved {_listing(list(names))} into this object"


def near_miss_note(location: Location, meant: str) -> str:
    return f"{_name(location)}: not a known name, so the tool may ignore it. Did you mean {quote(meant)}?"


def type_names(types: Iterable[str]) -> str:
    named = set(types)
    return " or ".join(text for name, text in TYPE_NAMES.items() if name in named) or "a value"


def _name(location: Location) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else "." + quote(step)[1:-1] for step in location)
    return "".join(steps).removeprefix(".")


def _subject(value: Any, secret: bool) -> str:
    # Containers are never quoted: they are long, and may hold secrets.
    if isinstance(value, dict | list):
        return "The object" if isinstance(value, dict) else "The list"
    return "The value" if secret else quote(value)


def _wrong_kind(fault: Fault, subject: str, secret: bool) -> str:
    options = options_of(fault)
    wanted = _one_of(options) if fault.rule == "tag" else _expected(fault.node)
    advice = _NULL_NOT_LEFT_OUT if fault.meant else ""
    if isinstance(fault.value, str) and not secret:
        advice = did_you_mean(fault.value, texts_among(options))
    if isinstance(fault.value, str) and len(fault.value) > LONGEST_JSON_TEXT and fault.node.types & {"array", "object"}:
        advice = f" Text is read as JSON only up to the limit of {LONGEST_JSON_TEXT:,} characters."
    return f"{subject} is not {wanted}.{advice or _meaning(fault.node)}"


def _meaning(node: Node) -> str:
    """The start of its own description, with a leading space, which tells a model what to look for in its task."""
    words = " ".join(str(node.written.get("description") or node.get("description") or "").split())
    sentence = cut(_SENTENCE_END.split(words, maxsplit=1)[0], _LONGEST_MEANING)
    return f" {sentence}" if sentence else ""


def _expected(node: Node) -> str:
    """What the schema asks for, such as `a date such as 2024-09-01`."""
    if node.description is None:
        node.description = _describe(node)
    return node.description


def _describe(node: Node) -> str:
    forms = [_one_of(node.options)] if node.options else []
    if node.get("enum") is not None or any("const" in each.keywords for each in node.always):
        return forms[0] if forms else "an allowed value (the schema allows none)"
    branches = [each for each in node.possible if each.own_types and not each.options] if not node.get("type") else []
    forms += [_form(each) for each in branches or ([] if forms else [node])]
    return ", or ".join(list(dict.fromkeys(forms))[:5])


def _form(node: Node) -> str:
    types = node.types - {"null"}
    or_null = ", or null" if types != node.types else ""
    if (name := node.get("format")) in FORMATS and types <= {"string"}:
        return "{} such as {}".format(*FORMATS[name]) + or_null
    if not types:
        return "null" if or_null else "a value"
    if pattern := node.get("pattern"):
        return f"{type_names(types)} that matches {cut(pattern, 200)}{or_null}"
    if types == {"boolean"}:
        return "a boolean (true or false)" + or_null
    if types <= {"integer", "number"} and not node.get("examples"):  # A model copies a number that was made up.
        return type_names(types) + or_null
    samples = [quote(sample) for sample in example_of(node) if sample not in ("text", {}, None)]
    sample = f" such as {samples[0]}" if samples and not samples[0].endswith("…") else ""
    if not sample and node.required:
        sample = f" with {_listing(node.required)}"
    return type_names(types) + sample + or_null


def _one_of(options: list[Any]) -> str:
    return quote(options[0]) if len(options) == 1 else f"one of {_listing(options)}"


def _listing(values: list[Any]) -> str:
    """Plain words go without quotes; anything that could be misread keeps them."""
    first, rest = values[: 5 * _MOST_LISTED], values[5 * _MOST_LISTED :]
    shown = list(dict.fromkeys(cut(value) if _is_word(value) else quote(value) for value in first))
    hidden = len(shown[_MOST_LISTED:]) + len(rest)
    more = f" and {hidden} more" if hidden else ""
    return ", ".join(shown[:_MOST_LISTED]) + more


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and value.replace("-", "_").isidentifier() and value not in ("true", "false", "null")
