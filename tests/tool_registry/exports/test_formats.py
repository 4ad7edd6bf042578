import json
import random

import pytest
from jsonschema import Draft202012Validator

from callgate_registry.exports import FORMATS, export
from callgate_registry.schemas import SchemaError
from callgate_registry.settings import CallSettings
from tests.support.catalogue import make_tool, real_tools
from tests.support.gateway import schema
from tests.support.needs import shared_data
from tests.support.provider_rules import RULES

TEXT, NUMBER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
ADDRESS = schema(["city"], city=TEXT, zip=TEXT)
CLOSED = {"additionalProperties": False}
TREE = schema(["name"], name=TEXT, children={"type": "array", "items": {"$ref": "#"}})

# A schema, valid arguments, and whether strict mode can state it.
CASES = {
    "a root oneOf": (
        {"oneOf": [schema(["by", "id"], by={"const": "id"}, id=NUMBER), schema(["by"], by={"const": "all"})]},
        {"by": "all"},
        False,
    ),
    "a root allOf": ({"allOf": [ADDRESS, schema(["n"], n=NUMBER)]}, {"city": "Oslo", "n": 1}, True),
    "an array with no items": (schema(list={"type": "array"}), {"list": [1, "a", {}]}, False),
    "$defs": (schema(to={"$ref": "#/$defs/a"}) | {"$defs": {"a": ADDRESS}}, {"to": {"city": "Oslo"}}, True),
    "a map": (schema(tags={"type": "object", "additionalProperties": TEXT}), {"tags": {"any": "thing"}}, False),
    "a bare object": (schema(data={"type": "object"}), {"data": {"any": 1}}, False),
    "any arguments": ({"type": "object"}, {"any": 1}, False),
    "no arguments": (schema(), {}, True),
    "recursion": (TREE, {"name": "a", "children": [{"name": "b", "children": [{"name": "c", "children": []}]}]}, False),
    "a tuple": (schema(at={"type": "array", "items": [NUMBER, TEXT]}) | DRAFT_7, {"at": [1, "a", None]}, False),
    "patterned keys": (schema() | {"patternProperties": {"^x-": TEXT}} | CLOSED, {"x-a": "b"}, False),
    "an odd name": (schema(["filter[a]"], **{"filter[a]": TEXT}) | CLOSED, {"filter[a]": "b"}, True),
    "an optional enum": (schema(size={"enum": ["s", "m"], "default": "s"}), {"size": "m"}, True),
    "an optional union": (schema(to={"oneOf": [TEXT, ADDRESS]}), {"to": {"city": "Oslo"}}, True),
    "overlapping branches": (schema(n={"oneOf": [NUMBER, {"type": "number"}]}), {"n": 1.5}, False),
    "null as the default": (schema(to={"anyOf": [ADDRESS, NULL], "default": None}), {"to": None}, True),
    "null that clears a field": (schema(owner={"type": ["string", "null"]}), {"owner": None}, False),
    "a Unicode pattern": (schema(word=TEXT | {"pattern": r"^\p{L}+$"}), {"word": "é"}, False),
    "a lookahead": (schema(word=TEXT | {"pattern": "^(?!x)"}), {"word": "a"}, False),
    "two limits": (schema(n={"allOf": [NUMBER | {"minimum": 1}, {"minimum": 5}]}), {"n": 5}, False),
    "a huge enum": (schema(n={"enum": list(range(1001))}), {"n": 1000}, False),
}


def sample(view, pick):
    """What a model in strict mode may send."""
    if "anyOf" in view:
        return sample(pick.choice(view["anyOf"]), pick)
    if "enum" in view:
        return pick.choice(view["enum"])
    match pick.choice(view["type"]) if isinstance(view["type"], list) else view["type"]:
        case "object":
            return {name: sample(member, pick) for name, member in view["properties"].items()}
        case "array":
            return [sample(view["items"], pick) for _ in range(view.get("minItems", 0) + pick.randrange(2))]
        case "integer" | "number":
            return pick.choice([view.get("minimum", min(0, view.get("maximum", 0))), view.get("maximum", 10**6)])
        case kind:
            return {"string": pick.choice(["", "text"]), "boolean": True, "null": None}[kind]


def is_strict(tool):
    return export(tool, "openai-strict")["function"]["strict"]


def check_exports(tool, *valid):
    for format in FORMATS:
        view = RULES[format](export(tool, format))
        if format != "openai-strict" or not is_strict(tool):
            for arguments in valid:
                Draft202012Validator(view).validate(arguments)


def check_strict_calls_pass(tool):
    view, pick = export(tool, "openai-strict")["function"]["parameters"], random.Random(0)
    for _ in range(10):
        sent = sample(view, pick)
        Draft202012Validator(view).validate(sent)
        assert tool.schema.check(sent).violations == [], (tool.name, sent)


@pytest.mark.parametrize(("document", "valid", "strict"), CASES.values(), ids=CASES)
def test_each_export_is_accepted_and_forbids_nothing_valid(document, valid, strict):
    tool = make_tool(schema=document)
    assert tool.schema.violations(valid) == []

    check_exports(tool, valid)

    assert is_strict(tool) == strict
    if strict:
        check_strict_calls_pass(tool)


def test_all_real_tools_export_in_every_format_and_keep_their_arguments():
    tools = real_tools()
    assert len(tools) == 269

    for tool in tools:
        check_exports(tool, *filter(None, [tool.example()]))
        assert export(tool, "gemini")["parametersJsonSchema"]["properties"].keys() == tool.schema.properties.keys()
        if is_strict(tool):
            check_strict_calls_pass(tool)
    assert sum(map(is_strict, tools)) == 206


def test_no_schema_of_the_official_suite_is_narrowed():
    count = 0
    for file in sorted(shared_data("json-schema-test-suite/draft2020-12").glob("*.json")):
        for group in json.loads(file.read_text()):
            inner = group["schema"]
            if "$dynamic" in json.dumps(inner):
                continue
            try:
                tool = make_tool(schema=schema(v={"$id": "urn:v"} | inner if isinstance(inner, dict) else inner))
            except SchemaError:
                continue  # It refers to a remote schema.
            validator = Draft202012Validator(RULES["gemini"](export(tool, "gemini")))
            for arguments in ({"v": case["data"]} for case in group["tests"]):
                if not tool.schema.violations(arguments):
                    count += 1
                    assert validator.is_valid(arguments), (group["description"], arguments)
                elif is_strict(tool) and arguments["v"] is not None and "format" not in inner:
                    view = export(tool, "openai-strict")["function"]["parameters"]
                    assert not Draft202012Validator(view).is_valid(arguments), (group["description"], arguments)
    assert count > 500


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_named_like_keywords_survive(format):
    names = ["title", "type", "default", "properties", "required", "description", "items", "oneOf"]
    inner = schema(names) | {"properties": dict.fromkeys(names, TEXT)}
    tool = make_tool(schema=schema(names) | {"properties": dict.fromkeys(names, inner)})

    view = RULES[format](export(tool, format))

    assert list(view["properties"]) == list(view["properties"]["properties"]["properties"]) == names
    assert view["required"] == names


def test_what_a_view_cannot_state_is_told_in_its_description():
    choice = export(make_tool(schema=CASES["a root oneOf"][0]), "anthropic")["input_schema"]
    odd = export(make_tool(schema=CASES["an odd name"][0]), "anthropic")["input_schema"]
    bound = export(make_tool(schema=schema(n=NUMBER | {"exclusiveMinimum": 0})), "gemini")["parametersJsonSchema"]

    assert (list(choice["properties"]), choice["required"]) == (["by", "id"], ["by"])
    assert '"oneOf"' in choice["description"]
    assert '"filter[a]"' in odd["description"]
    assert '"exclusiveMinimum": 0' in bound["properties"]["n"]["description"]


def test_optional_arguments_are_not_strict_where_repair_is_off():
    assert not is_strict(make_tool(schema=ADDRESS, settings=CallSettings(repair=False)))
    assert is_strict(make_tool(schema=schema(["a"], a=TEXT), settings=CallSettings(repair=False)))


def test_references_that_multiply_give_a_view_of_bounded_size():
    levels = {f"d{n}": schema(**{key: {"$ref": f"#/$defs/d{n + 1}"} for key in "abcd"}) for n in range(30)}
    tool = make_tool(schema={"$ref": "#/$defs/d0", "$defs": levels | {"d30": TEXT}})

    assert len(json.dumps(export(tool, "openai"))) < 100_000
    assert not is_strict(tool)


def test_a_view_leaves_the_original_alone():
    tool = make_tool(schema=json.loads(json.dumps(TREE)))

    assert all(export(tool, format) == export(tool, format) for format in FORMATS)
    assert tool.schema.document == TREE
