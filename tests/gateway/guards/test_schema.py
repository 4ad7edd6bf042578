"""No repair changes a meaning, and an example made from the schema is only a shape."""

import gzip
import json

import pytest
from jsonschema import Draft202012Validator

from tests.support.gateway import bearer, schema, tool
from tests.support.needs import shared_data
from tests.support.openapi import (
    FORM,
    INTEGER,
    STRING,
    array,
    body,
    document,
    operation,
    parameter,
    record,
    ref,
    start_with,
)

__all__ = ["start_with"]

PROFILE = schema(id=STRING, name=STRING, nickname=STRING, address=record(city=STRING))
UPDATES = [
    tool("a", "PATCH", input_schema=PROFILE),
    tool("b", "PUT", input_schema=PROFILE),
    tool("post_person", "POST", "/people/{id}", input_schema=PROFILE),
    tool("updatePerson", "POST", "/rpc", input_schema=PROFILE),
    tool("rechristen", "POST", input_schema=PROFILE),
    tool("add_person", "POST", description="Creates or edits a person.", input_schema=PROFILE),
]


async def strict_views(gateway):
    listed = await gateway.http.get("/v1/tools", params={"format": "openai-strict"}, headers=bearer("alice"))
    return {each["function"]["name"]: each["function"] for each in listed.json()["tools"]}


async def test_a_null_in_an_update_is_never_left_out_nor_forced(start, api):
    gateway = await start(*UPDATES)
    views = await strict_views(gateway)

    for name in (each["name"] for each in UPDATES):
        for null in ({"nickname": None}, {"address": {"city": None}}, {"address": '{"city": null}'}):
            error = await gateway.error(name, {"id": "1", "name": "Ann", **null})
            assert "cannot be cleared with null" in error["violations"][0]["message"]
            assert "suggested_arguments" not in error
        assert not views[name]["strict"]
    assert api.received == []


async def test_elsewhere_a_null_stands_for_an_omitted_argument(start, api):
    gateway = await start(
        tool("add", "POST", input_schema=PROFILE), tool("find_updates", "POST", effect="read", input_schema=PROFILE)
    )

    for name, view in (await strict_views(gateway)).items():
        assert view["strict"]
        await gateway.call(name, dict.fromkeys(view["parameters"]["required"]) | {"name": "Ann"})
    assert [each.json for each in api.received] == [{"name": "Ann"}] * 2


async def test_a_write_is_an_update_unless_its_name_says_that_it_creates(start, api):
    gateway = await start(
        tool("assignee", "POST", "/issues/{id}/assignee", input_schema=schema(["id"], id=INTEGER, who=STRING))
    )

    assert await gateway.outcome("assignee", {"id": 1, "who": None}) == "invalid_arguments"
    assert api.received == []


async def test_a_program_means_its_nulls_whatever_the_tool(start, api):
    gateway = await start(tool("add", "POST", input_schema=PROFILE))

    response = await gateway.http.post("/proxy/api/add", json={"name": None}, headers=bearer("alice"))

    assert (response.json()["error"]["code"], api.received) == ("invalid_arguments", [])


async def test_a_merge_patch_is_sent_with_its_nulls(start_with, api):
    person = record(name=STRING, home=ref("Address"), earlier=array(ref("Address")))
    patch = operation(parameter("dry"), body=body(ref("Person"), "application/merge-patch+json"))
    schemas = {"Person": person, "Address": record(city=STRING)}
    gateway = await start_with(document({"/me": {"patch": patch}}, schemas=schemas))

    assert await gateway.outcome("op", {"name": None, "home": {"city": None}, "dry": None}) == "success"
    assert await gateway.outcome("op", {"earlier": [{"city": None}]}) == "invalid_arguments"
    assert [(each.target, each.json) for each in api.received] == [("/me", {"name": None, "home": {"city": None}})]


@pytest.mark.parametrize(
    ("form", "given"),
    [
        (record(name=STRING | {"nullable": True}), {"name": None}),
        (record(tags={"type": "object"}), {"tags": {"a": None, "b": "x"}}),
        ({"type": "object"}, {"body": {"name": None}}),
    ],
)
async def test_a_null_does_not_vanish_from_the_form_of_an_update(start_with, api, form, given):
    payload = body(form, FORM, encoding={"tags": {"style": "deepObject"}})
    gateway = await start_with(document({"/me": {"put": operation(body=payload)}}))

    error = await gateway.error("op", given)

    assert "cannot carry a null" in error["violations"][0]["message"]
    assert api.received == []


async def test_a_port_number_does_not_become_a_port_name(start_with, api):
    port = {"type": "string", "format": "int-or-string"}
    by_hand = tool("by_hand", "POST", input_schema=schema(port=port))
    gateway = await start_with(document({"/ports": {"post": operation(body=body(record(port=port)))}}), by_hand)

    for given in (8080, "8080", "http"):
        await gateway.call("op", {"port": given})
    error = await gateway.error("by_hand", {"port": 8080})

    assert [each.json["port"] for each in api.received] == [8080, "8080", "http"]
    assert "suggested_arguments" not in error


async def test_kubernetes_gets_its_target_port_as_a_number(start_with, api):
    kubernetes = json.loads(gzip.decompress(shared_data("openapi-large/kubernetes.json.gz").read_bytes()))
    create = "createCoreV1NamespacedService"
    gateway = await start_with(kubernetes, upstream={"operations": [create]})
    spec = {"ports": [{"port": 80, "targetPort": 8080}]}

    assert await gateway.outcome(create, {"namespace": "shop", "spec": spec}) == "success"
    assert api.received[0].json == {"spec": spec}


async def test_case_is_repaired_in_a_word_but_not_in_a_unit(start, api):
    units = {"enum": ["m", "Mbps", "-r", "usd", "readOnly"]}
    gateway = await start(tool("convert", "POST", input_schema=schema(unit=units)))

    for given in ("M", "MBps", "-R", "USD", "readonly"):
        await gateway.call("convert", {"unit": given})

    assert [each.json["unit"] for each in api.received] == ["usd", "readOnly"]


FOOD = {"enum": ["PIZZA", "SALAD"]}
LINES = array(record(["food"], food=FOOD, count=INTEGER))
PETS = {
    "oneOf": [
        record(["kind", "lives"], kind={"const": "cat"}, lives=INTEGER),
        record(["kind", "breed"], kind={"const": "dog"}, breed=STRING, name=STRING),
    ]
}


@pytest.mark.parametrize(
    ("form", "given", "shape"),
    [
        (schema(["food"], food=FOOD, table=INTEGER), {"food": "GREENS", "table": 7}, {"food": "PIZZA", "table": 7}),
        (
            schema(lines=LINES),
            {"lines": [{"food": "SALAD"}, {"food": "GREENS", "count": 4}]},
            {"lines": [{"food": "SALAD"}, {"food": "PIZZA", "count": 4}]},
        ),
        (
            schema(pet=PETS),
            {"pet": {"kind": "dog", "name": "Rex"}},
            {"pet": {"kind": "dog", "name": "Rex", "breed": "text"}},
        ),
        (schema(["body"], body=record(title=STRING, size=INTEGER)), {}, {"body": {"title": "text", "size": 1}}),
        (schema(["body"], body={"type": "object"}), {"body": 5}, {"body": {"key": "text"}}),
        (schema(all=record(tag=STRING), size=INTEGER), {"all": {}, "size": "x"}, {"all": {}, "size": 1}),
        (schema(path=STRING, size=INTEGER), {"Path": "a", "size": 9}, {"size": 9}),
        (schema(size=INTEGER), {"_method": "DELETE", "size": 9}, {"size": 9}),
    ],
)
async def test_a_shape_is_valid_and_keeps_what_was_valid(start, form, given, shape):
    gateway = await start(tool("order", "POST", input_schema=form))

    error = await gateway.error("order", given)

    assert error["example"] == shape
    assert "only a shape" in error["next_step"]
    Draft202012Validator(form).validate(shape)


async def test_a_model_is_told_which_is_a_shape_and_the_log_gets_neither(start):
    form = schema(["food"], food=FOOD, pin={"type": "string", "writeOnly": True})
    written = tool("written", "POST", input_schema=form, examples=[{"food": "SALAD"}])
    gateway = await start(tool("made", "POST", input_schema=form), written)

    async with gateway.mcp() as client:
        given = {"food": "GREENS", "pin": "canary-4711"}
        made, written = [(await client.call_tool(name, given)).content[0].text for name in ("made", "written")]

    assert 'Shape of valid arguments: {"food":"PIZZA","pin":"canary-4711"}' in made and "Example" not in made
    assert 'Example of valid arguments: {"food":"SALAD"}' in written and "shape" not in written
    assert len(gateway.audit()) == 2 and b"canary-4711" not in gateway.stored_bytes()


@pytest.mark.parametrize(
    "pattern", [r"^[A-Z]{2}\d{3}$", r"^cus_[A-Za-z0-9]{14,}$", r"^\+[1-9]\d{6,14}$", r"^v\d+\.\d+$"]
)
async def test_a_shape_meets_a_simple_pattern(start, pattern):
    taking = schema(["code"], code=STRING | {"pattern": pattern})
    gateway = await start(tool("find", input_schema=taking))

    Draft202012Validator(taking).validate((await gateway.error("find", {"code": "?"}))["example"])
