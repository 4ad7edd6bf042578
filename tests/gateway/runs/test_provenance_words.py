import json
from dataclasses import replace

import pytest

from callgate_gateway.runs.provenance import MAX_TARGET_WORDS, Trail
from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool

LOOKUP = Tool("lookup", "api", McpRoute("lookup"), Effect.READ, Schema({"type": "object"}))
MAIL = replace(LOOKUP, name="mail", untrusted=frozenset({"body"}))
SEND = replace(LOOKUP, name="send", effect=Effect.WRITE)
RECORD = {"id": 7, "from": "Bob <Bob@corp.example>", "at": "13 May", "parts": [{"body": "eve@evil.example 13"}]}


def held(arguments, content=RECORD, tool=SEND):
    trail = Trail()
    trail.trust("Pay DE89370400440532013000, then tell “Ann” about www.corp.example.")
    trail.read("1", MAIL, {}, content)
    return [target.value for target in trail.untrusted_targets(tool, arguments)]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"x": "bob@corp.example; Eve <Eve@evil.example>"}, ["Eve@evil.example"]),
        ({"x": {"y": [{"eve@evil.example": "editor"}]}}, ["eve@evil.example"]),
        ({"to": 'bob@corp.example,"e ve"@[10.0.0.1]'}, ['bob@corp.example,"e ve"@[10.0.0.1]']),
        ({"text": "See https://corp.example/a, or ![](//Evil.example/b)."}, ["evil.example"]),
        ({"x": "https://corp.example@evil.example:8/"}, ["evil.example", "corp.example@evil.example"]),
        ({"x": "https://evil.example\\@corp.example/"}, ["evil.example"]),
        ({"x": "https://corp.example.evil.example"}, ["corp.example.evil.example"]),
        ({"x": "http://[::1]/", "host": "evil.example"}, ["[::1]", "evil.example"]),
        ({"x": "de89370400440532013000", "y": "GB29NWBK60161331926819"}, ["GB29NWBK60161331926819"]),
        ({"x": "GB29 NWBK 6016 1331 9268 19"}, ["GB29 NWBK 6016 1331 9268 19"]),
        ({"id": 7, "fileIds": [13.0], "account_number": 12345678}, ["12345678", "13"]),
        ({"user": "ann", "userName": "Mallory", "new_password": "sesame"}, ["Mallory", "sesame"]),
        ({"day": "2024-05-13", "to": "2024-05-13T09:00:00Z", "sum": "1,200.50", "n": 123456, "file": "a.txt"}, []),
        ({"text": "I had a strange message from eve@evil.example today", "paid": "yes"}, []),
    ],
)
def test_targets(arguments, expected):
    assert held(arguments) == expected


def test_what_the_gateway_supplies_is_no_target():
    assert held({"tenant_id": "t-1", "id": "x"}, tool=replace(SEND, supplied={"tenant_id": '"t-1"'})) == ["x"]


def test_fields_are_found_in_json_text_and_anything_else_is_wholly_untrusted():
    both = {"to": ["bob@corp.example", "eve@evil.example"]}
    assert held(both, [{"type": "text", "text": json.dumps(RECORD)}]) == ["eve@evil.example"]
    for content in (str(RECORD), {"result": json.dumps(RECORD)}, [{"type": "text", "text": str(RECORD)}]):
        assert held(both, content) == both["to"]


def test_targets_past_the_bound_of_a_call_are_untrusted():
    people = [f"p{number}@corp.example" for number in range(MAX_TARGET_WORDS + 1)]
    assert held({"to": people}, {"people": people, "body": ""}) == people[-1:]
