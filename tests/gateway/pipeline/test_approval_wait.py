"""Calls that are held open for a person's decision."""

import asyncio
import json

import mcp_types as types
import pytest

from callgate_gateway.core.call import Agent, Api, Call
from tests.support import mcp_wire
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, KEYS, bearer, schema, tool
from tests.support.http_service import HANG
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PAY = tool("pay", "POST", effect="write", input_schema=schema(n={"type": "integer"}, text={"type": "string"}))
LOOK = tool("look", effect="read", input_schema=schema(n={"type": "integer"}))
ASK = {"id": "ask", "decision": "require_approval", "tools": ["pay"]}
RULES = [ALLOW_ALL, ALLOW_BUILTIN, ASK]
WAIT = {"Prefer": "wait=600"}


@pytest.fixture(autouse=True)
def only_signals_wake(monkeypatch):
    monkeypatch.setattr("callgate_gateway.runs.waiting.RECHECK_SECONDS", 600)


@pytest.fixture
def alone(start):
    return lambda **settings: start(PAY, LOOK, **{"rules": RULES, **settings})


@pytest.fixture(params=["embedded", pytest.param("redis", marks=pytest.mark.redis)])
def store(request):
    return {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}


@pytest.fixture
async def replicas(alone, store):
    """The gateway that holds a call, and the one that an operator uses: another, where they can share a store."""
    holder = await alone(**store)
    return holder, await alone(**store) if store else holder


async def waiting(gateway, count=1):
    async def reached():
        listed = (await gateway.admin("GET", "/waiting", who="auditor")).json()
        return listed["total"] == count and listed

    return (await until(reached))["waiting"]


async def hold(gateway, n=1, **options):
    """A call that is waiting, and its approval's id."""
    before = (await gateway.admin("GET", "/waiting")).json()["total"]
    call = asyncio.create_task(gateway.call("pay", {"n": n}, headers=WAIT, **options))
    return call, (await waiting(gateway, before + 1))[-1]["waits_for"]


async def decide(gateway, approval_id, action="approve", **body):
    (await gateway.admin("POST", f"/approvals/{approval_id}/{action}", body)).raise_for_status()


async def test_a_decision_ends_the_wait(replicas, api):
    holder, other = replicas
    (paid, first), (refused, second) = await hold(holder, 1, run="r"), await hold(holder, 2, run="r")
    await decide(other, second, "reject", reason="Too much")
    error = (await refused)["error"]
    assert (error["code"], "Too much" in error["message"], api.received) == ("denied", True, [])
    await decide(other, first)
    assert (await paid)["success"]
    assert [each.json for each in api.received] == [{"n": 1}]
    logged = [(each["outcome"], each["approved_by"]) for each in holder.audit() if each["approval_id"] == first]
    assert logged == [("approval_required", None), ("success", "admin")]
    shown = (await other.call("gate_status", run="r"))["result"]["approvals"]
    assert [(each["approval_id"], each["status"], each["reason"]) for each in shown] == [
        (first, "used", None),
        (second, "rejected", "Too much"),
    ]


async def test_halts_and_ended_runs_end_the_wait(replicas, api):
    holder, other = replicas
    for run in ("cancelled", "halted"):
        await holder.runs("POST", body={"id": run})
        await holder.runs("POST", body={"id": f"child of {run}", "parent": run})
    (cancelled, _), (halted, _) = (
        await hold(holder, run="child of cancelled"),
        await hold(holder, run="child of halted"),
    )
    await other.runs("PATCH", "/cancelled", {"status": "cancelled"})
    assert "cancelled" in (await cancelled)["error"]["message"]
    assert [each["run_id"] for each in await waiting(holder)] == ["child of halted"]
    await other.admin("POST", "/halts", {"scope": "run", "name": "halted", "agent": "alice"})
    assert (await halted)["error"]["code"] == "halted"
    assert api.received == []


async def test_two_identical_calls_do_not_share_one_approval(replicas, api):
    holder, other = replicas
    (one, approval_id), (two, same) = await hold(holder), await hold(holder)
    assert same == approval_id
    await decide(other, approval_id)
    (done,), (left,) = await asyncio.wait([one, two], return_when=asyncio.FIRST_COMPLETED)
    assert done.result()["success"]

    async def asked_anew():
        return [each for each in await waiting(holder) if each["waits_for"] != approval_id]

    await decide(other, (await until(asked_anew))[0]["waits_for"], "reject")
    assert ((await left)["error"]["code"], len(api.received)) == ("denied", 1)


async def test_a_replica_that_missed_signals_looks_again(alone, redis_store, monkeypatch):
    holder, other = await alone(store=redis_store), await alone(store=redis_store)
    call, approval_id = await hold(holder)
    monkeypatch.setattr("callgate_gateway.store.wakeups._key", lambda name: b"unknown")
    monkeypatch.setattr("callgate_gateway.store.wakeups.KEPT_SIGNALS", 1)
    await decide(other, approval_id)
    await asyncio.gather(*map(other.gateway.waiting.wakeups.signal, "abc"))
    assert (await call)["success"]


async def test_nothing_is_sent_for_a_caller_that_left(alone, api):
    gateway = await alone(approvals={"wait": "10m"})
    session = await mcp_wire.open_session(gateway)
    params = {"name": "pay", "arguments": {"n": 3}}
    requests = [
        gateway.post("pay", {"n": 1}),
        gateway.http.post("/proxy/api/pay", json={"n": 2}, headers=bearer("alice")),
        gateway.http.post("/mcp", **mcp_wire.legacy(session, id=1, method="tools/call", params=params)),
        gateway.http.post("/mcp", **mcp_wire.modern("tools/call", name="pay", arguments={"n": 4})),
    ]
    calls = list(map(asyncio.create_task, requests))
    listed = await waiting(gateway, 4)
    for call in calls:
        call.cancel()
    await waiting(gateway, 0)
    for each in listed:
        await decide(gateway, each["waits_for"])
    await gateway.drain()
    assert api.received == []
    assert await gateway.outcome("pay", {"n": 3}) == "success"  # The approval is still good.


async def test_the_header_outranks_the_setting_and_time_runs_out(alone):
    gateway = await alone(approvals={"wait": "10m"})
    assert await gateway.outcome("pay", headers={"Prefer": "wait=0"}) == "approval_required"
    await gateway.reload(approvals={"wait": "50ms"})
    assert (await gateway.error("pay"))["approval_id"]
    assert "wait: should be less than or equal to 3600" in await gateway.reload(approvals={"wait": "2h"})


async def test_the_reverse_proxy_holds_a_call(alone):
    gateway = await alone()
    call = asyncio.create_task(gateway.http.post("/proxy/api/pay", json={"n": 1}, headers=bearer("alice") | WAIT))
    await decide(gateway, (await waiting(gateway))[0]["waits_for"])
    assert json.loads((await call).json()["body"]) == {"n": 1}


async def test_a_call_is_judged_again_on_the_current_policy_and_keys(alone, api):
    gateway = await alone()
    (denied, first), (revoked, second) = await hold(gateway), await hold(gateway, agent="bob")
    never = {"id": "never", "decision": "deny", "tools": ["pay"], "agents": ["alice"]}
    gateway.write("policies/policy.json", {"rules": [*RULES, never]})
    assert not await gateway.reload(agents={"alice": {"key": KEYS["alice"]}, "bob": {"key": "another-key-0123456789"}})
    await decide(gateway, first)
    await decide(gateway, second)
    assert ((await denied)["error"]["rule"], (await revoked)["error"]["code"]) == ("never", "unauthenticated")
    assert api.received == []


async def test_waiting_takes_no_slot_and_no_agent_takes_the_whole_cap(alone):
    gateway = await alone(concurrency=1, approvals={"max_waiting": 4})
    assert await gateway.outcome("pay", {"text": "x" * 70_000}, headers=WAIT) == "approval_required"
    calls = [await hold(gateway, n) for n in range(3)]
    assert await gateway.outcome("pay", {"n": 3}, headers=WAIT) == "approval_required"
    calls.append(await hold(gateway, agent="bob"))
    assert await gateway.outcome("pay", {"n": 2}, agent="bob", headers=WAIT) == "approval_required"
    assert await gateway.outcome("look") == "success"
    assert (await gateway.admin("GET", "/waiting", params={"agent": "bob"})).json()["total"] == 1
    for call, approval_id in calls:
        await decide(gateway, approval_id)
        assert (await call)["success"]


async def test_a_request_that_expires_ends_the_wait(alone, clock):
    gateway = await alone(approvals={"pending_for": "1h"})
    await gateway.call("pay", {"n": 1}, run="r")
    clock.advance(3599.9)
    call = asyncio.create_task(gateway.error("pay", {"n": 1}, run="r", headers=WAIT))
    await until(lambda: len(gateway.audit()) == 2)
    clock.advance(1)
    assert (await call)["code"] == "approval_required"
    assert (await gateway.call("gate_status", run="r"))["result"]["approvals"][0]["status"] == "expired"


async def test_stopping_answers_those_who_wait(alone):
    gateway = await alone()
    async with mcp_wire.own_client(gateway) as http:
        call = asyncio.create_task(http.post("/v1/tools/pay", headers=bearer("alice") | WAIT))
        (listed,) = await waiting(gateway)
        await gateway.stop()
        response = await call
    assert response.json()["error"]["approval_id"] == listed["waits_for"]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_that_can_open_links_gets_the_consoles(alone, api, mode):
    gateway, links = await alone(approvals={"wait": "10m"}, public_url="https://gate.example"), []

    async def open_link(_, params):
        links.append(params.url)
        return types.ElicitResult(action="accept")

    async with gateway.mcp(mode=mode, elicitation_callback=open_link) as client:
        call = asyncio.create_task(client.call_tool("pay", {"n": 1}))
        await until(lambda: links)
        approval_id = (await waiting(gateway))[0]["waits_for"]
        assert (links, api.received) == ([f"https://gate.example/console/approvals/{approval_id}"], [])
        await decide(gateway, approval_id)
        assert not (await call).is_error
        await gateway.reload(approvals={"wait": 0})
        assert (await client.call_tool("pay", {"n": 2})).is_error
    assert (len(links), len(api.received)) == (1, 1)


async def test_status_pages_through_every_step(alone, store):
    gateway = await alone(**store)
    for n in range(62):
        await gateway.call("look", {"n": n}, run="r")
    await gateway.call("look", {"n": -1}, run="r", agent="bob")
    pages = [(await gateway.call("gate_status", run="r"))["result"]]
    while cursor := pages[0]["earlier_steps"]:
        pages.insert(0, (await gateway.call("gate_status", {"before": cursor}, run="r"))["result"])
    assert [len(page["recent_steps"]) for page in pages] == [12, 20, 20, 10]
    assert [step["arguments"]["n"] for page in pages for step in page["recent_steps"]] == list(range(62))


async def test_status_lists_a_write_while_it_is_open(alone, api):
    gateway = await alone(rules=[ALLOW_ALL, ALLOW_BUILTIN])
    api.next("/pay", HANG)
    call = asyncio.create_task(gateway.call("pay", run="r"))
    await until(lambda: api.received)
    (listed,) = (await gateway.call("gate_status", run="r"))["result"]["open_calls"]
    api.release()
    assert listed["call_id"] == (await call)["call_id"]
    assert (await gateway.call("gate_status", run="r"))["result"]["open_calls"] == []


async def test_status_lists_a_read_in_the_background(alone, api):
    gateway = await alone()
    api.next("/look", HANG)
    begun = await gateway.call("look", run="r", headers={"Prefer": "respond-async"})
    listed = (await gateway.call("gate_status", run="r"))["result"]["open_calls"]
    assert [(each["call_id"], each["tool"]) for each in listed] == [(begun["call_id"], "look")]


async def test_a_report_waits_for_the_decision_and_sends_nothing(replicas, api):
    holder, other = replicas
    approval_id, report = (await holder.error("pay"))["approval_id"], holder.gateway.inbox.report
    for agent, user in (("bob", ""), ("alice", "another user")):
        assert await report(Call(Agent(agent), Api("http"), "gate_wait", user=user), approval_id, 600) is None
    reporting = asyncio.create_task(report(Call(Agent("alice"), Api("http"), "gate_wait"), approval_id, 600))
    await waiting(holder)
    await decide(other, approval_id)
    assert ((await reporting)["status"], api.received) == ("approved", [])
