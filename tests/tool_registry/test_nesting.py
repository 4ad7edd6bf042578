"""Fields that are moved into their object, as the rest of the gateway sees them."""

import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, schema, tool
from tests.support.openapi import STRING, body, document, operation, parameter, record, start_with

__all__ = ["start_with"]

NOTE = record(text=STRING, owner=STRING, pin=STRING | {"writeOnly": True})
SAVE = tool("save", "POST", input_schema=schema(["note"], note=NOTE))
OWNER = {"set": {"owner": "agent.name"}}
MOVED = "note: moved text into this object"


def rule(decision, when):
    return {"id": "r", "decision": decision, "agents": ["*"], "tools": ["save"], "when": when}


async def test_parameters_stay_where_they_are(start_with, api):
    pet = body(record(["pet"], pet=record(id=STRING, name=STRING)))
    put = operation(parameter("id", "path"), parameter("lang"), body=pet)
    gateway = await start_with(document({"/pets/{id}": {"put": put}}))
    assert await gateway.outcome("op", {"id": "7", "lang": "en", "name": "Rex"}) == "success"
    assert [(each.target, each.json) for each in api.received] == [("/pets/7?lang=en", {"pet": {"name": "Rex"}})]


async def test_a_value_to_write_is_never_taken_for_a_filter_of_the_same_name(start_with, api):
    changes = body(record(["changes"], changes=record(status=STRING, note=STRING)))
    gateway = await start_with(document({"/orders": {"patch": operation(parameter("status"), body=changes)}}))
    assert await gateway.outcome("op", {"status": "closed", "note": "done"}) == "invalid_arguments"
    assert api.received == []


@pytest.mark.parametrize("root", [{"additionalProperties": True}, {"properties": {"note": NOTE, "owner": STRING}}])
@pytest.mark.parametrize("name", ["own", "alias"])
async def test_a_supplied_argument_stays_where_it_was_put(start, api, root, name):
    save = SAVE | {"input_schema": SAVE["input_schema"] | root}
    gateway = await start(save, save | OWNER | {"name": "own"}, {"name": "alias", "from": "save"} | OWNER)
    assert await gateway.outcome(name, {}) == "invalid_arguments"
    assert await gateway.outcome(name, {"text": "hi", "owner": "bob"}) == "invalid_arguments"
    assert (await gateway.call(name, {"text": "hi"})).get("notes") == [MOVED]
    assert [each.json for each in api.received] == [{"note": {"text": "hi"}, "owner": "alice"}]


async def test_a_proxied_request_is_not_turned_into_another_operation(start_with, api):
    paths = {
        "/file": {"put": operation(id="rename", body=body(record(name=STRING)))},
        "/file#share": {"put": operation(id="share", body=body(record(["link"], link=record(access=STRING))))},
    }
    gateway = await start_with(document(paths))
    response = await gateway.http.put("/proxy/api/file", json={"access": "open"}, headers=bearer("alice"))
    assert (response.headers.get("Callgate-Error"), api.received) == ("invalid_arguments", [])


async def test_a_programs_request_keeps_its_form(start, api):
    gateway = await start(SAVE)
    response = await gateway.http.post("/proxy/api/save", json={"text": "hi"}, headers=bearer("alice"))
    assert response.headers.get("Callgate-Error") == "invalid_arguments"
    assert api.received == []


async def test_policy_and_the_log_see_what_is_sent(start, api):
    gateway = await start(SAVE, rules=[ALLOW_ALL, rule("deny", "args.note.text == 'no'")])
    assert await gateway.outcome("save", {"text": "no", "pin": "zq4711"}) == "denied"
    assert await gateway.outcome("save", {"text": [], "pin": "zq4711"}) == "invalid_arguments"
    assert await gateway.outcome("save", {"text": "hi"}) == "success"
    assert [each["arguments"] for each in gateway.audit(outcome="success")] == [api.received[0].json]
    assert b"zq4711" not in gateway.stored_bytes()


async def test_both_forms_are_one_call_to_an_approver_and_to_the_check_for_duplicates(start, api):
    rules = [ALLOW_ALL, rule("require_approval", "args.note.text == 'ask'")]
    gateway = await start(SAVE | {"effect": "irreversible"}, rules=rules)
    flat = await gateway.error("save", {"text": "ask"}, run="r")
    nested = await gateway.error("save", {"note": {"text": "ask"}}, run="r")
    assert flat["approval_id"] == nested["approval_id"]
    assert await gateway.outcome("save", {"text": "hi"}, run="r") == "success"
    assert await gateway.outcome("save", {"note": {"text": "hi"}}, run="r") == "duplicate_call"


async def test_an_object_that_is_supplied_is_no_other_place_for_a_field(start, api):
    both = {"input_schema": schema(["note"], note=NOTE, stamp=NOTE), "set": {"stamp": "{'text': agent.name}"}}
    gateway = await start(SAVE | both)
    assert (await gateway.call("save", {"text": "hi"})).get("notes") == [MOVED]
    assert [each.json for each in api.received] == [{"note": {"text": "hi"}, "stamp": {"text": "alice"}}]


async def test_a_plan_is_told_of_a_check_whose_fields_would_not_be_moved(start):
    gateway = await start(SAVE | {"effect": "read"}, rules=[ALLOW_ALL, ALLOW_BUILTIN])
    step = {"id": "a", "goal": "Look.", "check": {"tool": "save", "args": {"text": "hi"}}}
    error = await gateway.error("gate_plan", {"plan": [step]}, run="r")
    assert [each["path"] for each in error["violations"]] == ["/plan/0/check/args/note"]


async def test_a_field_of_an_object_with_a_secrets_name_is_hidden_before_it_is_moved(start):
    fields = schema(["credentials"], n={"type": "integer"}, credentials=record(code=STRING))
    gateway = await start(SAVE | {"input_schema": fields})
    assert await gateway.outcome("save", {"code": "zq4711", "n": "x"}) == "invalid_arguments"
    assert gateway.audit()[0]["arguments"] == {"code": "[redacted]", "n": "x"}
    assert b"zq4711" not in gateway.stored_bytes()
