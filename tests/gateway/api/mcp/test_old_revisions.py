"""Batches, and the content that each revision has."""

import asyncio
import json

import pytest
from starlette.responses import JSONResponse

from tests.support.gateway import ALLOW_ALL, bearer
from tests.support.mcp_wire import ACCEPT, events, initialize_params
from tests.support.waiting import until

AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg==", "annotations": {"priority": 1}}
LINK = {"type": "resource_link", "uri": "note://a", "name": "A", "description": "The first."}
TEXT = {"type": "text", "text": "Done.", "com.example/tone": "calm"}


async def open_as(gateway, revision, **capabilities):
    """The headers of a client's later requests. Those before 2025-06-18 name no revision."""
    headers, params = bearer("alice") | ACCEPT, initialize_params(**capabilities) | {"protocolVersion": revision}
    response = await gateway.http.post("/mcp", json=request(0, "initialize", **params), headers=headers)
    return headers | {"mcp-session-id": response.headers["mcp-session-id"]}


def request(request_id, method="tools/call", **params):
    return {"jsonrpc": "2.0", "id": request_id, "method": method, "params": params}


async def result_in(revision, gateway, server, **result):
    server.intercept = lambda m: m["method"] == "tools/call" and JSONResponse({"id": m["id"], "result": result})
    response = await gateway.http.post("/mcp", json=request(1, name="echo"), headers=await open_as(gateway, revision))
    return response.json()["result"]


async def test_a_block_that_a_revision_lacks_arrives_in_a_type_that_it_has(governing, server):
    gateway = await governing(settings={"loop": False})
    given = {"content": [TEXT, AUDIO, LINK], "com.example/cost": 3}
    latest, middle, oldest = [
        await result_in(revision, gateway, server, **given) for revision in ("2025-06-18", "2025-03-26", "2024-11-05")
    ]
    assert latest.items() >= given.items()
    assert middle["content"][:2] == [TEXT, AUDIO] and json.loads(middle["content"][2]["text"]) == LINK
    assert [block["type"] for block in oldest["content"]] == ["text", "resource", "text"]
    assert oldest["content"][1] == {
        "type": "resource",
        "resource": {"uri": "callgate:audio", "mimeType": "audio/wav", "blob": AUDIO["data"]},
        "annotations": {"priority": 1},
    }


@pytest.mark.parametrize(
    ("revision", "structured", "text", "added"),
    [
        ("2025-03-26", {"a": 1, "b": 2}, "Done.", ['{"a":1,"b":2}']),
        ("2025-03-26", {"a": 1, "b": 2}, '{"b": 2, "a": 1}', []),
        ("2025-03-26", {"result": "Done."}, "Done.", []),
        ("2025-11-25", [1, 2], "Done.", ["[1,2]"]),
        ("2025-11-25", 0, "Done.", ["0"]),
        ("2025-11-25", [1, 2], "[1, 2]", []),
    ],
)
async def test_a_structured_result_that_a_revision_lacks_is_there_once_as_text(
    governing, server, revision, structured, text, added
):
    content = [{"type": "text", "text": text}]
    result = await result_in(revision, await governing(), server, content=content, structuredContent=structured)
    assert "structuredContent" not in result
    assert [block["text"] for block in result["content"]] == [text, *added]


async def test_no_output_schema_is_listed_where_no_result_could_meet_it(governing):
    gateway = await governing()
    for revision, has_it in [("2025-03-26", False), ("2025-06-18", True)]:
        listed = await gateway.http.post(
            "/mcp", json=request(1, "tools/list"), headers=await open_as(gateway, revision)
        )
        assert any("outputSchema" in tool for tool in listed.json()["result"]["tools"]) is has_it


async def test_each_member_of_a_batch_is_governed_recorded_and_answered(governing):
    gateway = await governing(rules=[ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["big"]}])
    headers = await open_as(gateway, "2025-03-26")
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [
        request(1, name="echo", arguments={"text": "Zoë"}),
        request("two", name="big", arguments={"size": 1}),
        notice,
        request(3, "ping"),
        request(4, "no/such"),
        request(5, "initialize", **initialize_params()),
        [request(6, name="echo")],
    ]
    answers = (await gateway.http.post("/mcp", json=batch, headers=headers)).json()
    assert [answer["id"] for answer in answers] == [1, "two", 3, 4, 5, None]
    assert json.loads(answers[0]["result"]["content"][0]["text"]) == {"text": "Zoë"}
    assert answers[1]["result"]["isError"] and answers[2]["result"] == {}
    assert [answer["error"]["code"] for answer in answers[3:]] == [-32601, -32600, -32600]
    assert sorted((each["tool"], each["outcome"]) for each in gateway.audit()) == [
        ("big", "denied"),
        ("echo", "success"),
    ]
    assert (await gateway.http.post("/mcp", json=[notice, notice], headers=headers)).status_code == 202


@pytest.mark.parametrize(
    ("revision", "members", "status", "cause"),
    [("2025-06-18", 1, 400, "no batches"), ("2025-03-26", 0, 400, "empty"), ("2025-03-26", 101, 413, "over 100")],
)
async def test_a_batch_that_is_refused_runs_nothing(governing, server, revision, members, status, cause):
    gateway = await governing()
    batch = [request(n, name="echo") for n in range(members)]
    response = await gateway.http.post("/mcp", json=batch, headers=await open_as(gateway, revision))
    assert (response.status_code, response.json()["error"]["code"]) == (status, -32600)
    assert cause in response.json()["error"]["message"]
    assert (server.calls, len(gateway.audit())) == ([], 1)


async def test_a_member_can_report_progress_and_ask(governing):
    gateway = await governing()
    headers = await open_as(gateway, "2025-03-26", elicitation={})
    batch = [request(1, name="ask"), request(2, name="progress", arguments={"steps": 1}, _meta={"progressToken": "p"})]
    batch[0]["params"]["arguments"], heard = {"rounds": 1}, []
    async with gateway.http.stream("POST", "/mcp", json=batch, headers=headers) as response:
        async for message in events(response):
            heard.append(message.get("method") or f"answer {message['id']}")
            if message.get("method") == "elicitation/create":
                answer = {"jsonrpc": "2.0", "id": message["id"], "result": {"action": "accept"}}
                assert (await gateway.http.post("/mcp", json=[answer], headers=headers)).status_code == 202
    assert sorted(heard) == ["answer 1", "answer 2", "elicitation/create", "notifications/progress"]
    assert sorted(each["outcome"] for each in gateway.audit()) == ["input_required", "success", "success"]


async def test_deleting_a_session_cancels_its_calls_and_no_others(governing, server):
    gateway = await governing(settings={"loop": False})
    ended, other = await open_as(gateway, "2025-11-25"), await open_as(gateway, "2025-11-25")
    calls = [
        asyncio.create_task(gateway.http.post("/mcp", json=request(1, name="hang"), headers=h)) for h in (ended, other)
    ]
    await until(lambda: len(server.calls) == 2)
    assert (await gateway.http.delete("/mcp", headers=ended | bearer("bob"))).status_code == 204
    assert (await gateway.http.post("/mcp", json=request(2, "ping"), headers=ended)).status_code == 200
    assert (await gateway.http.delete("/mcp", headers=ended)).status_code == 204
    await calls[0]
    server.released.set()
    assert "result" in (await calls[1]).json()
    assert sorted(each["outcome"] for each in gateway.audit()) == ["interrupted", "success"]
    assert (await gateway.http.post("/mcp", json=request(2, "ping"), headers=ended)).status_code == 404


async def test_a_client_that_names_no_revision_keeps_structured_results(governing, server):
    gateway, headers = await governing(), bearer("alice") | ACCEPT
    given = {"content": [LINK], "structuredContent": {"a": 1}}
    server.intercept = lambda m: m["method"] == "tools/call" and JSONResponse({"id": m["id"], "result": given})

    listed, result = [
        (await gateway.http.post("/mcp", json=each, headers=headers)).json()["result"]
        for each in (request(1, "tools/list"), request(2, name="echo"))
    ]

    assert any("outputSchema" in tool for tool in listed["tools"])
    assert result["structuredContent"] == {"a": 1} and [block["type"] for block in result["content"]] == ["text"]
