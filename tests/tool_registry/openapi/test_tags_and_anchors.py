"""Discriminators, anchors, and descriptions that are references."""

import json

import pytest

from callgate_registry.openapi.dialect import Converter
from callgate_registry.openapi.document import BadDocument, Document, parse
from callgate_registry.openapi.references import Folder
from tests.support.openapi import INTEGER, STRING, body, document, operation, parameter, record, ref, start_with

__all__ = ["start_with"]

ACTIONS = {"Assign": record(["type", "id"], type=STRING, id=INTEGER), "Free": record(["type"], type=STRING)}


def posting(schema, **schemas):
    return document({"/x": {"post": operation(body=body(schema))}}, "3.1.0", schemas=schemas)


@pytest.mark.parametrize(
    ("keyword", "mapping", "assign", "free"),
    [
        ("oneOf", {"assign": "#/components/schemas/Assign", "free": "Free"}, "assign", "free"),
        ("anyOf", {"assign": "Assign", "gone": "#/nowhere"}, "assign", "Free"),
        ("oneOf", {}, "Assign", "Free"),
    ],
)
async def test_a_tag_picks_its_branch(start_with, keyword, mapping, assign, free):
    union = {keyword: [ref("Assign"), ref("Free")], "discriminator": {"propertyName": "type", "mapping": mapping}}
    gateway = await start_with(posting(union, **ACTIONS))
    assert await gateway.outcome("op", {"body": {"type": assign}}) == "invalid_arguments"
    assert await gateway.outcome("op", {"body": {"type": assign, "id": 1}}) == "success"
    assert await gateway.outcome("op", {"body": {"type": free}}) == "success"


def test_a_mapping_is_relative_to_its_own_file():
    tagging = {"propertyName": "type", "mapping": {"assign": "#/Assign", "free": "./all.json#/Free"}}
    file = ACTIONS | {"Any": {"oneOf": [{"$ref": "#/Assign"}, {"$ref": "#/Free"}], "discriminator": tagging}}
    folder = Folder("file:///api/main.json", {"models/all.json": json.dumps(file).encode()}.__getitem__)
    converter = Converter(Document(document({}), folder), leave_out="readOnly")
    schema = converter.compile(converter.standalone(converter.convert({"$ref": "models/all.json#/Any"})))
    assert schema.violations({"type": "assign"})
    assert not schema.violations({"type": "assign", "id": 1}) + schema.violations({"type": "free"})


async def test_a_reference_to_an_anchor(start_with):
    gateway = await start_with(posting(record(id={"$ref": "#id"}), Id=INTEGER | {"$anchor": "id"}))
    assert await gateway.outcome("op", {"id": 1}) == "success"
    assert await gateway.outcome("op", {"id": "one"}) == "invalid_arguments"


async def test_a_description_that_is_not_read_costs_no_operation(start_with, tmp_path):
    (tmp_path / "about.md").write_text("# About")
    about = {"description": {"$ref": "about.md"}}
    get = operation(parameter("q", schema=STRING | about, **about), **about)
    gateway = await start_with(document({"/x": {"get": get}}))
    assert await gateway.outcome("op", {"q": "a"}) == "success"


def test_a_page_about_the_document_is_named_as_such():
    with pytest.raises(BadDocument, match="an HTML page"):
        parse(b"\n    <!DOCTYPE html>\n<html><title>Swagger UI</title></html>")
