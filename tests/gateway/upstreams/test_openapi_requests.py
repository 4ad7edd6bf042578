"""Choices that a document leaves open, by tool call and by the reverse proxy."""

import pytest

from callgate_gateway.analysis.left_out import left_out
from tests.support.gateway import ALLOW_ALL, bearer, tool
from tests.support.openapi import FORM, STRING, body, document, operation, parameter, record, start_with

__all__ = ["start_with"]

JSON_PATCH, MERGE, STRATEGIC = (f"application/{name}-patch+json" for name in ("json", "merge", "strategic-merge"))
APPLY = "application/apply-patch+yaml"
PATCH_BODY = {"name": "body", "in": "body", "required": True, "schema": {"type": "object"}}
KUBERNETES = {
    "swagger": "2.0",
    "paths": {"/pod": {"patch": operation(PATCH_BODY, consumes=[JSON_PATCH, MERGE, STRATEGIC, APPLY])}},
}
STEPS, OBJECT = [{"op": "remove", "path": "/a"}], {"a": None}


def deny(**more):
    return {"id": "no", "decision": "deny", "agents": ["*"], **more}


async def proxy(gateway, method, path, value, content_type="application/json"):
    headers = bearer("alice") | {"Content-Type": content_type}
    response = await gateway.http.request(method, f"/proxy/api{path}", json=value, headers=headers)
    return response.headers.get("Callgate-Error", "success")


@pytest.mark.parametrize(
    ("value", "named", "sent"),
    [(OBJECT, None, MERGE), (STEPS, None, JSON_PATCH), (OBJECT, STRATEGIC, STRATEGIC), (OBJECT, APPLY, APPLY)],
)
async def test_a_patch_keeps_its_label_and_arguments_by_either_route(start_with, api, value, named, sent):
    gateway = await start_with(KUBERNETES)
    assert await gateway.outcome("op", {"body": value} | ({"content_type": named} if named else {})) == "success"
    assert await proxy(gateway, "PATCH", "/pod", value, sent) == "success"
    assert [(each.headers["Content-Type"], each.json) for each in api.received] == [(sent, value)] * 2


async def test_a_patch_under_the_wrong_label_is_not_sent(start_with, api):
    gateway = await start_with(KUBERNETES)
    assert await gateway.outcome("op", {"body": OBJECT, "content_type": JSON_PATCH}) == "invalid_arguments"
    assert await proxy(gateway, "PATCH", "/pod", STEPS, MERGE) == "invalid_arguments"
    assert await proxy(gateway, "PATCH", "/pod", OBJECT) == "malformed_request"
    assert api.received == []


async def test_policy_sees_the_media_type_that_the_caller_left_out(start_with, api):
    rule = deny(tools=["op"], when=f'args.content_type == "{JSON_PATCH}"')
    gateway = await start_with(KUBERNETES, rules=[ALLOW_ALL, rule])
    assert await gateway.outcome("op", {"body": STEPS}) == "denied"
    assert await proxy(gateway, "PATCH", "/pod", STEPS, JSON_PATCH) == "denied"
    assert await gateway.outcome("op", {"body": OBJECT}) == "success"
    assert len(api.received) == 1


async def test_a_form_with_fields_of_its_own_stays_a_form(start_with, api):
    content = body(record(["url"], url=STRING))["content"] | body(record(["text"], text=STRING), FORM)["content"]
    gateway = await start_with(document({"/x": {"post": operation(body={"required": True, "content": content})}}))
    await gateway.call("op", {"url": "a"})
    await gateway.call("op", {"text": "b"})
    await gateway.http.post("/proxy/api/x", data={"text": "c"}, headers=bearer("alice"))
    assert [each.body for each in api.received] == [b'{"url":"a"}', b"text=b", b"text=c"]
    assert await gateway.outcome("op", {}) == "invalid_arguments"


async def test_a_required_accept_is_sent_and_can_be_chosen(start_with, api):
    versions = {"type": "string", "enum": ["application/vnd.a+json", "text/csv"]}
    ignored = [parameter(name, "header", required=True) for name in ("Authorization", "Content-Type")]
    get = operation(parameter("Accept", "header", versions, required=True), *ignored)
    gateway = await start_with(document({"/x": {"get": get}}))
    await gateway.call("op")
    await gateway.call("op", {"Accept": "text/csv"})
    await gateway.http.get("/proxy/api/x", headers=bearer("alice"))
    await gateway.http.get("/proxy/api/x", headers=bearer("alice") | {"Accept": "text/csv"})
    assert [each.headers["Accept"] for each in api.received] == versions["enum"] * 2


async def test_a_twins_rule_is_not_bypassed_through_the_other(start_with, api):
    paths = {
        "/file": {"put": operation(id="rename", body=body(record(name=STRING)))},
        "/file#share": {"put": operation(id="share", body=body(record(link=STRING)))},
    }
    gateway = await start_with(document(paths), rules=[ALLOW_ALL, deny(tools=["share"])])
    assert await gateway.outcome("rename", {"link": "open"}) == "invalid_arguments"
    for value in ({"link": "open"}, {"link": "open", "name": "a"}, {}):
        assert await proxy(gateway, "PUT", "/file", value) != "success"
    assert await proxy(gateway, "PUT", "/file", {"name": "a"}) == "success"
    assert [(each.target, each.json) for each in api.received] == [("/file", {"name": "a"})]


async def test_check_names_an_argument_that_a_provider_rejects_unless_the_import_renamed_it(start_with):
    written = tool("written", input_schema=record(**{"filter[a]": STRING}))
    gateway = await start_with(document({"/x": {"get": operation(parameter("filter[a]"))}}), written)
    [warning] = map(str, left_out(gateway.gateway.snapshots.snapshot))
    assert "cannot use written" in warning
    assert "filter[a]" in warning
