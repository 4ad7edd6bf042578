"""Make a schema document ready to judge values, or say everything that is wrong with it."""

from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError, Validator

from callgate_registry.nearest import did_you_mean
from callgate_registry.schemas.dialects import DRAFT_7, DRAFT_2020, SUPPORTED, dialect_of, subschemas, translated
from callgate_registry.schemas.loose_patterns import MISREAD, respelt
from callgate_registry.schemas.nodes import Definitions, Document
from callgate_registry.schemas.patterns import LINEAR
from callgate_registry.schemas.values import Location, cut, quote
from callgate_registry.schemas.wording import TYPE_NAMES, type_names

_HINTS = {
    ("required", bool): 'List the required names in "required", beside "properties".',
    ("items", list): 'For a tuple, use "prefixItems".',
    ("exclusiveMinimum", bool): "Give the limit itself.",
    ("exclusiveMaximum", bool): "Give the limit itself.",
}


class SchemaError(Exception):
    """A schema cannot be used. Each fault is a location inside the schema and a message."""

    def __init__(self, faults: list[tuple[Location, str]]) -> None:
        super().__init__(" ".join(f"{'.'.join(map(str, at))}: {text}" if at else text for at, text in faults))
        self.faults = faults


def compile_schema(
    contents: dict[str, Any] | bool, *, lenient: bool = False, shared: Definitions | None = None
) -> Document:
    """It is `bounded` if a pattern needs backtracking. No validator is kept, since most tools are never called."""
    document = partial(Document, lenient=lenient, shared=shared)
    if not isinstance(contents, dict | bool):
        raise SchemaError([((), f"{quote(contents)} is not a schema. Give an object.")])
    if isinstance(contents, bool):
        return _compile(document(contents, draft7=False))
    if (dialect := dialect_of(contents)) is None:
        advice = f"Callgate reads {SUPPORTED}; the default is {DRAFT_2020}."
        raise SchemaError([(("$schema",), f"{quote(contents['$schema'])} is not a supported dialect. {advice}")])
    try:
        contents = translated(contents, dialect)
        if not MISREAD.search(repr(contents)):
            with suppress(SchemaError):
                return _compile(document(contents, is_draft7(contents)))
        return _compile(document(_with_patterns_respelt(contents), is_draft7(contents)))
    except RecursionError:
        raise SchemaError([((), "The schema cannot be read: it is nested too deeply.")]) from None


def _compile(document: Document) -> Document:
    contents = document.contents
    try:
        with suppress(ValidationError):
            document.validator(contents, pattern_options=LINEAR)
            return document
        document.validator(contents)
        return replace(document, bounded=True)
    except ValidationError as error:
        causes = (cause for each in _metaschema(document.draft7).iter_errors(contents) for cause in _causes(each))
        faults = [*dict.fromkeys(map(_explain, causes)), *_reference_faults(document)]
        raise SchemaError(faults or [_explain(error)]) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise SchemaError([((), f"The schema cannot be read: {cut(str(error), 200)}")]) from None


def is_draft7(contents: dict[str, Any] | bool) -> bool:
    """Or a dialect that is run as draft-07."""
    return (dialect := dialect_of(contents)) is not None and dialect.run_as == DRAFT_7


def _with_patterns_respelt(schema: dict[str, Any]) -> dict[str, Any]:
    schema = deepcopy(schema)
    for part in list(subschemas(schema)):
        if isinstance(part.get("pattern"), str):
            part["pattern"] = respelt(part["pattern"])
        if isinstance(named := part.get("patternProperties"), dict):
            strict: dict[str, Any] = {}
            for pattern, member in named.items():
                key = respelt(str(pattern))
                strict[key] = {"allOf": [strict[key], member]} if key in strict else member
            part["patternProperties"] = strict
    return schema


@cache
def _metaschema(draft7: bool) -> Validator:
    return Document({}, draft7).validator({"$ref": DRAFT_7 if draft7 else DRAFT_2020})


def _causes(error: ValidationError) -> Iterator[ValidationError]:
    """Where a keyword has two forms, the errors of the form that the author was writing."""
    if not isinstance(error.kind, jsonschema_rs.ValidationErrorKind.AnyOf):
        yield error
        return
    for cause in max(error.kind.context, key=lambda form: max(len(each.instance_path) for each in form)):
        yield from _causes(cause)


def _explain(error: ValidationError) -> tuple[Location, str]:
    location, value, shown = tuple(error.instance_path), error.instance, quote(error.instance)
    match error.kind:
        case jsonschema_rs.ValidationErrorKind.Enum():  # the only enum of either metaschema lists the types
            advice = did_you_mean(value, TYPE_NAMES) if isinstance(value, str) else ""
            if value is None:
                advice = ' Write "null" in quotes.'
            return location, f"{shown} is not a type.{advice or ' Use one of ' + ', '.join(TYPE_NAMES) + '.'}"
        case jsonschema_rs.ValidationErrorKind.Type(types):
            wanted = "a schema" if set(types) == {"object", "boolean"} else type_names(types)
            hint = _HINTS.get((str(location[-1]), type(value)), "") if location else ""
            return location, f"{shown} is not {wanted}. {hint}".rstrip()
        case jsonschema_rs.ValidationErrorKind.Format("regex"):
            return location, f"{shown} is not a valid regular expression."
    return location, cut(error.message, 200) + "."


def _reference_faults(document: Document) -> Iterator[tuple[Location, str]]:
    for node in document.root.subtree():
        for keyword, reference in node.references.items():
            if document.resolve(reference, node.base) or "//json-schema.org/" in reference:
                continue
            if reference.startswith("#"):
                known = [f"#/{name}/{key}" for name in ("$defs", "definitions") for key in document.root.named(name)]
                problem = f"is not in this schema.{did_you_mean(reference, known)}"
            else:
                problem = "is outside this schema, and nothing is fetched. Copy it into $defs."
            yield (*node.location, keyword), f"{quote(reference)} {problem}"
