"""One operation in the terms of OpenAPI 3, whichever version it was written in."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from callgate_registry.incoming import is_json, media_type
from callgate_registry.openapi.bodies import FORM, MULTIPART
from callgate_registry.openapi.document import Document, Encoding, Media, Parameter, Payload, Unsupported
from callgate_registry.schemas.values import quote

_COLLECTION_STYLES = {"ssv": "spaceDelimited", "tsv": "tabDelimited", "pipes": "pipeDelimited"}
_NOT_SCHEMA = ("name", "in", "required", "allowEmptyValue")


@dataclass
class Operation:
    parameters: list[Parameter]
    body: Payload | None
    answers: dict[str, list[Any]]  # For each JSON media type, the schemas of the successful responses.


def read_operation(document: Document, item: dict[str, Any], written: dict[str, Any]) -> Operation:
    declared: dict[tuple[str, str], tuple[Parameter, dict[str, Any]]] = {}
    for level in (item, written):
        for entry in document.read(level.get("parameters") or [], list[Any], "its list of parameters"):
            parameter = document.read(entry, Parameter, "a parameter")
            name = parameter.name.lower() if parameter.place == "header" else parameter.name
            declared[parameter.place, name] = parameter, document.follow(entry)
    parameters = [parameter for parameter, _ in declared.values()]
    if document.version == "2.0":
        for parameter, entry in declared.values():
            _upgrade_parameter(parameter, entry)
        body = _upgrade_body(parameters, _media_types(document, written, "consumes"))
        parameters = [parameter for parameter in parameters if parameter.place not in ("body", "formData")]
    else:
        body = document.read(written["requestBody"], Payload, "its body") if written.get("requestBody") else None
    answers: dict[str, list[Any]] = {}
    with suppress(Unsupported):  # Responses are advice, so a fault in them costs no tool.
        answers = _answers(document, written)
    return Operation(parameters, body if body and body.content else None, answers)


def _media_types(document: Document, written: dict[str, Any], key: str) -> list[str]:
    return document.read(written.get(key) or document.root.get(key) or ["application/json"], list[str], key)


def _upgrade_parameter(parameter: Parameter, entry: dict[str, Any]) -> None:
    if parameter.schema is None:
        parameter.schema = {key: value for key, value in entry.items() if key not in _NOT_SCHEMA}
    collection = str(entry.get("collectionFormat", "csv"))
    if collection not in ("csv", "multi", *_COLLECTION_STYLES):
        raise Unsupported(f"{parameter.name} has the unknown collectionFormat {quote(collection)}")
    parameter.style, parameter.explode = _COLLECTION_STYLES.get(collection), collection == "multi"


def _upgrade_body(parameters: list[Parameter], consumes: list[str]) -> Payload | None:
    for body in parameters:
        if body.place == "body":
            return Payload(dict.fromkeys(consumes, Media(body.schema)), body.description, body.required)
    fields = [parameter for parameter in parameters if parameter.place == "formData"]
    if not fields:
        return None
    required = [field.name for field in fields if field.required]
    schema = {"type": "object", "properties": {field.name: field.schema for field in fields}, "required": required}
    media = Media(schema, {field.name: Encoding("", field.style, field.explode) for field in fields})
    has_file = any(isinstance(field.schema, dict) and field.schema.get("type") == "file" for field in fields)
    forms = [name for name in consumes if media_type(name) in (FORM, MULTIPART)] or [FORM]
    return Payload(dict.fromkeys([MULTIPART] if has_file else forms, media), required=bool(required))


def _answers(document: Document, written: dict[str, Any]) -> dict[str, list[Any]]:
    answers: dict[str, list[Any]] = {}
    for status, entry in document.read(written.get("responses") or {}, dict[str, Any], "its responses").items():
        if not status.startswith("2"):
            continue
        content = document.read(entry, Payload, "a response").content
        if document.version == "2.0":
            media = document.read(entry, Media, "a response")
            content = dict.fromkeys(_media_types(document, written, "produces"), media)
        for name, offered in content.items():
            if is_json(name) and offered and offered.schema is not None:
                answers.setdefault(name, []).append(offered.schema)
    return answers
