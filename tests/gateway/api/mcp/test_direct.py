"""The direct path against the SDK: whatever is sent, both answer alike, call the tool alike and record alike."""

import asyncio
import copy
import json
import random
import re

import pytest
from aiohttp import web

from tests.support.gateway import ALLOW_ALL, schema, tool
from tests.support.http_service import HANG
from tests.support.mcp_server import http_server
from tests.support.mcp_wire import events, legacy, modern, open_session
from tests.support.waiting import until

RESERVED = "io.modelcontextprotocol/"
GONE = object()
ODD = [GONE, None, True, 7, 1.5, 2**70, "", "x", [], {}]
CALLS = [
    ("look", {"n": 1}),
    ("look", {"n": "2"}),
    ("look", {"n": "two"}),
    *((name, {}) for name in ("nulls", "text", "image", "missing", "secret", "absent", "m_mixed", "m_fail")),
    ("m_echo", {"text": "Zoë\u2028"}),
    ("m_rpc_error", {"code": -32602}),
    ("m_ask", {"rounds": 1}),
    ("m_progress", {"steps": 1}),
    ("m_regional", {"region": "east"}),
]
CHANGES = [
    *((("json", key), value) for key in ("id", "jsonrpc", "extra") for value in ODD),
    *((("json", "params", key), value) for key in ("arguments", "_meta", "requestState", "task") for value in ODD),
    *(
        (("json", "params", "_meta", key), value)
        for key in (
            "progressToken",
            "a.b/c",
            *(RESERVED + name for name in ("protocolVersion", "clientCapabilities", "clientInfo", "logLevel")),
        )
        for value in ODD
    ),
    (("json", "params", "_meta", RESERVED + "clientCapabilities"), {"elicitation": {}}),
    (("json", "params", "_meta", RESERVED + "clientCapabilities"), {"elicitation": 1}),
    (("json", "params", "_meta", RESERVED + "clientInfo"), {"name": "test", "version": "1"}),
    *((("headers", key), value) for key in ("mcp-protocol-version", "mcp-method", "mcp-name") for value in (GONE, "x")),
    *((("headers", "accept"), value) for value in ("*/*", "application/json", "text/event-stream", "")),
    *((("headers", "content-type"), value) for value in ("text/plain", "application/json; charset=utf-8", "")),
    (("headers", "MCP-Name"), "twice"),
    (("headers", "mcp-protocol-version"), "2025-06-18"),
    *((("headers", "mcp-session-id"), value) for value in (GONE, "s~elicitation", "a b")),
    (("headers", "mcp-param-region"), "east"),
]


def changed(request, *changes):
    request = copy.deepcopy(request)
    for (*steps, last), value in changes:
        parent = request
        for step in steps:
            parent = parent.get(step) if isinstance(parent, dict) else None
        if isinstance(parent, dict):
            parent.pop(last, None) if value is GONE else parent.update({last: copy.copy(value)})
    return request


@pytest.fixture
async def gateway(start, api):
    api.always("/nulls", {"none": None, "list": [None], "long": 10**30, "small": 1e-7})
    api.always("/text", lambda _: web.Response(text="Plain."))
    api.always("/image", lambda _: web.Response(body=b"\xff", content_type="image/png"))
    api.always("/missing", 404)
    tools = [tool(name) for name in ("nulls", "text", "image", "missing", "secret")]
    async with http_server() as server:
        yield await start(
            tool("look", input_schema=schema(n={"type": "integer"})),
            *tools,
            upstreams={"m": {"mcp": {"url": server.url}}},
            rules=[ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["secret"]}],
            defaults={"loop": False},
        )


def legacy_call(name, arguments):
    return legacy("session", id=1, method="tools/call", params={"name": name, "arguments": arguments, "_meta": {}})


def modern_call(name, arguments):
    return modern("tools/call", name=name, arguments=arguments)


@pytest.mark.parametrize("write", [modern_call, legacy_call])
async def test_both_paths_behave_alike(gateway, api, internals, write):
    await gateway.tool_names()
    direct, known, chance = internals.direct_mcp_path(), set(), random.Random(1)
    taken = direct.taken

    def newly_recorded():
        return [each for each in gateway.audit() if each["call_id"] not in known and each["outcome"] != "running"]

    async def behaviour(request, *, by_sdk):
        direct.closed = by_sdk
        api.received.clear()
        response = await gateway.http.post("/mcp", **request)
        recorded = await until(newly_recorded)
        known.update(each["call_id"] for each in recorded)
        text = re.sub(r'"call_id":"\w+"', '"call_id":""', response.text)
        # A client must take an answer as JSON or as the one event of a stream. A slow one begins with white space.
        text = text.lstrip().removeprefix("event: message\r\ndata: ")
        body = json.loads(text) if text.startswith("{") else text
        return (
            response.status_code,
            body,
            [each.target for each in api.received],
            [each["outcome"] for each in recorded],
        )

    plain = [write(*each) for each in CALLS]
    asking = modern("tools/call", {"elicitation": {}}, name="m_ask", arguments={"rounds": 1})
    # A legacy client that is asked a question would have to answer it.
    unasking = [request for request in plain if request["json"]["params"]["name"] != "m_ask"]
    mixed = [changed(chance.choice(unasking), *chance.sample(CHANGES, 2)) for _ in range(100)]
    for request in (*plain, asking, *(changed(plain[0], change) for change in CHANGES), *mixed):
        ours = await behaviour(request, by_sdk=False)
        if taken[-1]:
            assert ours == await behaviour(request, by_sdk=True), request
    assert taken[: len(CALLS) + 1] == [name not in ("absent", "m_regional") for name, _ in CALLS] + [True]
    assert 50 < sum(taken) < len(taken) - 50


async def test_a_slow_call_is_kept_alive_with_white_space(gateway, api, timers):
    timers.hurry(15)
    api.always("/look", HANG)
    async with gateway.http.stream("POST", "/mcp", **modern("tools/call", name="look")) as response:
        assert response.headers["content-type"] == "application/json"
        api.release()
        reply = json.loads(await response.aread())
    assert reply["result"]["structuredContent"]["target"] == "/look"


async def test_hanging_up_cancels_the_call(gateway, api):
    api.always("/look", HANG)
    calling = asyncio.create_task(gateway.http.post("/mcp", **modern("tools/call", name="look")))
    await until(lambda: api.received)
    calling.cancel()
    await until(lambda: gateway.audit(outcome="interrupted"))
    assert not api.released.is_set()


async def test_a_call_that_the_sdk_turns_away_is_recorded(gateway):
    request = changed(modern("tools/call", name="look"), (("headers", "mcp-name"), "another"))
    assert (await gateway.http.post("/mcp", **request)).status_code == 400
    assert [(each["tool"], each["outcome"]) for each in await until(gateway.audit)] == [("look", "malformed_request")]


async def test_a_legacy_call_that_is_cancelled_gets_no_result(gateway, api):
    api.always("/look", HANG)
    calling = asyncio.create_task(gateway.http.post("/mcp", **legacy_call("look", {})))
    await until(lambda: api.received)
    await gateway.http.post("/mcp", **legacy("session", method="notifications/cancelled", params={"requestId": 1}))
    assert (await calling).status_code == 200
    assert "result" not in (await calling).text
    assert [each["outcome"] for each in gateway.audit()] == ["interrupted"]


@pytest.mark.parametrize(
    ("is_legacy", "name", "arguments", "said"),
    [
        (False, "m_progress", {"steps": 3}, 3),
        (False, "m_narrate", {"text": "Zoë\n"}, 1),
        (True, "m_progress", {"steps": 3}, 3),
        (True, "m_narrate", {"text": "Zoë\n"}, 2),
        (True, "m_ask", {"rounds": 2}, 2),
        (True, "m_ask", {"rounds": 1, "mode": "url"}, 1),
    ],
)
async def test_both_paths_stream_alike(gateway, internals, is_legacy, name, arguments, said):
    await gateway.tool_names()
    session, direct = await open_session(gateway, elicitation={"form": {}, "url": {}}), internals.direct_mcp_path()
    await gateway.http.post("/mcp", **legacy(session, id=0, method="logging/setLevel", params={"level": "error"}))
    request = (legacy_call if is_legacy else modern_call)(name, arguments)
    request = changed(request, (("json", "params", "_meta", "progressToken"), 7))
    request["headers"] |= {"mcp-session-id": session} if is_legacy else {}

    async def heard(*, by_sdk):
        direct.closed, messages = by_sdk, []
        async with gateway.http.stream("POST", "/mcp", **request) as response:
            async for message in events(response):
                messages.append(json.loads(re.sub(r"[0-9a-f]{26,}", "", json.dumps(message))))
                if message.get("method") == "elicitation/create":
                    await gateway.http.post("/mcp", **legacy(session, id=message["id"], result={"action": "accept"}))
        return messages

    ours = await heard(by_sdk=False)
    assert (direct.taken, len(ours)) == ([True], said + 1)
    assert ours == await heard(by_sdk=True)


@pytest.mark.parametrize("by_sdk", [False, True])
@pytest.mark.parametrize("leaving", ["modern hangs up", "legacy hangs up", "legacy cancels", "question is left"])
async def test_both_paths_part_with_a_caller_alike(gateway, internals, leaving, by_sdk):
    await gateway.tool_names()
    session = await open_session(gateway, elicitation={})
    internals.direct_mcp_path().closed = by_sdk
    name = "m_ask" if leaving == "question is left" else "m_hang"
    request = modern_call(name, {}) if "modern" in leaving else legacy(session, **legacy_call(name, {})["json"])
    calling = asyncio.create_task(gateway.http.post("/mcp", **request))
    await until(gateway.audit)
    if leaving == "legacy cancels":
        await gateway.http.post("/mcp", **legacy(session, method="notifications/cancelled", params={"requestId": 1}))
        assert "result" not in (await calling).text
    calling.cancel()
    await asyncio.wait([calling])
    if leaving == "legacy hangs up":
        await gateway.call("m_release")
    await gateway.drain()
    expected = {"legacy hangs up": "success", "question is left": "input_required"}.get(leaving, "interrupted")
    assert [each["outcome"] for each in gateway.audit(tool=name)] == [expected]
