"""Clients' tasks, begun on one replica and followed on another."""

import pytest

from tests.support.gateway import ALLOW_ALL
from tests.support.mcp_server import http_server
from tests.support.mcp_wire import events, legacy, modern, open_session
from tests.support.waiting import until

TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}
ANSWER = {"action": "accept", "content": {"name": "Ada"}}


@pytest.fixture
async def server():
    async with http_server() as fixture:
        yield fixture


@pytest.fixture
async def replicas(fleet, server):
    pair = await fleet(
        *({"name": name, "timeout": "5m"} for name in ("hang", "ask")),
        count=2,
        upstreams={"fx": {"mcp": {"url": server.url}, "prefix": ""}},
        rules=[ALLOW_ALL, {"id": "no-exit", "decision": "deny", "tools": ["exit"]}],
        background={"after": "10ms"},
    )
    for each in pair:
        await each.until_listed("hang")
    return pair


async def extension(gateway, method, capabilities=TASKS, **params):
    request = modern(method, capabilities, **params)
    request["headers"]["mcp-name"] = params.get("name") or params.get("taskId", "")
    answer = (await gateway.http.post("/mcp", **request)).json()
    return answer.get("result") or answer["error"]


async def older(gateway, method, session=None, agent="alice", **params):
    request = legacy(session, agent=agent, id=1, method=method, params=params)
    answer = (await gateway.http.post("/mcp", **request)).json()
    return answer.get("result") or answer["error"]


async def until_status(ask, gateway, task_id, status):
    async def reached():
        task = await ask(gateway, "tasks/get", taskId=task_id)
        return task["status"] == status and task

    return await until(reached)


async def test_a_slow_call_is_a_task_that_only_its_agent_can_follow(replicas, server):
    one, other = replicas
    assert (await extension(one, "tools/call", name="echo"))["resultType"] == "complete"
    task = await extension(one, "tools/call", name="hang", arguments={"n": 1})
    assert (task["resultType"], task["status"]) == ("task", "working")
    task_id = task["taskId"]

    for method in ("tasks/get", "tasks/update", "tasks/cancel"):
        assert (await extension(other, method, agent="bob", taskId=task_id))["code"] == -32602
        assert (await extension(other, method, taskId=task_id.partition(".")[0]))["code"] == -32602
        assert (await extension(other, method, {}, taskId=task_id))["code"] == -32021
    assert (await extension(other, "tasks/list"))["code"] == -32601

    server.released.set()
    assert (await until_status(extension, other, task_id, "completed"))["result"]["structuredContent"] == {"n": 1}


async def test_a_question_is_answered_on_another_replica_in_both_designs(replicas):
    one, other = replicas
    task_id = (await extension(one, "tools/call", TASKS | {"elicitation": {}}, name="ask"))["taskId"]
    [key] = (await until_status(extension, other, task_id, "input_required"))["inputRequests"]
    await extension(other, "tasks/update", taskId=task_id, inputResponses={key: ANSWER, "unasked": {}})
    ended = await until_status(extension, other, task_id, "completed")
    assert ended["result"]["structuredContent"]["answers"] == {"name": ANSWER}

    session = await open_session(one, elicitation={})
    task_id = (await older(one, "tools/call", session, name="ask", task={}))["task"]["taskId"]
    waiting = legacy(session, id=2, method="tasks/result", params={"taskId": task_id})
    async with other.http.stream("POST", "/mcp", **waiting) as response:
        stream = events(response)
        answer = {"id": (await anext(stream))["id"], "result": ANSWER}
        assert (await other.http.post("/mcp", **legacy(session, agent="bob", **answer))).status_code == 400
        assert (await other.http.post("/mcp", **legacy(session, **answer))).status_code == 202
        assert (await anext(stream))["result"]["structuredContent"]["answers"] == {"name": ANSWER}


async def test_cancelling_stops_the_tool_and_does_not_claim_that_it_never_ran(replicas, server):
    one, other = replicas
    new = (await extension(one, "tools/call", name="hang"))["taskId"]
    old = (await older(one, "tools/call", name="hang", arguments={"n": 2}, task={}))["task"]["taskId"]
    await until(lambda: len(server.calls) == 2)

    await extension(other, "tasks/cancel", taskId=new)
    assert (await older(other, "tasks/cancel", taskId=old))["status"] == "cancelled"

    ended = await until_status(extension, other, new, "completed")
    for result in (ended["result"], await older(other, "tasks/result", taskId=old)):
        assert result["_meta"]["dev.callgate/error"]["executed"] == "unknown"
    assert (await older(other, "tasks/get", taskId=old))["status"] == "cancelled"
    assert (await older(other, "tasks/cancel", taskId=old))["code"] == -32602
    await until(lambda: server.cancelled == ["hang", "hang"])


async def test_refused_calls_are_tasks_too_and_the_list_is_paged_and_bounded(replicas, monkeypatch):
    monkeypatch.setattr("callgate_gateway.api.mcp.tasks.PAGE_TASKS", 2)
    monkeypatch.setattr("callgate_gateway.api.mcp.task_records.MAX_LISTED", 3)
    one, other = replicas
    tasks = [(await older(one, "tools/call", name="exit", arguments={"n": n}, task={}))["task"] for n in range(4)]
    assert all(task["status"] == "failed" and "denied" in task["statusMessage"] for task in tasks)
    assert (await older(other, "tasks/result", taskId=tasks[-1]["taskId"]))["isError"]

    first = await older(other, "tasks/list")
    rest = await older(other, "tasks/list", cursor=first["nextCursor"])
    assert {task["taskId"] for task in first["tasks"] + rest["tasks"]} == {task["taskId"] for task in tasks[1:]}
    assert "nextCursor" not in rest
    assert (await older(other, "tasks/get", taskId=tasks[0]["taskId"]))["code"] == -32602
    assert (await older(other, "tasks/list", agent="bob"))["tasks"] == []


async def test_a_write_whose_result_was_never_fetched_is_not_made_again(replicas, server):
    one, other = replicas
    server.released.set()
    call = {"name": "hang", "_meta": {"dev.callgate/run": "work"}}
    task_id = (await older(one, "tools/call", task={}, **call))["task"]["taskId"]
    await until_status(older, other, task_id, "completed")
    await older(other, "tasks/list")
    await older(other, "tools/call", **call)
    assert len(server.calls) == 1
