import asyncio
import json

import pytest

from tests.support.internals import threads_taken
from tests.support.mcp_wire import legacy, open_session
from tests.support.waiting import until


def hang(session):
    return legacy(session, id=7, method="tools/call", params={"name": "hang"})


def cancel(session, request_id=7, **options):
    return legacy(session, method="notifications/cancelled", params={"requestId": request_id}, **options)


async def outcome_of_hang(gateway):
    return (await until(lambda: [r["outcome"] for r in gateway.audit(tool="hang") if r["outcome"] != "running"]))[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_cancelled_call_stops_at_the_tool_and_is_recorded(governing, server, mode):
    gateway = await governing()
    async with gateway.mcp(mode=mode) as client:
        calling = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: server.calls)
        calling.cancel()
        await until(lambda: server.cancelled == ["hang"])
        assert await outcome_of_hang(gateway) == "interrupted"
        assert not (await client.call_tool("echo")).is_error


@pytest.mark.parametrize("then_cancel", [False, True])
async def test_a_legacy_disconnect_is_no_cancel_though_one_may_follow(governing, server, then_cancel):
    gateway = await governing()
    session = "a-session-that-another-replica-minted"
    async with gateway.http.stream("POST", "/mcp", **hang(session)):
        await until(lambda: server.calls)
    assert await gateway.outcome("echo") == "success"  # By now the gateway has seen the disconnect.
    if then_cancel:
        await gateway.http.post("/mcp", **cancel(session))
    else:
        server.released.set()
    assert await outcome_of_hang(gateway) == ("interrupted" if then_cancel else "success")


@pytest.mark.parametrize("has_session", [True, False])
async def test_only_the_same_agent_session_and_id_can_cancel(governing, server, has_session):
    gateway = await governing()
    session, other = await open_session(gateway) if has_session else None, await open_session(gateway)
    async with gateway.http.stream("POST", "/mcp", **hang(session)) as response:
        await until(lambda: server.calls)
        for unrelated in (cancel(session, agent="bob"), cancel(other), cancel(None), cancel(session, "7")):
            assert (await gateway.http.post("/mcp", **unrelated)).status_code == 202
        server.released.set()
        assert json.loads(await response.aread())["id"] == 7
    assert await outcome_of_hang(gateway) == "success"
    assert gateway.audit()[0]["run_id"] == "implicit"


async def test_a_cancelled_legacy_request_ends_as_cancelled(governing, server):
    gateway = await governing()
    async with gateway.http.stream("POST", "/mcp", **hang("session")) as response:
        await until(lambda: server.calls)
        await gateway.http.post("/mcp", **cancel("session"))
        assert json.loads(await response.aread())["error"]["code"] == -32800


async def test_a_call_cancelled_before_it_is_sent_is_never_sent(governing, server):
    gateway = await governing()
    large = legacy("session", id=7, method="tools/call", params={"name": "echo", "arguments": {"text": "x" * 9000}})
    async with threads_taken():
        calling = asyncio.create_task(gateway.http.post("/mcp", **large))
        await until(gateway.in_flight)
        await gateway.http.post("/mcp", **cancel("session"))
    await calling
    [record] = gateway.audit()
    assert (server.calls, record["outcome"], record["executed"]) == ([], "interrupted", "no")
