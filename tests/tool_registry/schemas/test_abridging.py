"""What is published of a generated schema is bounded, and what is checked is not."""

import json

import jsonschema

from callgate_registry.definition import Effect
from callgate_registry.exports import export
from callgate_registry.schemas import Schema
from callgate_registry.schemas.abridging import MAX_DEFINITION_BYTES
from callgate_registry.schemas.sharing import SharedDefinitions
from callgate_registry.tool import Tool


def chain(length, words=0, options=1):
    def link(n):
        following = {"$ref": f"#/$defs/L{(n + 1) % length}"}
        properties = {
            "next": {"oneOf": [following, {"type": "null"}]},
            "description": {"enum": [f"option-{each}" for each in range(options)]},
        }
        return {"type": "object", "description": "word " * words, "properties": properties}

    document = {"properties": {"next": {"$ref": "#/$defs/L0"}}, "$defs": {f"L{n}": link(n) for n in range(length)}}
    return Tool("chain", "api", None, Effect.READ, Schema(document, shared=SharedDefinitions()))


def nested(depth, last):
    return {"next": nested(depth - 1, last)} if depth else last


def test_a_small_schema_is_published_as_it_is():
    tool = chain(3, words=10)
    assert tool.published_schema == tool.schema.document | {"type": "object"}


def test_the_furthest_descriptions_go_first_and_every_rule_stays():
    published = chain(20, words=1000).published_schema
    assert len(json.dumps(published)) < 1.1 * MAX_DEFINITION_BYTES
    assert "description" in published["$defs"]["L0"] and "description" not in published["$defs"]["L19"]
    assert not jsonschema.Draft202012Validator(published).is_valid(nested(20, {"description": "other"}))


def test_what_is_left_open_refuses_nothing_valid_and_is_still_checked():
    tool = chain(20, options=500)
    assert len(json.dumps(tool.published_schema)) < 1.2 * MAX_DEFINITION_BYTES
    for depth in range(2, 20):
        jsonschema.validate(nested(depth, None), tool.published_schema)
    assert tool.check(nested(19, {"description": "other"})).violations
    assert export(tool, "openai-strict")["function"]["strict"] is False
