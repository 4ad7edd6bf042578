import asyncio

from tests.support.gateway import tool
from tests.support.http_service import HANG
from tests.support.waiting import until


async def hang(gateway, api, name, count):
    api.always(f"/{name}", HANG)
    waiting = len(api.received) + count
    calls = asyncio.gather(*(gateway.outcome(name, {"n": n}) for n in range(count)))
    await until(lambda: len(api.received) == waiting)
    return calls


async def test_a_slow_tool_starves_neither_its_neighbour_nor_another_upstream(start, api):
    upstreams = {"api": {"url": api.url, "concurrency": 4}, "other": {"url": api.url}}
    gateway = await start(tool("slow"), tool("near"), tool("far", upstream="other"), upstreams=upstreams)
    slow = await hang(gateway, api, "slow", 3)
    error = await gateway.error("slow", key="k")
    assert (error["code"], error["executed"], error["retryable"]) == ("gateway_unavailable", "no", True)
    near = await hang(gateway, api, "near", 1)
    assert [await gateway.outcome(name) for name in ("near", "far")] == ["gateway_unavailable", "success"]
    api.release()
    assert await slow + await near == ["success"] * 4
    assert await gateway.outcome("slow", key="k") == "success"


async def test_a_full_gateway_refuses_at_once_and_still_obeys_operators(start, api):
    gateway = await start(tool("slow"), tool("quick"), concurrency=2)
    slow = await hang(gateway, api, "slow", 2)
    assert await gateway.outcome("quick") == "gateway_unavailable"
    assert (await gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"})).status_code == 200
    api.release()
    await slow
    assert await gateway.outcome("quick") == "success"
    assert len(gateway.audit(outcome="gateway_unavailable")) == 1
