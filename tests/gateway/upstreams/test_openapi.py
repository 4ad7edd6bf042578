import json

import pytest
from aiohttp import web

from callgate_gateway.config.deployment import InvalidDeployment, load_deployment
from callgate_gateway.pipeline.snapshot_manager import inspect
from tests.support.gateway import bearer, tool, write_deployment
from tests.support.http_service import HANG, http_service
from tests.support.needs import shared_data
from tests.support.openapi import INTEGER, STRING, array, body, document, operation, parameter, record, start_with
from tests.support.waiting import until

__all__ = ["start_with"]

PING = document({"/ping": {"get": operation(id="ping")}})
TOKEN = {"Authorization": "Bearer upstream-token-0123"}


async def test_delimited_arrays_reach_the_server_as_written(start_with, api):
    sizes = [
        parameter("a", schema=array(STRING), explode=False),
        parameter("b", schema=array(STRING), style="pipeDelimited"),
    ]
    gateway = await start_with(document({"/shirts": {"get": operation(*sizes)}}))
    await gateway.call("op", {"a": ["s", "m"], "b": ["s", "m"]})
    assert api.received[0].target == "/shirts?a=s,m&b=s%7Cm"


async def test_a_clashing_name_and_an_array_body_can_be_sent(start_with, api):
    put = operation(parameter("name", "path"), id="rename", body=body(record(name=STRING, size=INTEGER)))
    post = operation(id="add", body=body(array(STRING)))
    gateway = await start_with(document({"/teams/{name}": {"put": put}, "/teams": {"post": post}}))
    await gateway.call("rename", {"name": "old", "body_name": "new", "size": 3})
    await gateway.call("add", {"body": ["a", "b"]})
    assert [(each.method, each.target, each.body) for each in api.received] == [
        ("PUT", "/teams/old", b'{"name":"new","size":3}'),
        ("POST", "/teams", b'["a","b"]'),
    ]


async def test_a_response_that_differs_from_the_document_is_only_a_note(start_with, api):
    gateway = await start_with(document({"/x": {"get": operation(responses={"200": body(record(name=STRING))})}}))
    api.next("/x", {"name": "a"}, {"name": None})
    assert (await gateway.call("op"))["notes"] == []
    answer = await gateway.call("op")
    assert answer["result"] == {"name": None}
    assert "/name" in answer["notes"][0]


async def test_an_unknown_argument_is_refused_and_a_definition_adds_to_an_operation(start_with, api):
    gateway = await start_with(PING, {"name": "ping", "when_to_use": "Always."})
    assert await gateway.outcome("ping", {"extra": 1}) == "invalid_arguments"
    assert "Always." in (await gateway.http.get("/v1/tools", headers=bearer("alice"))).text
    assert api.received == []


async def test_real_documents_call_the_configured_url_and_never_their_own(start, api):
    def upstream(name, chosen):
        return {"url": f"{api.url}/base", "openapi": str(shared_data(f"openapi/{name}")), "operations": chosen}

    upstreams = {"pets": upstream("petstore.yaml", "*Pet*"), "sms": upstream("twilio.yaml", "CreateMessage")}
    gateway = await start(upstreams=upstreams)
    account = "AC" + "0" * 32
    await gateway.call("pets_findPetsByTags", {"tags": ["a", "b"]})
    await gateway.call("sms_CreateMessage", {"AccountSid": account, "To": "+15", "Body": "Hi there"})
    pets, sms = api.received
    assert (pets.target, pets.headers["Accept"]) == ("/base/pet/findByTags?tags=a&tags=b", "application/json")
    assert sms.target == f"/base/2010-04-01/Accounts/{account}/Messages.json"
    assert sms.body == b"To=%2B15&Body=Hi%20there"


async def test_a_missing_file_stops_the_gateway_with_the_line_that_names_it(start, api):
    with pytest.raises(InvalidDeployment) as caught:
        await start(upstreams={"pets": {"url": api.url, "openapi": "missing.yaml"}})
    [problem] = caught.value.problems
    assert "missing.yaml cannot be read" in problem.message
    assert (problem.file, problem.line > 1) == ("callgate.yaml", True)


async def test_checking_reports_a_broken_file_and_a_filter_that_matches_nothing(tmp_path, api):
    (tmp_path / "broken.yaml").write_text("openapi: 3.0.0\npaths: {]\n")
    (tmp_path / "ping.json").write_text(json.dumps(PING))
    upstreams = {
        "a": {"url": api.url, "openapi": "broken.yaml"},
        "b": {"url": api.url, "openapi": "ping.json", "tags": ["nope"]},
    }
    problems = (await inspect(load_deployment(write_deployment(tmp_path, upstreams=upstreams)))).problems
    assert [each.message.startswith("broken.yaml:2 ") for each in problems if not each.warning] == [True]
    assert any('"nope" matches nothing' in each.message for each in problems)


async def test_headers_go_with_the_fetch_only_to_the_same_origin(start, api):
    async with http_service() as other:
        for service in (api, other):
            service.always("/doc", PING)
        upstreams = {
            name: {"url": api.url, "openapi": f"{service.url}/doc", "headers": TOKEN}
            for name, service in (("near", api), ("far", other))
        }
        gateway = await start(upstreams=upstreams)
        assert {"far_ping", "near_ping"} <= set(await gateway.tool_names())
        assert api.received[0].headers["Authorization"] == TOKEN["Authorization"]
        assert "Authorization" not in other.received[0].headers


async def test_a_document_that_is_down_stops_nothing_and_is_tried_again(start, api):
    async def late(_):
        await api.released.wait()
        return PING

    api.next("/doc", web.Response(status=302, headers={"Location": "/moved"}), 503, late)
    gateway = await start(tool("own"), upstreams={"pets": {"url": api.url, "openapi": f"{api.url}/doc"}})
    await until(lambda: len(api.received) == 3)
    status = await gateway.status()
    assert status["upstreams"]["pets"]["state"] == "down" and "HTTP 503" in status["upstreams"]["pets"]["problem"]
    assert "503" not in str(status["warnings"])
    assert await gateway.outcome("own") == "success"
    api.release()
    await gateway.until_status(lambda status: status["upstreams"]["pets"]["state"] == "up")
    assert await gateway.outcome("pets_ping") == "success"
    assert "/moved" not in [each.target for each in api.received]


@pytest.mark.parametrize(
    ("answer", "reason"), [(HANG, "did not arrive"), (lambda _: "x" * (32 << 20), "over 32 MiB")], ids=[0, 1]
)
async def test_a_fetch_is_bounded(start, api, timers, answer, reason):
    if answer is HANG:
        timers.hurry(30, to=0.05)
    api.always("/doc", answer)
    gateway = await start(upstreams={"pets": {"url": api.url, "openapi": f"{api.url}/doc"}})
    assert reason in await gateway.until_status(lambda status: status["upstreams"]["pets"]["problem"])
