"""Tools that have broken some client's list or its check of a result, and an upstream that serves them as written."""

import json

from aiohttp import web

COUNT = {"type": "integer"}
CLOSED = {"type": "object", "properties": {"n": COUNT}, "required": ["n"], "additionalProperties": False}
ARGUMENTS = {"type": "object", "properties": {"limit": COUNT}}
REPAIRED = {"limit": "5"}  # Earns a note.


def holding(member, **more):
    return {"type": "object", "properties": {"n": member}, **more}


def nested(depth, wrap, inner):
    for _ in range(depth):
        inner = wrap(inner)
    return inner


# Each is a valid output schema, a result that meets it, and one that does not.
SOUND = {
    "closed": (CLOSED, {"n": 1}, {"n": 1, "other": 2}),
    "reference": ({"$ref": "#/$defs/it", "$defs": {"it": CLOSED}}, {"n": 1}, {"n": "one"}),
    "all_of": ({"type": "object", "allOf": [CLOSED, {"maxProperties": 1}]}, {"n": 1}, {}),
    "one_of": ({"type": "object", "oneOf": [CLOSED, {"required": ["m"], "maxProperties": 1}]}, {"m": 1}, {"n": "1"}),
    "few": (holding(COUNT, maxProperties=1), {"n": 1}, {"n": 1, "a": 1, "b": 1}),
    "map": ({"type": "object", "additionalProperties": COUNT}, {"n": 1}, {"n": "one"}),
    "names": (holding(COUNT, propertyNames={"maxLength": 1}), {"n": 1}, {"n": "one"}),
    "patterned": (holding(COUNT, patternProperties={"": COUNT}, additionalProperties=False), {"m": 1}, {"n": "1"}),
    "unevaluated": (holding(COUNT, unevaluatedProperties=False), {"n": 1}, {"n": "one"}),
    "constant": ({"type": "object", "const": {"n": 1}}, {"n": 1}, []),
    "negated": (holding(COUNT, **{"not": {"minProperties": 2}}), {"n": 1}, {"n": "one"}),
    "recursive": (holding({"$ref": "#"}, additionalProperties=False), {"n": {"n": {}}}, {"n": 1}),
    "taken": (
        {"type": "object", "properties": {"callgate_notes": COUNT, "_callgate_notes": COUNT}, "maxProperties": 1},
        {"callgate_notes": 1},
        [],
    ),
    "booleans": ({"type": "object", "properties": {"n": True, "m": False}}, {"n": 1}, {"m": 1}),
    "tuple": (holding({"type": "array", "prefixItems": [COUNT], "items": False}), {"n": [1]}, {"n": 1}),
    "code": (holding({"type": "string", "pattern": r"^[A-Z]{2}-\d+$"}), {"n": "AB-1"}, {"n": "ab"}),
    "letters": (holding({"type": "string", "pattern": r"^\p{L}+$"}), {"n": "é"}, {"n": 1}),
    "nullable": (holding({"nullable": True, "minimum": 1}), {"n": 1}, {"n": 0}),
    "old_id": (holding(COUNT, id="thing"), {"n": 1}, {"n": "one"}),
    "same_id_1": (holding(COUNT, **{"$id": "urn:example:a"}), {"n": 1}, {"n": "one"}),
    "same_id_2": (holding({"type": "string"}, **{"$id": "urn:example:a"}), {"n": "one"}, {"n": 1}),
    "cents": (holding({"type": "number", "multipleOf": 0.01}), {"n": 19.99}, {"n": "1"}),
    "no_options": ({"type": "object", "properties": {"m": {"enum": []}}}, {"n": 1}, {"m": 1}),
    "draft_7": ({**CLOSED, "$schema": "http://json-schema.org/draft-07/schema#"}, {"n": 1}, {"n": "one"}),
}
# What else an upstream might say of a tool that returns {"n": 1}.
ODD = {
    "true_argument": {"inputSchema": {"type": "object", "properties": {"limit": COUNT, "any": True, "no": False}}},
    "deep_default": {"inputSchema": {**ARGUMENTS, "default": nested(230, lambda inner: [inner], [])}},
    "deep_arguments": {"inputSchema": {**ARGUMENTS, "$defs": {"deep": nested(110, holding, COUNT)}}},
    "dangling": {"outputSchema": holding({"$ref": "#/$defs/absent"})},
    "remote": {"outputSchema": holding({"$ref": "https://schemas.invalid/n.json"})},
    "endless": {"outputSchema": {"type": "object", "$ref": "#"}},
    "bad_pattern": {"outputSchema": holding({"pattern": "(["})},
    "python_pattern": {"outputSchema": holding({"pattern": r"(?P<n>\d)\-\_"})},
    "bad_type": {"outputSchema": holding({"type": "int"})},
    "bad_required": {"outputSchema": holding(COUNT, required=True)},
    "draft_4": {"outputSchema": holding(COUNT, **{"$schema": "http://json-schema.org/draft-04/schema#"})},
    "ajv_words": {"outputSchema": holding({"formatMinimum": "1", "$async": True})},
    "deep_output": {"outputSchema": holding({"default": nested(230, lambda inner: [inner], [])})},
    "nulls": {"title": None, "annotations": {"title": None}, "icons": [{"src": "data:,", "sizes": None}]},
    "deep_meta": {"_meta": {"com.example/deep": nested(230, lambda inner: [inner], [])}},
    "bad_annotations": {"annotations": {"readOnlyHint": "yes"}},
    "bad_icons": {"icons": [{"src": 1, "theme": "blue"}]},
    "bad_meta": {"_meta": []},
    "bad_title_and_output": {"title": 1, "outputSchema": []},
}


def upstream_of(api, tools, results=None):
    """The settings of a modern MCP upstream on `api`. `tools` has each one's fields, by name."""
    listing = [{"name": name, "inputSchema": ARGUMENTS, **fields} for name, fields in tools.items()]
    uncached = {"ttlMs": 0, "cacheScope": "private"}

    def answer(received):
        message = received.json
        match message["method"]:
            case "server/discover":
                result = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}, **uncached}
            case "tools/list":
                result = {"tools": listing, **uncached}
            case "tools/call":
                value = (results or {}).get(message["params"]["name"], {"n": 1})
                result = {"content": [{"type": "text", "text": json.dumps(value)}], "structuredContent": value}
            case _:
                return web.Response(status=404)
        return {"jsonrpc": "2.0", "id": message["id"], "result": {"resultType": "complete", **result}}

    api.always("/mcp", answer)
    return {"odd": {"mcp": {"url": f"{api.url}/mcp"}, "prefix": ""}}


def odd_upstream(api):
    tools = {name: {"outputSchema": schema} for name, (schema, _, _) in SOUND.items()} | ODD
    return upstream_of(api, tools, {name: result for name, (_, result, _) in SOUND.items()})


def large_upstream(api, count, characters=2000):
    return upstream_of(api, {f"tool_{n}": {"description": "x" * characters} for n in range(count)})


def split_notes(structured, own):
    """The text of what was added to the tool's own result, all of which must still be there."""
    assert own.items() <= structured.items()
    [notes] = [value for key, value in structured.items() if key not in own]
    return " ".join(notes)
