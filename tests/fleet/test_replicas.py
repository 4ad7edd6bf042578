"""Three replicas on one Redis act as one gateway."""

import asyncio
from collections import Counter
from itertools import cycle, islice

import pytest

from callgate_gateway.pipeline import poller as following
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, schema, tool
from tests.support.http_service import HANG
from tests.support.waiting import until

PAY = tool("pay", "POST", effect="irreversible", input_schema=schema(amount={"type": "number"}))


def in_turn(replicas, count):
    return enumerate(islice(cycle(replicas), count))


@pytest.mark.parametrize("steps", [["status"], ["read", "edit", "test"], ["missing"]])
async def test_a_loop_is_caught_at_the_same_call_as_on_one(start, fleet, steps):
    tools = [tool(name, "POST") for name in ("status", "read", "edit", "test")]

    async def told(replicas):
        answers = [await each.call(steps[n % len(steps)], run="r") for n, each in in_turn(replicas, 4 * len(steps))]
        return [(answer.get("error", {}).get("code"), answer.get("notes")) for answer in answers]

    alone = await told([await start(*tools)])
    # Two replicas for the cycle, so that each of its calls meets both.
    assert await told((await fleet(*tools))[: 2 if len(steps) == 3 else 3]) == alone
    assert alone[-1][0] == "loop_detected"


@pytest.mark.parametrize(
    "limit", [{"per": "run", "calls": 25}, {"per": "agent", "sum": {"of": "args.amount", "max": 2.5}}]
)
async def test_racing_calls_spend_a_budget_exactly(fleet, api, limit):
    replicas = await fleet(PAY, policy={"limits": [{"id": "budget", **limit}]})
    calls = (each.outcome("pay", {"amount": 0.1, "n": n}, run="r") for n, each in in_turn(replicas, 60))
    assert Counter(await asyncio.gather(*calls)) == {"success": 25, "budget_exceeded": 35}
    assert len(api.received) == 25


async def test_one_idempotency_key_is_one_execution(fleet, api):
    replicas = await fleet(PAY)
    api.next("/pay", HANG)
    calls = [asyncio.create_task(each.call("pay", {"amount": 5}, key="k")) for _, each in in_turn(replicas, 12)]
    await until(lambda: sum(call.done() for call in calls) == 11)
    api.release()
    answers = await asyncio.gather(*calls)
    [first] = [answer for answer in answers if answer["success"]]
    assert {answer["error"]["code"] for answer in answers if answer is not first} == {"in_progress"}
    for replica in replicas:
        assert (await replica.call("pay", {"amount": 5}, key="k"))["replay_of"] == first["call_id"]
    assert len(api.received) == 1


async def test_one_approval_is_one_execution(fleet, api):
    hold = {"id": "ask", "decision": "require_approval", "tools": ["refund"]}
    replicas = await fleet(tool("refund", "POST"), rules=[ALLOW_ALL, hold])
    [approval_id] = {(await each.error("refund", run="r"))["approval_id"] for each in replicas}
    (await replicas[1].admin("POST", f"/approvals/{approval_id}/approve")).raise_for_status()
    outcomes = await asyncio.gather(*(each.outcome("refund", run="r") for _, each in in_turn(replicas, 12)))
    assert Counter(outcomes) == {"success": 1, "approval_required": 11}
    assert len(api.received) == 1


async def test_a_halt_and_its_lifting_reach_every_replica(fleet):
    first, *others = await fleet(tool("look", loop=False))

    async def everywhere(outcome):
        return [await each.outcome("look") for each in others] == [outcome] * 2

    halt = (await first.admin("POST", "/halts", {"scope": "agent", "name": "alice"})).json()
    await until(lambda: everywhere("halted"))
    (await others[0].admin("DELETE", f"/halts/{halt['id']}")).raise_for_status()
    await until(lambda: everywhere("success"))


async def test_a_replica_that_has_missed_its_polls_asks_before_it_lets_a_call_go(fleet, monkeypatch):
    assert following.MAX_AGE_SECONDS < 1
    monkeypatch.setattr(following, "POLL_SECONDS", 3600)
    monkeypatch.setattr(following, "MAX_AGE_SECONDS", 0)
    first, second = await fleet(tool("look"), count=2)
    await first.admin("POST", "/halts", {"scope": "all"})
    assert await second.outcome("look") == "halted"


async def test_a_runs_scope_labels_and_memory_follow_it(fleet):
    tainted = {"id": "tainted", "decision": "deny", "tools": ["pay"], "when": '"web" in run.labels'}
    tools = tool("browse", labels=["web"]), tool("look"), PAY
    first, second, third = await fleet(*tools, rules=[ALLOW_ALL, ALLOW_BUILTIN, tainted])
    assert await third.outcome("pay", {"amount": 1}, run="other") == "success"
    await first.runs("POST", body={"id": "r", "goal": "Shop", "tools": ["browse", "pay"]})
    assert await third.outcome("pay", {"amount": 1}, run="r") == "success"
    assert await second.outcome("look", run="r") == "denied"
    await second.call("browse", run="r")
    assert (await third.error("pay", {"amount": 2}, run="r"))["rule"] == "tainted"
    await third.call("gate_remember", {"key": "size", "value": 42}, run="r")
    status = (await first.call("gate_status", run="r"))["result"]
    assert (status["goal"], status["facts"]) == ("Shop", {"size": 42})


async def test_initialize_on_one_list_on_a_second_and_call_on_the_first(fleet):
    first, second = await fleet(tool("look"), count=2)
    headers = {**bearer("alice"), "Accept": "application/json, text/event-stream"}

    async def send(replica, method, params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return (await replica.http.post("/mcp", json=message, headers=headers)).raise_for_status()

    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    session = (await send(first, "initialize", hello)).headers["mcp-session-id"]
    headers |= {"Mcp-Session-Id": session, "Mcp-Protocol-Version": "2025-11-25"}
    assert '"name":"look"' in (await send(second, "tools/list", {})).text
    await send(first, "tools/call", {"name": "look"})
    assert [record["outcome"] for record in first.audit()] == ["success"]


async def test_every_key_expires_but_the_fleets_own(fleet, redis_server, redis_store):
    limits = [{"id": "steps", "per": "run", "calls": 9}, {"id": "pace", "per": "agent", "calls": 9, "window": "1m"}]
    [replica] = await fleet(PAY | {"labels": ["money"]}, count=1, policy={"limits": limits})
    await replica.call("pay", {"amount": 1}, run="r", key="k")
    keys = redis_server.client.keys(f"{redis_store['prefix']}:*")
    lasting = {key.decode().partition(":")[2] for key in keys if redis_server.client.ttl(key) == -1}
    assert len(keys) > 10
    assert lasting == {"{@}:files", "{@}:@format", "{@}:fingerprint-key"}


async def test_a_halt_stops_a_call_that_was_slow_to_be_admitted(fleet, api, monkeypatch):
    monkeypatch.setattr(following, "POLL_SECONDS", 3600)
    monkeypatch.setattr(following, "MAX_AGE_SECONDS", 0)
    first, second = await fleet(tool("look"), count=2)
    begin = second.gateway.audit.begin

    async def halt_meanwhile(record, *, synced):
        await first.admin("POST", "/halts", {"scope": "all"})
        await begin(record, synced=synced)

    monkeypatch.setattr(second.gateway.audit, "begin", halt_meanwhile)
    assert (await second.outcome("look"), api.received) == ("halted", [])
