"""Clients' tasks, begun on one replica and followed on another."""

import asyncio
import time

import pytest

from tests.support.connecting import crm
from tests.support.gateway import ALLOW_ALL, bearer, schema, tool, write_deployment
from tests.support.http_service import HANG
from tests.support.mcp_server import http_server
from tests.support.mcp_wire import events, legacy, modern, open_session
from tests.support.server_process import server_process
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


async def test_a_write_whose_caller_left_before_it_became_a_task_is_not_made_again(start, api):
    gateway = await start(tool("send", "POST", effect="write", timeout="5m"), background={"after": "5m"})

    async def respond(_):
        await api.released.wait()
        return {"receipt": 5}

    api.always("/send", respond)
    request = modern("tools/call", TASKS, name="send")
    request["headers"]["x-run-id"] = "work"
    first = asyncio.create_task(gateway.http.post("/mcp", **request))
    await until(lambda: api.received)
    first.cancel()
    await gateway.http.get("/healthz")  # The hang-up has arrived by the time that a later request is answered.
    api.release()
    await until(lambda: not any("TaskCall" in repr(each) for each in asyncio.all_tasks()))

    assert (await gateway.error("send", run="work"))["code"] == "duplicate_call"
    assert len(api.received) == 1


@pytest.fixture
async def asking(start, api):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["pay"]}]
    tools = tool("pay", "POST", timeout="5m"), tool("report", timeout="5m")
    api.always("/pay", HANG)
    return await start(*tools, rules=rules, approvals={"wait": "5m"}, background={"after": "10ms", "max_calls": 1})


async def approve_what_waits(gateway):
    [waiter] = await until(lambda: gateway.gateway.waiting.waiters)
    (await gateway.admin("POST", f"/approvals/{waiter.waits_for}/approve")).raise_for_status()


async def test_a_modern_client_gets_the_approval_link_and_then_its_task(asking):
    capabilities = TASKS | {"elicitation": {"url": {}}}
    asked = await asyncio.wait_for(extension(asking, "tools/call", capabilities, name="pay"), 10)
    assert "/console/" in asked["inputRequests"]["approval"]["params"]["url"]

    accepted = {"requestState": asked["requestState"], "inputResponses": {"approval": {"action": "accept"}}}
    retry = asyncio.create_task(extension(asking, "tools/call", capabilities, name="pay", **accepted))
    await approve_what_waits(asking)

    assert (await retry)["resultType"] == "task"


async def test_an_older_client_gets_the_approval_link_and_then_its_task(asking):
    session = await open_session(asking, elicitation={"url": {}})
    request = legacy(session, id=1, method="tools/call", params={"name": "pay", "task": {}})
    async with asyncio.timeout(10), asking.http.stream("POST", "/mcp", **request) as response:
        assert "/console/" in (await anext(stream := events(response)))["params"]["url"]
        await approve_what_waits(asking)
        assert [each async for each in stream][-1]["result"]["task"]["status"] == "working"


async def test_a_request_for_a_task_that_is_cancelled_while_it_is_held_sends_nothing(asking, api):
    session = await open_session(asking)
    request = legacy(session, id=1, method="tools/call", params={"name": "pay", "task": {}})
    held = asyncio.create_task(asking.http.post("/mcp", **request))
    [waiter] = await until(lambda: asking.gateway.waiting.waiters)

    await asking.http.post("/mcp", **legacy(session, method="notifications/cancelled", params={"requestId": 1}))
    await asking.admin("POST", f"/approvals/{waiter.waits_for}/approve")
    await held

    assert [record["outcome"] for record in asking.audit()] == ["approval_required"]
    assert not api.received


async def test_a_held_call_takes_no_place_among_the_background_calls(asking):
    held = asyncio.create_task(extension(asking, "tools/call", name="pay"))
    await until(lambda: asking.gateway.waiting.waiters)
    assert (await asking.post("report", headers={"Prefer": "respond-async"})).status_code == 202

    await approve_what_waits(asking)
    await held
    assert (await asking.post("report", headers={"Prefer": "respond-async"})).status_code == 429


async def test_a_call_that_ends_before_it_becomes_a_task_reports_its_progress(start, server):
    upstreams = {"fx": {"mcp": {"url": server.url}, "prefix": ""}}
    gateway = await start({"name": "progress", "timeout": "5m"}, upstreams=upstreams, background={"after": "5m"})
    await gateway.until_listed("progress")
    request = modern("tools/call", TASKS, name="progress", arguments={"steps": 2})
    request["json"]["params"]["_meta"]["progressToken"] = "p"

    *reports, answer = [each async for each in events(await gateway.http.post("/mcp", **request))]

    assert reports and {each["params"]["progressToken"] for each in reports} == {"p"}
    assert answer["result"]["resultType"] == "complete"


@pytest.mark.parametrize("told_by", ["header", "set"])
async def test_users_of_one_agent_share_no_task_or_answer(start, api, issuer, told_by):
    supplied = {"set": {"tenant": "agent.claims.sub"}} if told_by == "set" else {}
    headers = {"caller_headers": {"X-User": "agent.claims.sub"}} if told_by == "header" else {}
    gateway = await start(
        tool("send", "POST", input_schema=schema([], tenant={"type": "string"}), **supplied),
        upstreams={"api": {"url": api.url, **headers}},
        jwt=issuer.jwt_settings | {"name_claim": "app"},
    )
    ann, ben, ann_again = [await issuer.jwt(user, app="helper") for user in ("ann", "ben", "ann")]
    task_id = (await older(gateway, "tools/call", agent=ann, name="send", task={}))["task"]["taskId"]
    assert not (await older(gateway, "tasks/result", agent=ann_again, taskId=task_id)).get("isError")

    assert (await older(gateway, "tasks/list", agent=ben))["tasks"] == []
    for method in ("tasks/get", "tasks/result", "tasks/cancel"):
        assert (await older(gateway, method, agent=ben, taskId=task_id))["code"] == -32602
    path = f"/v1/calls/{task_id.partition('.')[0]}"
    assert [(await gateway.http.get(path, headers=bearer(who))).status_code for who in (ann, ben)] == [200, 404]


async def test_a_task_whose_replica_is_killed_is_unknown_and_not_made_again(tmp_path, start, api, redis_store, clock):
    send = tool("send", "POST", effect="irreversible", timeout="5m")
    api.always("/send", HANG)
    clock.time = time.time()  # The other replica has the real one.
    other = await start(send, store=redis_store)
    (folder := tmp_path / "killed").mkdir()
    config = write_deployment(folder, tools=[send], upstreams={"api": {"url": api.url}}, store=redis_store)
    async with server_process(config) as killed:
        task_id = (await older(killed, "tools/call", name="send", task={}))["task"]["taskId"]
        await until(lambda: api.received)
        await killed.kill()
    clock.advance(600)

    assert (await older(other, "tasks/get", taskId=task_id))["status"] == "failed"
    for result in (
        await older(other, "tasks/result", taskId=task_id),
        (await extension(other, "tasks/get", taskId=task_id))["result"],
    ):
        assert result["_meta"]["dev.callgate/error"]["executed"] == "unknown"
    assert (await older(other, "tools/call", name="send"))["isError"]
    assert len(api.received) == 1


async def test_a_call_for_a_task_gets_the_link_for_signing_in(start, issuer):
    async with crm(issuer) as service:
        gateway = await start(*({**each, "timeout": "5m"} for each in service.tools), **service.settings)
        asked = await extension(gateway, "tools/call", TASKS | {"elicitation": {"url": {}}}, name="crm_echo")
        session = await open_session(gateway, elicitation={"url": {}})
        error = await older(gateway, "tools/call", session, name="crm_echo", task={})

    assert error["code"] == -32042
    assert asked["inputRequests"]["link-1"]["params"]["url"] == error["data"]["elicitations"][0]["url"]
