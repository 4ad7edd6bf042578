import copy
import json

import pytest

from callgate_registry.schemas import Schema, Violation

INTEGER = {"type": "integer"}
STRING = {"type": "string"}
NUMBER = {"type": "number"}
STRINGS = {"type": "array", "items": STRING}
REGION = {"enum": ["east", "west", "south", "north"]}
PETS = {
    "oneOf": [
        {"type": "object", "properties": {"kind": {"const": "cat"}, "lives": INTEGER}, "required": ["kind", "lives"]},
        {"type": "object", "properties": {"kind": {"const": "dog"}, "breed": STRING}, "required": ["kind", "breed"]},
    ]
}


def tool(required=(), **properties):
    return Schema({"type": "object", "properties": properties, "required": list(required)})


def said(checked):
    return {violation.path: violation.message for violation in checked.violations}


@pytest.mark.parametrize(
    ("schema", "given", "sent"),
    [
        ({"anyOf": [STRINGS, {"type": "null"}]}, '["red"]', ["red"]),
        ({"type": ["array", "null"], "items": STRING}, '["red"]', ["red"]),
        (INTEGER, "25", 25),
        (INTEGER, 25.0, 25),
        (INTEGER, "25.0", 25),
        (NUMBER, "-2.50", -2.5),
        ({"type": "boolean"}, "true", True),
        ({"type": "boolean"}, "False", False),
        (REGION, "EAST", "east"),
        ({"anyOf": [{"const": "east"}, {"const": "west"}]}, "EAST", "east"),
        ({"anyOf": [{"const": "all"}, INTEGER]}, "3", 3),
        ({"enum": [1, 2]}, "2", 2),
        (STRING, 26, "26"),
        ({"type": "array", "items": INTEGER}, '["1", 2.0]', [1, 2]),
        (PETS, {"kind": "CAT", "lives": "9"}, {"kind": "cat", "lives": 9}),
    ],
)
def test_a_value_with_one_lossless_reading_is_repaired_with_a_note(schema, given, sent):
    arguments = {"field": given}
    before = json.dumps(arguments)
    checked = tool(field=schema).check(arguments)
    assert json.dumps(checked.arguments) == json.dumps({"field": sent})
    assert checked.repaired and not checked.violations
    assert checked.notes and all(note.startswith("field") for note in checked.notes)
    assert json.dumps(arguments) == before


@pytest.mark.parametrize(
    ("schema", "given", "named"),
    [
        *((INTEGER, text, "an integer") for text in ("25kg", "2.5", "007", "1e3", " 25", "-0", "1" * 25, "1_0", True)),
        (NUMBER, "0.1234567890123456789012345", "a number"),
        (NUMBER, "NaN", "a number"),
        (STRING, 1.10, "a string"),
        (STRING, True, "a string"),
        ({"type": "boolean"}, "yes", "a boolean"),
        ({"enum": ["east", "East"]}, "EAST", "one of east, East"),
        ({"type": "string", "format": "date"}, "yesterday", "a date such as 2024-09-01"),
        ({"type": "object"}, '{"a": 1, "a": 2}', "an object"),
        *(
            ({"type": "array"}, text, "a list")
            for text in ('["red"', "[NaN]", "[1e999]", "[0.12345678901234567890123]", '["\\ud800"]')
        ),
        pytest.param({"type": "array"}, "[" * 64 + "]" * 64, "a list", id="too-deep"),
        pytest.param({"type": "array"}, "[" * 100_000 + "]" * 100_000, "a list", id="far-too-deep"),
    ],
)
def test_a_value_that_would_need_a_guess_is_refused_with_its_field_and_type(schema, given, named):
    arguments = {"field": given}
    checked = tool(field=schema).check(arguments)
    assert checked.arguments is arguments and not checked.repaired
    assert f"is not {named}" in said(checked)["/field"]
    assert len(said(checked)["/field"]) < 160


@pytest.mark.parametrize(
    ("schema", "given", "suggested"),
    [(STRINGS, "Paris,Rome", ["Paris", "Rome"]), (STRINGS, "Paris", ["Paris"]), (REGION, "est", "east")],
)
def test_a_guess_is_suggested_and_not_sent(schema, given, suggested):
    checked = tool(field=schema).check({"field": given, "other": 1})
    assert checked.violations and checked.arguments["field"] == given
    assert checked.suggestion == {"field": suggested, "other": 1}


def test_with_repair_off_the_repair_is_only_suggested():
    checked = tool(limit=INTEGER).check({"limit": "5"}, repair=False)
    assert (checked.arguments, checked.suggestion, checked.notes) == ({"limit": "5"}, {"limit": 5}, [])
    assert list(said(checked)) == ["/limit"]


def test_null_is_dropped_only_where_it_is_optional_and_not_allowed():
    schema = tool(["id"], id=STRING, plain=STRING, nullable={"type": ["string", "null"]})
    checked = schema.check({"id": "a", "plain": None, "nullable": None})
    assert checked.arguments == {"id": "a", "nullable": None} and not checked.violations
    assert said(schema.check({"id": None})) == {"/id": "null is not a string."}


def test_valid_arguments_arrive_as_the_same_object():
    arguments = {"big": 10**29 + 1, "name": "Zoë", "code": "25", "ratio": 25.0, "rounded": 1e30}
    name = {"type": "string", "pattern": r"^\p{L}+$"}
    checked = tool(big=INTEGER, name=name, code=STRING, ratio=NUMBER, rounded=INTEGER).check(arguments)
    assert checked.arguments is arguments
    assert (checked.notes, checked.violations, checked.repaired) == ([], [], False)


def test_a_near_miss_is_sent_with_a_note():
    checked = tool(limit=INTEGER).check({"limt": 5, "unrelated": 1})
    assert checked.arguments == {"limt": 5, "unrelated": 1} and not checked.violations
    assert checked.notes == ['limt: not a known name, so the tool may ignore it. Did you mean "limit"?']


def test_an_unknown_name_is_refused_where_extra_keys_are_not_allowed():
    checked = Schema({"properties": {"limit": INTEGER}, "additionalProperties": False}).check({"limt": "5"})
    assert said(checked) == {"/limt": '"limt" is not a known name. Did you mean "limit"?'}
    assert (checked.suggestion, checked.notes) == ({"limit": 5}, [])


@pytest.mark.parametrize("repair", [True, False])
@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        ({"path": "a", "Path": "b"}, "/Path"),
        ({"PATH": "b"}, "/PATH"),
        ({"file\u017f": []}, "/file\u017f"),
        ({"files": [{"files": [{"Path": "b"}]}]}, "/files/0/files/0/Path"),
    ],
)
def test_a_key_that_differs_only_by_case_is_refused_at_any_depth(arguments, path, repair):
    schema = tool(path=STRING, files={"anyOf": [{"type": "array", "items": {"$ref": "#"}}, {"type": "null"}]})
    assert "differs only by case" in said(schema.check(arguments, repair=repair))[path]


def test_a_key_that_differs_by_case_is_found_inside_repaired_json_text():
    schema = tool(file={"type": "object", "properties": {"path": STRING}})
    assert list(said(schema.check({"file": '{"Path": "b"}'}))) == ["/file/Path"]


def test_every_violation_is_reported_at_once():
    schema = tool(["date", "region"], date={"type": "string", "format": "date"}, region=REGION, limit=INTEGER)
    checked = schema.check({"region": "est", "limit": "5"})
    assert checked.violations == [
        Violation("/region", '"est" is not one of east, west, south, north. Did you mean "east"?'),
        Violation("/date", "Required: a date such as 2024-09-01."),
    ]
    assert (checked.notes, checked.suggestion) == (['limit: read "5" as 5'], None)


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        (PETS, {"kind": "dog", "lives": 9}, {"/breed": "Required: a string."}),
        (PETS, {"kind": "dogg"}, {"/kind": '"dogg" is not one of cat, dog. Did you mean "dog"?'}),
        ({"anyOf": [{"required": ["id"]}, {"required": ["name"]}]}, {}, {"": "Required: id, or name."}),
        (
            {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            {"a": 1, "b": 1},
            {"": "Give only one of these: a, or b."},
        ),
        ({"anyOf": [STRING, {"minimum": 3}]}, 2, {"": "2 is too small: the minimum is 3."}),
        ({"dependentRequired": {"a": ["b/c"]}}, {"a": 1}, {"/b~1c": "Required with a: any value."}),
        ({"unevaluatedProperties": False}, {"a": 1}, {"/a": '"a" is not a known name. Leave it out.'}),
        (STRING, "\ud800", {"": "The value cannot be checked: it is not plain JSON."}),
    ],
)
def test_violations_name_the_cause(schema, value, expected):
    assert {each.path: each.message for each in Schema(schema).violations(value)} == expected


def test_violations_and_notes_are_capped():
    schema = tool(ids={"type": "array", "items": INTEGER})
    assert schema.check({"ids": ["x"] * 25}).violations[20:] == [Violation("", "And 5 more, not shown.")]
    assert schema.check({"ids": ["1"] * 25}).notes[20:] == ["and 5 more, not shown"]
    assert "limit of 9,000 wrong values" in schema.check({"ids": ["x"] * 100_000}).violations[20].message


def test_a_fault_deep_in_a_recursive_union_is_found():
    forms = [{"type": "object", "properties": {"of": {"$ref": "#"}, "op": {"const": op}}} for op in ("not", "all")]
    value = {"of": 1}
    for _ in range(63):
        value = {"op": "not", "of": value}
    before = copy.deepcopy(value)
    assert list(said(Schema({"anyOf": forms}).check(value))) == ["/of" * 64]
    assert value == before


BODY = {"type": "object", "properties": {"mode": REGION, "level": INTEGER, "pin": STRING | {"writeOnly": True}}}


def test_fields_of_the_missing_required_object_are_moved_into_it():
    schema, given = tool(["body"], body=BODY, id=STRING), {"id": "a", "mode": "east", "level": "2"}
    sent = {"id": "a", "body": {"mode": "east", "level": 2}}

    checked = schema.check(given)
    assert (checked.arguments, checked.violations, checked.repaired) == (sent, [], True)
    assert checked.notes == ["body: moved mode, level into this object", 'body.level: read "2" as 2']
    assert given == {"id": "a", "mode": "east", "level": "2"}

    refused = schema.check(given, repair=False)
    assert (refused.arguments, list(said(refused)), refused.suggestion) == (given, ["/body"], sent)


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        (tool(["body"], body=BODY), {"mode": "east", "colour": "red"}),
        (tool(["body"], body=BODY, filter=BODY), {"mode": "east"}),
        (tool(["body"], body=BODY, mode=REGION), {"mode": "east"}),
        (tool(["body", "id"], body=BODY), {"body": {"level": 1}, "mode": "east"}),
        (tool(["id"], body=BODY), {"mode": "east"}),
        (tool(["body"], body=BODY), {}),
        (tool(["body"], body=BODY, mode=REGION), {"mode": "east", "level": 1}),
        (tool(["body"], body=BODY, Mode=REGION), {"mode": "east", "level": 1}),
        (Schema({"properties": {"body": BODY}, "required": ["body"], "additionalProperties": REGION}), {"pin": "east"}),
        (Schema({"properties": {"body": BODY}, "required": ["body"], "additionalProperties": STRING}), {"pin": "1"}),
    ],
)
def test_fields_that_could_belong_elsewhere_are_not_moved(schema, given):
    checked = schema.check(given)
    assert checked.violations and checked.arguments is given


def test_a_secret_is_known_before_it_is_moved_into_its_object():
    assert tool(["body"], body=BODY).secret_locations({"pin": "4711", "level": 1}) == [("pin",)]
    assert tool(["body"], body=BODY | {"writeOnly": True}).secret_locations({"level": 1}) == [("level",)]


@pytest.mark.parametrize(
    ("schema", "given", "message"),
    [
        (INTEGER, {}, "Required: an integer."),
        (INTEGER | {"examples": [7]}, {}, "Required: an integer such as 7."),
        (INTEGER | {"description": "The user's\n id. It is unique."}, {}, "Required: an integer. The user's id."),
        (NUMBER | {"description": "In kg, e.g. Two"}, {"n": "x"}, '"x" is not a number. In kg, e.g. Two'),
        (STRING | {"description": "a" * 500}, {}, f"Required: a string. {'a' * 160}…"),
    ],
)
def test_a_violation_gives_the_start_of_the_description_and_no_made_up_number(schema, given, message):
    assert said(tool(["n"], n=schema).check(given)) == {"/n": message}
