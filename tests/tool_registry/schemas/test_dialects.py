"""Older dialects against the `jsonschema` package, and loose patterns against JavaScript."""

import json
import random
import subprocess

import jsonschema
import pytest

from callgate_registry.incoming import shape_of
from callgate_registry.schemas import Schema, SchemaError
from callgate_registry.schemas.loose_patterns import respelt
from tests.support.needs import program
from tests.tool_registry.schemas.test_public_data import suite

DRAFT_4 = "http://json-schema.org/draft-04/schema#"
DRAFT_6 = "http://json-schema.org/draft-06/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"
# The oracle checks no formats and has other patterns, and 2019-09 keeps `dependencies` only as a courtesy.
UNLIKE = ('"format"', r"\\p{", '"dependencies"', '$ref": "http', '"$anchor"', '"$dynamic', '"$id"', "unevaluatedP")
TREE = {"$id": "tree", "$recursiveAnchor": True, "properties": {"next": {"$recursiveRef": "#"}}}


@pytest.mark.parametrize(
    ("dialect", "source"),
    [(DRAFT_4, "draft7"), (DRAFT_6, "draft7"), (DRAFT_2019, "draft7"), (DRAFT_2019, "draft2020-12")],
)
def test_the_official_cases_under_an_older_dialect_get_that_dialects_verdicts(dialect, source):
    count, oracle = 0, jsonschema.validators.validator_for({"$schema": dialect})
    for name, written, cases in suite(source):
        text = json.dumps(written)
        if not isinstance(written, dict) or any(word in text for word in UNLIKE):
            continue
        # It crashes on the first of these, and reads the second as 2020-12 does.
        if "unevaluatedItems" in text and ('"items": true' in text or '"contains"' in text):
            continue
        document = written | {"$schema": dialect}
        if not oracle(oracle.META_SCHEMA).is_valid(document):
            continue
        schema = Schema(document)
        for case in cases:
            if type(case["data"]) is not float:  # Draft-04 alone tells 1.0 from 1, and the gateway sends 1.
                assert (not schema.violations(case["data"])) == oracle(document).is_valid(case["data"]), (name, case)
                count += 1
    assert count > 450


@pytest.mark.parametrize(
    ("dialect", "document", "good", "bad"),
    [
        (DRAFT_4, {"minimum": 0, "exclusiveMinimum": True}, 1, 0),
        (DRAFT_4, {"maximum": 5, "exclusiveMaximum": False}, 5, 6),
        (DRAFT_4, {"items": {"$ref": "#n"}, "definitions": {"n": {"id": "#n", "type": "null"}}}, [None], [1]),
        (DRAFT_4, {"properties": {"id": {"type": "null"}, "const": {"type": "null"}}}, {"id": None}, {"const": 1}),
        (DRAFT_4, {"items": {"$ref": "#/x/n"}, "x": {"n": {"minimum": 0, "exclusiveMinimum": True}}}, [1], [0]),
        (DRAFT_2019, {"items": [{"type": "null"}], "additionalItems": {"$ref": "#/items/0"}}, [None] * 2, [None, 1]),
        (DRAFT_2019, {"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (DRAFT_2019, {"contains": {"const": 1}, "unevaluatedItems": {"const": 2}, "items": [{}]}, [1, 2], [1, 1]),
        (DRAFT_2019, {"type": "array", "items": {"$recursiveRef": "#"}}, [[]], [[1]]),
        (
            DRAFT_2019,
            {
                "$id": "https://a.test/",
                "$recursiveAnchor": True,
                "$ref": "tree",
                "required": ["n"],
                "$defs": {"t": TREE},
            },
            {"n": 1, "next": {"n": 1}},
            {"n": 1, "next": {}},
        ),
        ("http://json-schema.org/schema#", {"items": [{"type": "null"}]}, [None, 1], [1]),
    ],
)
def test_a_dialects_own_keywords_hold(dialect, document, good, bad):
    schema = Schema({"$schema": dialect, **document})
    assert (schema.violations(good), bool(schema.violations(bad))) == ([], True)
    assert schema.document == {"$schema": dialect, **document}


def test_a_request_to_the_proxy_is_read_by_the_schemas_dialect():
    shape = shape_of(Schema({"$schema": DRAFT_2019, "items": [{"type": "integer"}]}))
    assert shape.member(0).types == {"integer"}


def test_only_an_imported_schema_may_mix_in_older_forms():
    document = {"items": [{"minimum": 0, "exclusiveMinimum": True}]}
    assert [bool(Schema.imported(document).violations([n])) for n in (0, 1)] == [True, False]
    with pytest.raises(SchemaError):
        Schema(document)
    with pytest.raises(SchemaError, match="not a type"):
        Schema.imported({"type": "strin"})


def test_a_loose_pattern_checks_values_and_keys():
    schema = Schema(
        {"patternProperties": {r"^[\w-.]+$": {"pattern": r"^(?!x)[\w-.]+$"}}, "additionalProperties": False}
    )
    verdicts = [not schema.violations(value) for value in ({"a-.": "b-."}, {"a b": "c"}, {"a": "b c"}, {"a": "x"})]
    assert verdicts == [True, False, False, False]


def test_loose_patterns_match_what_they_match_in_javascript():
    pieces = r"a b - . , 1 { } {1} {,2} ] \e \- \_ \é \< \8 \7 \01 \c \xg \u1 \k (a)\1 + |"
    pieces += r" [\w-.] [a-\d] [\s-_] [^\d-a] [\e-g] [\1] [.-1]"
    draw = random.Random(1)
    patterns = ["^" + "".join(draw.choices(pieces.split(), k=draw.randint(1, 3))) + "$" for _ in range(1500)]
    patterns = [pattern for pattern in patterns if respelt(pattern) != pattern]
    singles = [*"ab-.,1{}]e_é<8\x01f k", "", "\\c", "xg", "u1", "{,2}"]
    texts = [*singles, *(one + other for one in singles for other in singles[:12])]
    script = """const [patterns, texts] = JSON.parse(require("fs").readFileSync(0, "utf8"));
        const run = (p) => { try { return texts.filter((t) => new RegExp(p).test(t)) } catch { return null } };
        console.log(JSON.stringify(patterns.map(run)))"""
    output = subprocess.check_output([program("node"), "-e", script], input=json.dumps([patterns, texts]).encode())
    expected = {pattern: found for pattern, found in zip(patterns, json.loads(output), strict=True) if found}
    for pattern, found in expected.items():
        accepts = Schema({"pattern": pattern}).shape.nodes[0].accepts
        assert list(filter(accepts, texts)) == found, pattern
    assert len(expected) > 200


def test_a_servers_slips_that_have_one_meaning_keep_it():
    inner = {"type": "object", "required": True, "properties": {"id": {"required": True}, "tag": {"required": False}}}
    loose = {"description": None, "examples": "x", "properties": [], "default": None}
    schema = Schema.imported({"properties": {"order": inner, "required": loose}, "required": ["n", "n"]})
    values = [{"n": 1, "order": {"id": 1}}, {"n": 1, "order": {}}, {"n": 1}, {"order": {"id": 1}}]
    assert [not schema.violations(value) for value in values] == [True, False, False, False]
    assert schema.document["properties"]["required"] == {"examples": ["x"], "properties": {}, "default": None}
