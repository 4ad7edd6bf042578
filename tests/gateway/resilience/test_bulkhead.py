import asyncio

import pytest

from tests.support.gateway import KEYS, tool
from tests.support.http_service import HANG
from tests.support.internals import threads_taken
from tests.support.waiting import until

ALONE = {"alice": {"key": KEYS["alice"]}}


async def hang(gateway, api, name, count):
    api.always(f"/{name}", HANG)
    waiting = len(api.received) + count
    calls = asyncio.gather(*(gateway.outcome(name, {"n": n}) for n in range(count)))
    await until(lambda: len(api.received) == waiting)
    return calls


async def test_a_slow_tool_starves_neither_its_neighbour_nor_another_upstream(start, api):
    upstreams = {"api": {"url": api.url, "concurrency": 4}, "other": {"url": api.url}}
    gateway = await start(tool("slow"), tool("near"), tool("far", upstream="other"), upstreams=upstreams, agents=ALONE)
    slow = await hang(gateway, api, "slow", 3)
    error = await gateway.error("slow", key="k")
    assert (error["code"], error["executed"], error["retryable"]) == ("gateway_unavailable", "no", True)
    near = await hang(gateway, api, "near", 1)
    assert [await gateway.outcome(name) for name in ("near", "far")] == ["gateway_unavailable", "success"]
    api.release()
    assert await slow + await near == ["success"] * 4
    assert await gateway.outcome("slow", key="k") == "success"


async def test_a_full_gateway_refuses_at_once_and_still_obeys_operators(start, api):
    gateway = await start(tool("slow"), tool("quick"), tool("other"), concurrency=2, agents=ALONE)
    slow = await hang(gateway, api, "slow", 2)
    assert await gateway.outcome("quick") == "gateway_unavailable"
    assert (await gateway.admin("POST", "/halts", {"scope": "tool", "name": "other"})).status_code == 200
    api.release()
    await slow
    assert await gateway.outcome("quick") == "success"
    assert len(gateway.audit(outcome="gateway_unavailable")) == 1


@pytest.mark.parametrize(("upstream", "gateway_wide", "calls"), [(256, 1024, 200), (4, 1024, 8), (256, 8, 12)])
async def test_one_agents_slow_calls_leave_others_a_share(start, api, upstream, gateway_wide, calls):
    upstreams = {"api": {"url": api.url, "concurrency": upstream}}
    gateway = await start(tool("slow"), tool("quick"), upstreams=upstreams, concurrency=gateway_wide)
    api.always("/slow", lambda request: {} if "bob" in request.target else HANG)
    greedy = []
    for number in range(calls):
        greedy.append(asyncio.create_task(gateway.call("slow", {"n": number})))
        await until(lambda: len(api.received) + sum(call.done() for call in greedy) == len(greedy))
    assert "your calls" in greedy[-1].result()["error"]["message"]
    assert [await gateway.outcome(name, {"by": "bob"}, agent="bob") for name in ("slow", "quick")] == ["success"] * 2
    api.release()
    assert sum(answer["success"] for answer in await asyncio.gather(*greedy)) >= min(upstream, gateway_wide, calls) / 2


LARGE = {"text": "x" * 9000}


async def test_calls_that_wait_to_be_checked_count_against_their_agents_share(start):
    gateway = await start(tool("save", "PUT", loop=False), concurrency=8)
    async with threads_taken():
        greedy = []
        for _ in range(8):
            greedy.append(asyncio.create_task(gateway.outcome("save", LARGE)))
            await until(lambda: gateway.in_flight() + sum(call.done() for call in greedy) == len(greedy))
        outcome = await gateway.outcome("save", agent="bob")
    await asyncio.gather(*greedy)
    assert outcome == "success"


async def test_a_large_call_does_not_queue_behind_all_those_of_another_agent(start, api):
    gateway = await start(tool("alices", "PUT", loop=False), tool("bobs", "PUT"))
    async with threads_taken() as gates:
        calls = [asyncio.create_task(gateway.outcome("alices", LARGE)) for _ in range(20)]
        await until(lambda: gateway.in_flight() == 20)
        calls.append(asyncio.create_task(gateway.outcome("bobs", LARGE, agent="bob")))
        await until(lambda: gateway.in_flight() == 21)
        gates[0].set()
        assert set(await asyncio.gather(*calls)) == {"success"}
    assert [each.target for each in api.received].index("/bobs") < 10
