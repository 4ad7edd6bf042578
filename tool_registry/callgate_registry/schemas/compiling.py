"""Turn a schema document into a validator, or say everything that is wrong with it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import jsonschema_rs
from jsonschema_rs import ValidationError, Validator

from callgate_registry.nearest import did_you_mean
from callgate_registry.schemas.nodes import Document
from callgate_registry.schemas.patterns import LINEAR
from callgate_registry.schemas.values import Location, cut, quote
from callgate_registry.schemas.wording import type_names

_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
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


@dataclass(frozen=True)
class _Dialect:
    metaschema: str
    validator: type[Validator]


_DRAFT_2020 = _Dialect("https://json-schema.org/draft/2020-12/schema", jsonschema_rs.Draft202012Validator)
_DRAFT_7 = _Dialect("http://json-schema.org/draft-07/schema#", jsonschema_rs.Draft7Validator)
_DIALECTS = {"json-schema.org/draft/2020-12/schema": _DRAFT_2020, "json-schema.org/draft-07/schema": _DRAFT_7}


def compile_schema(contents: dict[str, Any] | bool) -> tuple[Validator | None, Document]:
    """There is no validator if a pattern needs backtracking: then only the document's bounded verdicts are safe."""
    if not isinstance(contents, dict | bool):
        raise SchemaError([((), f"{quote(contents)} is not a schema. Give an object.")])
    dialect = _dialect_of(contents)
    document = Document(contents, draft7=dialect is _DRAFT_7)
    try:
        with suppress(ValidationError):
            return dialect.validator(contents, offline=True, validate_formats=True, pattern_options=LINEAR), document
        dialect.validator(contents, offline=True, validate_formats=True)
        return None, Document(contents, draft7=document.draft7, bounded=True)
    except ValidationError as error:
        faults = list(dict.fromkeys(_metaschema_faults(contents, dialect)))
        faults += _reference_faults(document)
        raise SchemaError(faults or [_explain(error)]) from None
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise SchemaError([((), f"The schema cannot be read: {cut(str(error), 200)}")]) from None


def _dialect_of(contents: dict[str, Any] | bool) -> _Dialect:
    if isinstance(contents, bool) or "$schema" not in contents:
        return _DRAFT_2020
    named = contents["$schema"]
    if dialect := _DIALECTS.get(str(named).removeprefix("http://").removeprefix("https://").removesuffix("#")):
        return dialect
    advice = f"Use {_DRAFT_2020.metaschema} (the default) or {_DRAFT_7.metaschema}."
    raise SchemaError([(("$schema",), f"{quote(named)} is not a supported dialect. {advice}")])


@cache
def _metaschema(dialect: _Dialect) -> Validator:
    return dialect.validator({"$ref": dialect.metaschema}, offline=True, validate_formats=True)


def _metaschema_faults(contents: dict[str, Any] | bool, dialect: _Dialect) -> Iterator[tuple[Location, str]]:
    for error in _metaschema(dialect).iter_errors(contents):
        yield from map(_explain, _causes(error))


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
            advice = did_you_mean(value, _TYPES) if isinstance(value, str) else ""
            if value is None:
                advice = ' Write "null" in quotes.'
            return location, f"{shown} is not a type.{advice or ' Use one of ' + ', '.join(_TYPES) + '.'}"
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
