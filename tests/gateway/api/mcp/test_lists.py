import asyncio

from starlette.responses import JSONResponse

from tests.support.mcp_server import tool
from tests.support.mcp_wire import events, modern, own_client
from tests.support.waiting import until

WANTED = {"toolsListChanged": True, "promptsListChanged": True}


def listen(agent="alice"):
    return modern("subscriptions/listen", agent=agent, notifications=WANTED)


async def problems(gateway):
    return "\n".join((await gateway.status())["warnings"])


async def names(gateway):
    async with gateway.mcp() as client:
        return sorted(entry.name for entry in (await client.list_tools()).tools)


async def test_an_agent_hears_only_of_changes_to_its_own_list_and_never_holds_up_a_stop(governing):
    rules = [
        {"id": "alice", "decision": "allow", "agents": ["alice"], "tools": ["*"]},
        {"id": "bob", "decision": "allow", "agents": ["bob"], "tools": ["echo"]},
    ]
    gateway = await governing(settings={"pin": False}, rules=rules)
    await gateway.tool_names()
    async with (
        own_client(gateway) as http,
        http.stream("POST", "/mcp", **listen("alice")) as for_alice,
        http.stream("POST", "/mcp", **listen("bob")) as for_bob,
    ):
        alice, bob = events(for_alice), events(for_bob)
        for stream in (alice, bob):
            assert (await anext(stream))["params"]["notifications"] == {"toolsListChanged": True}
        await gateway.call("add_tool", {"name": "later"})
        assert (await anext(alice))["method"] == "notifications/tools/list_changed"
        assert "later" in await gateway.tool_names()
        await gateway.stop()
        for stream in (alice, bob):
            assert [event["result"]["resultType"] async for event in stream] == ["complete"]


async def test_a_held_tool_is_announced_when_it_is_accepted(governing):
    gateway = await governing()
    await gateway.tool_names()
    async with gateway.mcp() as client, client.listen(tools_list_changed=True) as subscription:
        await gateway.call("add_tool", {"name": "later"})
        await gateway.until_status(lambda status: "later" in str(status["warnings"]))
        assert "later" not in await names(gateway)
        await gateway.admin("POST", "/tools/accept", {})
        await asyncio.wait_for(anext(aiter(subscription)), 10)
        assert "later" in await names(gateway)


async def test_each_agent_has_a_limit_of_its_own_on_open_streams(governing, internals):
    internals.lower_limit("streams for an agent", 1)
    gateway = await governing()

    async def opens(agent):
        async with gateway.http.stream("POST", "/mcp", **listen(agent)) as response:
            return response.headers["content-type"] == "text/event-stream"

    async with gateway.http.stream("POST", "/mcp", **listen()):
        assert (await opens("alice"), await opens("bob")) == (False, True)
    await until(lambda: opens("alice"))


async def test_seven_tools_in_pages_of_three_all_appear(governing, server):
    server.tools, server.page_size = [tool(f"t{n}", "One of seven.") for n in range(7)], 3
    gateway = await governing()
    assert await names(gateway) == [f"t{n}" for n in range(7)]
    assert await gateway.outcome("t6") == "success"


async def test_a_cursor_that_repeats_for_ever_is_reported(governing, server):
    page = {"tools": [{"name": "echo", "inputSchema": {"type": "object"}}], "nextCursor": "again"}
    server.intercept = lambda m: m["method"] == "tools/list" and JSONResponse({"id": m["id"], "result": page})
    gateway = await governing()
    assert await names(gateway) == ["echo"]
    assert "repeats a cursor" in await problems(gateway)


async def test_a_tool_with_an_invalid_schema_is_set_aside_alone_with_the_reason(governing, server):
    server.tools = [tool("before", "Sound."), tool("broken", "Not.", size={"type": "huge"}), tool("later", "Sound.")]
    gateway = await governing()
    assert await names(gateway) == ["before", "later"]
    assert "broken" in await problems(gateway) and "huge" in await problems(gateway)
    assert await gateway.outcome("later") == "success"
