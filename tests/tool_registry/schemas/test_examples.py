import pytest

from callgate_registry.schemas import Schema


def needing(schema):
    return Schema({"type": "object", "properties": {"a": schema}, "required": ["a"]})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "string", "format": "date"}, "2024-09-01"),
        ({"type": "string", "description": "An airport, such as 'SFO'."}, "SFO"),
        ({"type": "integer", "minimum": 11, "multipleOf": 5}, 15),
        ({"type": "integer", "default": "wrong"}, 1),
        ({"type": "array", "items": {"enum": ["x", "y"]}, "minItems": 2, "uniqueItems": True}, ["x", "y"]),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, None),
        ({"type": "array", "items": {"$ref": "#"}}, []),
    ],
)
def test_an_example_is_made_from_the_schema(schema, value):
    assert needing(schema).example() == {"a": value}


@pytest.mark.parametrize("schema", [False, {"$ref": "#", "type": "object"}, {"type": "string", "pattern": "^(zq|qz)$"}])
def test_there_is_no_example_rather_than_a_wrong_one(schema):
    assert needing(schema).example() is None
