import pytest

from callgate_registry.schemas import Schema

SECRETS = Schema(
    {
        "$defs": {"login": {"type": "object", "properties": {"password": {"type": "string", "format": "password"}}}},
        "properties": {
            "pin": {"type": "integer", "writeOnly": True, "maximum": 9999},
            "login": {"anyOf": [{"$ref": "#/$defs/login"}, {"type": "null"}]},
            "logins": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/login"}]}},
            "env": {"additionalProperties": {"writeOnly": True, "maxLength": 2}},
            "next": {"$ref": "#"},
        },
    }
)


@pytest.mark.parametrize(
    ("value", "location"),
    [
        ({"pin": 4821, "user": "a"}, ("pin",)),
        ({"pin": "4821"}, ("pin",)),
        ({"pin": "4821x"}, ("pin",)),
        ({"pin": 48210}, ("pin",)),
        ({"PIN": "4821"}, ("PIN",)),
        ({"login": {"password": 4821.5}}, ("login", "password")),
        ({"login": {"pasword": "4821"}}, ("login", "pasword")),
        ({"login": '{"password": "4821"}'}, ("login",)),
        ({"login": '{"password": "4821'}, ("login",)),
        ({"login": [{"password": "4821"}]}, ("login",)),
        ({"logins": [{}, {"password": "4821"}]}, ("logins", 1, "password")),
        ({"env": {"TOKEN": "4821"}}, ("env", "TOKEN")),
        ({"next": {"next": {"pin": "4821"}}}, ("next", "next", "pin")),
    ],
)
def test_a_secret_is_located_and_never_quoted(value, location):
    assert SECRETS.secret_locations(value) == [location]
    for repair in (True, False):
        checked = SECRETS.check(value, repair=repair)
        assert "4821" not in f"{checked.notes} {checked.violations}"


def test_a_draft_7_secret_beside_a_reference_is_still_a_secret():
    document = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "definitions": {"text": {"type": "string"}},
        "properties": {"key": {"$ref": "#/definitions/text", "writeOnly": True}},
    }
    assert Schema(document).secret_locations({"key": "a", "other": "b"}) == [("key",)]


def test_an_argument_named_like_a_keyword_is_no_secret():
    assert Schema({"properties": {"writeOnly": True}}).secret_locations({"writeOnly": 1}) == []


def test_defaults_fill_the_objects_that_are_present():
    schema = Schema(
        {
            "$defs": {
                "size": {"default": 10},
                "page": {"type": "object", "properties": {"size": {"$ref": "#/$defs/size"}}},
            },
            "properties": {
                "force": {"default": False},
                "page": {"anyOf": [{"$ref": "#/$defs/page"}, {"type": "null"}]},
                "more": {"items": {"$ref": "#"}},
            },
        }
    )
    given = {"page": {}, "more": [{}]}
    assert schema.with_defaults(given) == {"force": False, "page": {"size": 10}, "more": [{"force": False}]}
    assert given == {"page": {}, "more": [{}]}
    complete = {"force": True, "page": None}
    assert schema.with_defaults(complete) is complete


def test_defaults_come_from_the_branch_that_is_met():
    forms = [{"properties": {"op": {"const": op}, "force": {"default": op == "purge"}}} for op in ("list", "purge")]
    assert Schema({"oneOf": forms}).with_defaults({"op": "purge"}) == {"op": "purge", "force": True}


def test_arguments_are_listed_through_references_and_combinators():
    schema = Schema(
        {
            "$defs": {"id": {"type": "integer"}, "base": {"properties": {"id": {"$ref": "#/$defs/id"}}}},
            "allOf": [{"$ref": "#/$defs/base"}, {"required": ["id"]}],
            "oneOf": [{"properties": {"a": True}, "required": ["a", "c"]}, {"required": ["b", "c"]}],
        }
    )
    assert schema.properties == {"id": {"type": "integer"}, "a": {}}
    assert schema.required == {"id", "c"}


def test_a_branch_that_is_not_met_gives_no_nested_default():
    forms = [
        {"properties": {"op": {"const": op}, "options": {"properties": {"force": {"default": op == "purge"}}}}}
        for op in ("list", "purge")
    ]
    assert Schema({"oneOf": forms}).with_defaults({"op": "purge", "options": {}})["options"] == {"force": True}
