import asyncio
import json

import mcp_types as types
import pytest

from tests.support.gateway import KEYS
from tests.support.mcp_wire import events, legacy, modern, open_session, own_client
from tests.support.waiting import until

FORMS = {"elicitation": {}}
ANSWER = {"action": "accept", "content": {"name": "Ada"}}
both_versions = pytest.mark.parametrize("mode", ["auto", "legacy"])


async def give_name(context, params):
    return types.ElicitResult(**ANSWER)


async def ask(gateway, capabilities=FORMS, name="ask", arguments=None, **more):
    request = modern("tools/call", capabilities, name=name, arguments=arguments or {}, **more)
    return (await gateway.http.post("/mcp", **request)).json()


def legacy_ask(session, **arguments):
    return legacy(session, id=1, method="tools/call", params={"name": "ask", "arguments": arguments})


def is_waiting_for_an_answer():
    def awaits_one(work):
        return hasattr(work, "cr_await") and (work.__qualname__ == "OpenQuestions.ask" or awaits_one(work.cr_await))

    return any(awaits_one(task.get_coro()) for task in asyncio.all_tasks())


@both_versions
async def test_rounds_are_each_recorded_and_are_no_loop(governing, mode):
    gateway = await governing({"name": "ask", "output_schema": {"type": "object", "required": ["answers"]}})
    async with gateway.mcp(mode=mode, elicitation_callback=give_name, headers={"X-Run-Id": "task"}) as client:
        result = await client.call_tool("ask", {"rounds": "5"})  # Repaired in every round.
    assert result.structured_content == {
        "callgate_notes": ['rounds: read "5" as 5'],
        "answers": {"name": ANSWER},
        "state": "round.5",
    }
    records = [(record["run_id"], record["outcome"]) for record in gateway.audit()]
    assert records == [("task", "input_required")] * 5 + [("task", "success")]


async def test_state_works_only_for_its_own_agent_tool_and_arguments_and_for_a_while(governing, server, clock):
    gateway = await governing()
    state = (await ask(gateway))["result"]["requestState"]
    expiry, _, rest = state.partition(".")
    for changed in (
        {"agent": "bob"},
        {"name": "echo"},
        {"arguments": {"rounds": 1}},
        {"requestState": "round.1"},
        {"requestState": state.replace("round.1", "round.2")},
        {"requestState": f"{int(expiry) + 1}.{rest}"},
        {"requestState": "é.é.é"},
    ):
        error = (await ask(gateway, **{"requestState": state, **changed}))["error"]
        assert (error["code"], "was not issued for" in error["message"]) == (-32602, True)
    assert len(server.calls) == 1
    assert [record["outcome"] for record in gateway.audit()][1:] == ["malformed_request"] * 7
    await gateway.restart()  # Nothing that checks it is in memory.
    assert (await ask(gateway, requestState=state))["result"]["structuredContent"]["state"] == "round.1"
    clock.advance(601)
    assert "expired" in (await ask(gateway, requestState=state))["error"]["message"]


async def test_callers_that_cannot_answer_are_told_so_and_the_circuit_stays_shut(governing):
    gateway = await governing(settings={"loop": False})
    for _ in range(4):
        error = await gateway.error("ask")
        assert (error["code"], "an MCP client that supports elicitation" in error["detail"]) == ("tool_error", True)
    async with gateway.mcp(mode="legacy") as client:
        result = await client.call_tool("ask")
    assert result.is_error and "an MCP client that supports elicitation" in result.content[0].text


@pytest.mark.parametrize(("declared", "mode"), [({}, "form"), (FORMS, "url"), ({"elicitation": {"url": {}}}, "form")])
async def test_a_question_that_the_client_did_not_declare_is_a_protocol_error(governing, declared, mode):
    error = (await ask(await governing(), declared, arguments={"mode": mode}))["error"]
    assert (error["code"], error["data"]) == (-32021, {"requiredCapabilities": {"elicitation": {mode: {}}}})


async def test_an_upstream_hears_only_of_capabilities_that_the_gateway_can_relay(governing, server):
    declared = {"sampling": {"tools": {}}, "extensions": {"io.modelcontextprotocol/tasks": {}}}
    await ask(await governing(), declared, name="echo")
    (meta,) = [message["params"]["_meta"] for _, message in server.requests if message["method"] == "tools/call"]
    assert meta["io.modelcontextprotocol/clientCapabilities"] == {"sampling": {"tools": {}}}


async def test_only_the_legacy_client_that_was_asked_can_answer(governing):
    gateway = await governing()
    session, other = [await open_session(gateway, elicitation={"url": {}}) for _ in range(2)]
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(session, mode="url")) as response:
        stream = events(response)
        question = await anext(stream)
        assert question["params"]["elicitationId"]
        for who, agent, status in (
            (session, "bob", 400),
            (other, "alice", 400),
            (session, "alice", 202),
            (session, "alice", 400),
        ):
            answer = legacy(who, agent=agent, id=question["id"], result={"action": "accept"})
            assert (await gateway.http.post("/mcp", **answer)).status_code == status
        assert (await anext(stream))["result"]["structuredContent"]["answers"] == {"name": {"action": "accept"}}


@pytest.mark.parametrize("ending", ["refused", "levels deep", "no answer within", "stopped waiting"])
async def test_a_legacy_question_with_no_answer_ends_in_a_tool_error(governing, server, timers, ending):
    gateway = await governing()
    session = await open_session(gateway, **FORMS)
    if ending == "no answer within":
        timers.hurry(600, to=0.05)
    async with own_client(gateway) as http, http.stream("POST", "/mcp", **legacy_ask(session)) as response:
        stream = events(response)
        question = await anext(stream)
        if ending == "refused":
            await http.post("/mcp", **legacy(session, id=question["id"], error={"code": -1, "message": "No"}))
        elif ending == "levels deep":
            await http.post("/mcp", **legacy(session, id=question["id"], result={"a": json.loads("[" * 70 + "]" * 70)}))
        elif ending == "stopped waiting":
            await gateway.stop()
        result = (await anext(stream))["result"]
    assert result["isError"] and ending in result["content"][0]["text"]
    assert len(server.calls) == 1


async def test_a_legacy_client_that_leaves_a_question_leaves_nothing_waiting(governing):
    gateway = await governing()
    session = await open_session(gateway, **FORMS)
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(session)) as response:
        question = await anext(events(response))
        assert is_waiting_for_an_answer()
    await until(lambda: not is_waiting_for_an_answer())
    assert (await gateway.http.post("/mcp", **legacy(session, id=question["id"], result=ANSWER))).status_code == 400


async def test_a_tool_that_never_stops_asking_a_legacy_client_is_given_up(governing, server):
    async with (await governing()).mcp(mode="legacy", elicitation_callback=give_name) as client:
        result = await client.call_tool("ask", {"rounds": 1000})
    assert "still asking after 10 rounds" in result.content[0].text
    assert len(server.calls) == 10


async def test_a_key_revoked_while_a_legacy_question_waits_gets_no_further_round(governing, server):
    gateway = await governing()
    session = await open_session(gateway, **FORMS)
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(session)) as response:
        stream = events(response)
        question = await anext(stream)
        gateway.config.write_text(gateway.config.read_text().replace(KEYS["alice"], new_key := KEYS["alice"] + "-new"))

        async def answered():
            answer = legacy(session, agent=new_key, id=question["id"], result=ANSWER)
            return (await gateway.http.post("/mcp", **answer)).status_code == 202

        await until(answered)
        result = (await anext(stream))["result"]
    assert result["isError"] and "no longer valid" in result["content"][0]["text"]
    assert len(server.calls) == 1


async def test_a_legacy_call_cancelled_between_rounds_gets_no_further_round(governing, server, internals):
    internals.cancel_legacy_calls_between_rounds()
    gateway = await governing()
    session = await open_session(gateway, **FORMS)
    async with gateway.http.stream("POST", "/mcp", **legacy_ask(session)) as response:
        stream = events(response)
        question = await anext(stream)
        await gateway.http.post("/mcp", **legacy(session, id=question["id"], result=ANSWER))
        assert [event async for event in stream] == []
    assert len(server.calls) == 1
