"""Imported schemas take what their servers take, and sharing definitions changes no verdict."""

import random

import jsonschema
import pytest

from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.schemas.sharing import SharedDefinitions


def of_format(name):
    return {"type": "object", "properties": {"at": {"type": "string", "format": name}}}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("time", text) for text in ("09:00:00", "09:00", "09:00:00.123", "09:00+01:00")),
        *(("date-time", f"2027-01-02{rest}") for rest in ("T09:00:00", "T09:00:00.5", "T09:00", "T09:00Z")),
    ],
)
def test_only_an_imported_schema_takes_the_looser_form_and_sends_it_unchanged(name, text):
    checked = Schema.imported(of_format(name)).check({"at": text})
    assert (checked.arguments, checked.violations) == ({"at": text}, [])
    assert Schema(of_format(name)).violations({"at": text})


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("time", text) for text in ("25:00", "9am", "900", "")),
        *(("date-time", text) for text in ("2027", "20270102", "2027-02-30T09:00:00", "tomorrow")),
        ("date", "2027-01-02T09:00:00"),
        *(("duration", text) for text in ("soon", "P")),
        ("uuid", "123"),
        *(("uri", text) for text in ("example.com", "https://a.example\\@b.example/", " https://a.example")),
        ("email", "nobody"),
        # Other spellings, which a rule on the value would miss.
        ("date", "2027-01-02T00:00:00"),
        *(("date-time", f"2027-01-02{rest}") for rest in ("", " 09:00:00", "_09:00:00Z")),
        ("duration", "01:30:00"),
        *(("uuid", form.format("123e4567-e89b-12d3-a456-426614174000")) for form in ("{{{}}}", "urn:uuid:{}")),
        ("uuid", "123e4567e89b12d3a456426614174000"),
        ("uri", "https://\uff45xample.com/"),
        ("email", "a@\uff45xample.com"),
    ],
)
def test_an_imported_schema_refuses_what_is_not_of_the_kind(name, text):
    assert [each.path for each in Schema.imported(of_format(name)).violations({"at": text})] == ["/at"]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("^[[:alpha:]]+$", "abc", "a]"),
        (r"^[[:upper:][:digit:]\_]+$", "A_1", "a"),
        ("^(?=a)[^[:space:]]+$", "a:", "a b"),
        ("^[:alpha:]+$", "ha:", "b"),
        (r"^[\ud800-\udbff][\udc00-\udfff]$", "😀", "a"),
        (r"^(?:a|\ud83d[\ude00-\ude4f])+$", "a😀", "🚀"),
        (r"^(?=.)[\ud83c\ud83d]\ude00$", "😀", "😁"),
    ],
)
def test_posix_classes_and_surrogate_pairs_mean_what_their_authors_meant(pattern, good, bad):
    schema = Schema({"pattern": pattern})
    assert not schema.violations(good) and schema.violations(bad)


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


TREE = {
    "Id": {"type": "integer", "minimum": 0},
    "Tree": {
        "type": "object",
        "properties": {
            "a": {"oneOf": [ref("Id"), ref("Tree"), {"type": "array", "items": ref("Tree"), "uniqueItems": True}]},
            "b": {"not": ref("Id"), "default": {"$ref": "data"}},
            "$ref": ref("Id"),
        },
    },
}


def random_value(rng, depth=3):
    if depth and (kind := rng.random()) < 0.7:
        if kind < 0.15:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
        return {key: random_value(rng, depth - 1) for key in rng.sample(["a", "b", "$ref"], rng.randrange(3))}
    return rng.choice([1, -1, "x", None, 10**30])


@pytest.mark.parametrize(
    "root",
    [
        ref("Tree"),
        {"allOf": [ref("Tree")], "unevaluatedProperties": False},
        ref("Tree") | {"propertyNames": {"pattern": "^(?!b)"}},
    ],
)
def test_shared_definitions_give_another_validators_verdicts_and_the_same_words(root):
    document, rng, verdicts = root | {"$defs": TREE}, random.Random(1), set()
    shared, whole = Schema(document, shared=SharedDefinitions()), Schema(document)
    for value in (random_value(rng) for _ in range(300)):
        verdicts.add(valid := jsonschema.Draft202012Validator(document).is_valid(value))
        assert (not shared.violations(value)) == valid
        assert shared.violations(value) == whole.violations(value)
    assert verdicts == {True, False}


def test_schemas_share_the_nodes_of_a_definition():
    shared = SharedDefinitions()
    first, second = (Schema({"properties": {key: ref("Tree")}, "$defs": TREE}, shared=shared) for key in "xy")
    assert first.shape.member("x").nodes[-1] is second.shape.member("y").nodes[-1]
    assert second.check({"y": {"$ref": "5"}}).arguments == {"y": {"$ref": 5}}


def test_a_base_that_lists_its_heirs_does_not_loop():
    definitions = {"Pet": {"anyOf": [ref("Cat")]}, "Cat": {"allOf": [ref("Pet")], "required": ["lives"]}}
    schema = Schema(ref("Pet") | {"$defs": definitions}, shared=SharedDefinitions())
    assert not schema.violations({"lives": 9}) and schema.violations({})


def test_a_faulty_definition_costs_only_the_schemas_that_reach_it():
    shared = SharedDefinitions()
    with pytest.raises(SchemaError, match="is not a type"):
        Schema(ref("Bad") | {"$defs": TREE | {"Bad": {"type": "text"}}}, shared=shared)
    assert not Schema(ref("Tree") | {"$defs": TREE}, shared=shared).violations({"a": 1})


def test_a_value_too_deep_to_follow_is_refused_even_under_not():
    value = {}
    for _ in range(600):
        value = {"a": value}
    [violation] = Schema({"not": ref("Tree"), "$defs": TREE}, shared=SharedDefinitions()).violations(value)
    assert "cannot be checked" in violation.message
