"""What each provider accepts as a tool, written apart from the exporter.

The rules come from the providers' SDKs, from their error messages as quoted in public bug reports, and from a summary
of OpenAI's strict-mode guide dated February 2026: https://jsonschemaprofiles.unitvectorylabs.com/schemas/openai
"""

import re

from jsonschema import Draft202012Validator

STRICT_KEYWORDS = {"type", "title", "description", "enum", "anyOf", "pattern", "format", "multipleOf", "maximum"}
STRICT_KEYWORDS |= {"exclusiveMaximum", "minimum", "exclusiveMinimum", "items", "minItems", "maxItems"}
STRICT_KEYWORDS |= {"properties", "required", "additionalProperties"}
STRICT_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
GEMINI_KEYWORDS = {"additionalProperties", "anyOf", "default", "description", "enum", "format", "items", "maxItems"}
GEMINI_KEYWORDS |= {"maxLength", "maximum", "minItems", "minLength", "minimum", "pattern", "properties", "required"}
GEMINI_KEYWORDS |= {"title", "type"}


def subschemas(schema, depth=1):
    if isinstance(schema, dict):
        yield schema, depth
        for member in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
            yield from subschemas(member, depth + 1)
        for branch in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]:
            yield from subschemas(branch, depth)


def is_a(schema, name):
    return name == schema.get("type") or (isinstance(schema.get("type"), list) and name in schema["type"])


def check_any(root):
    Draft202012Validator.check_schema(root)
    assert root["type"] == "object"
    assert isinstance(root["properties"], dict)
    assert not root.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}
    for schema, _ in subschemas(root):
        assert not any(key.startswith("$") for key in schema)
        assert "items" in schema or not is_a(schema, "array")
        assert set(schema.get("required", ())) <= set(schema.get("properties", ()))


def check_strict(root):
    names, options = [], []
    for schema, depth in subschemas(root):
        assert schema.keys() <= STRICT_KEYWORDS
        assert "type" in schema or "anyOf" in schema
        assert schema.get("format", "date") in STRICT_FORMATS
        assert not re.search(r"\(\?(=|!|<=|<!)", schema.get("pattern", ""))
        if is_a(schema, "object"):
            assert depth <= 10
            assert schema["additionalProperties"] is False
            assert sorted(schema["required"]) == sorted(schema["properties"])
        words = [option for option in schema.get("enum", ()) if isinstance(option, str)]
        assert len(words) <= 250 or len("".join(words)) <= 15_000
        names += schema.get("properties", ())
        options += schema.get("enum", ())
    assert len(names) <= 5000
    assert len(options) <= 1000
    assert sum(len(each) for each in names + options if isinstance(each, str)) <= 120_000


def check_openai(entry):
    function = entry["function"]
    assert entry.keys() == {"type", "function"} and entry["type"] == "function"
    assert function.keys() == {"name", "description", "parameters", "strict"}
    assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", function["name"])
    check_any(function["parameters"])
    if function["strict"]:
        check_strict(function["parameters"])
    return function["parameters"]


def check_anthropic(entry):
    assert entry.keys() == {"name", "description", "input_schema"}
    assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", entry["name"])
    check_any(entry["input_schema"])
    for schema, _ in subschemas(entry["input_schema"]):
        assert all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in schema.get("properties", ()))
    return entry["input_schema"]


def check_gemini(entry):
    assert entry.keys() == {"name", "description", "parametersJsonSchema"}
    assert re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_.:-]{0,127}", entry["name"])
    check_any(entry["parametersJsonSchema"])
    assert all(schema.keys() <= GEMINI_KEYWORDS for schema, _ in subschemas(entry["parametersJsonSchema"]))
    return entry["parametersJsonSchema"]


# Each checks an entry, and gives its schema.
RULES = {"openai": check_openai, "openai-strict": check_openai, "anthropic": check_anthropic, "gemini": check_gemini}
