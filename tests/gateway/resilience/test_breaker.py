import asyncio

import pytest

from callgate_gateway.resilience.breaker import Circuit
from callgate_registry.settings import Breaker
from tests.support.gateway import KEYS, tool, unused_port
from tests.support.http_service import HANG
from tests.support.waiting import until


@pytest.fixture
async def tripped(start, api):
    gateway = await start(tool("read", alternatives=["cache"]), tool("cache", alternatives=["read"]))
    api.always("/read", 503)
    assert [await gateway.outcome("read", {"page": n}) for n in range(3)] == ["upstream_failed"] * 3
    assert len(api.received) == 12
    api.received.clear()
    return gateway


async def test_three_failed_calls_open_the_circuit_of_that_tool_alone(tripped, api):
    error = await tripped.error("read")
    assert (error["code"], error["executed"], error["retry_after"]) == ("circuit_open", "no", 30)
    assert [offer["tool"] for offer in error["alternatives"]] == ["cache"]
    assert api.received == []
    assert await tripped.outcome("cache") == "success"


async def test_a_tool_whose_circuit_is_open_is_not_offered(tripped, api):
    api.next("/cache", 404)
    assert (await tripped.error("cache"))["alternatives"] == []


async def test_fifty_calls_at_the_end_of_the_cooldown_make_one_probe(tripped, api, clock):
    clock.advance(30)
    api.always("/read", HANG)
    calls = [asyncio.create_task(tripped.outcome("read", {"n": n})) for n in range(50)]
    await until(lambda: sum(call.done() for call in calls) == 49)
    api.release()
    assert sorted(await asyncio.gather(*calls)) == ["circuit_open"] * 49 + ["success"]
    assert len(api.received) == 1
    assert await tripped.outcome("read") == "success"


async def test_a_failed_probe_starts_a_new_cooldown(tripped, api, clock):
    clock.advance(30)
    assert await tripped.outcome("read") == "upstream_failed"
    assert (await tripped.error("read"))["retry_after"] == 30
    assert len(api.received) == 1


@pytest.mark.parametrize("status", [404, 422, 429])
async def test_one_agents_mistakes_do_not_open_the_circuit_for_another(start, api, status):
    gateway = await start(tool("read", retry={"attempts": 1}))
    api.next("/read", *[status] * 10)
    for number in range(10):
        assert (await gateway.error("read", {"n": number}))["detail"] == {"error": f"status {status}"}
    assert await gateway.outcome("read", agent="bob") == "success"


def test_late_success_cannot_close_an_open_circuit(clock):
    circuit = Circuit("read", Breaker(failures=1), clock, lambda: None)
    slow, failing = circuit.admit(), circuit.admit()
    circuit.settle(failing, healthy=False)
    circuit.settle(slow, healthy=True)
    assert circuit.admit() is None


def test_a_probe_whose_caller_left_makes_way_for_another(clock):
    circuit = Circuit("read", Breaker(failures=1), clock, lambda: None)
    circuit.settle(circuit.admit(), healthy=False)
    clock.advance(30)
    circuit.settle(circuit.admit(), healthy=None)
    assert circuit.admit().probe


def test_a_success_resets_the_count(clock):
    circuit = Circuit("read", Breaker(failures=2), clock, lambda: None)
    for healthy in (False, True, False):
        circuit.settle(circuit.admit(), healthy)
    assert circuit.state == "closed"


CAROL = "key-of-carol-0123456789"


@pytest.fixture
async def three(start):
    agents = {name: {"key": key} for name, key in (("alice", KEYS["alice"]), ("bob", KEYS["bob"]), ("carol", CAROL))}
    return lambda *tools, **files: start(*tools, agents=agents, defaults={"retry": {"attempts": 1}}, **files)


def fails_for_bad(request):
    return 500 if "bad" in request.target else {}


async def search(gateway, agent, *words):
    return [await gateway.outcome("search", {"q": word}, agent=agent) for word in words]


async def test_one_agents_failing_searches_open_the_circuit_for_that_agent_alone(three, api, clock):
    gateway = await three(tool("search"))
    api.always("/search", fails_for_bad)
    assert await search(gateway, "alice", "bad1", "bad2", "bad3", "good") == ["upstream_failed"] * 3 + ["circuit_open"]
    assert await search(gateway, "bob", "bad", "good") == ["upstream_failed", "success"]
    assert await search(gateway, "alice", "good") == ["circuit_open"]
    for number in range(5):
        clock.advance(30)
        assert await search(gateway, "alice", f"bad-{number}") == ["upstream_failed"]
    assert await search(gateway, CAROL, "good") == ["success"]
    assert [event["detail"]["agent"] for event in gateway.events()] == ["alice"]


async def test_one_failing_call_is_refused_alone_until_different_calls_fail_too(three, api):
    gateway = await three(tool("search"))
    api.always("/search", fails_for_bad)
    opening = ["upstream_failed"] * 3 + ["circuit_open"]
    for agent in ("alice", "bob"):
        assert await search(gateway, agent, *["bad"] * 4) == opening
    assert await search(gateway, "alice", "good") == ["success"]
    assert await search(gateway, "bob", "bad2", "bad2", "bad3", "good") == ["upstream_failed", "circuit_open"] * 2


async def test_a_call_that_opened_the_circuit_cannot_keep_it_open_by_probing_first(three, api, clock):
    gateway = await three(tool("search"))
    api.always("/search", fails_for_bad)
    assert await search(gateway, "alice", "bad1", "bad2", "bad3", "good") == ["upstream_failed"] * 3 + ["circuit_open"]
    clock.advance(30)
    assert await search(gateway, "alice", "bad1", "bad1", "good") == ["upstream_failed", "circuit_open", "success"]


async def test_it_opens_for_all_when_another_agents_calls_keep_failing_too(three, api, clock):
    gateway = await three(tool("search"))
    api.always("/search", fails_for_bad)
    for agent in ("alice", "bob"):
        assert await search(gateway, agent, "bad1", "bad2", "bad3") == ["upstream_failed"] * 3
    assert await search(gateway, CAROL, "good") == ["circuit_open"]
    clock.advance(30)
    # Those who opened it cannot keep it open by being the first to probe.
    assert await search(gateway, "alice", "bad4") == ["upstream_failed"]
    assert await search(gateway, CAROL, "good") == ["success"]


async def test_it_opens_for_all_when_it_fails_for_one_agent_after_another(three, api):
    gateway = await three(tool("search"))
    api.always("/search", 500)
    for agent in ("alice", "bob", CAROL):
        assert await search(gateway, agent, "a") == ["upstream_failed"]
    assert await search(gateway, "alice", "b") == ["circuit_open"]


async def test_it_opens_for_all_when_connections_fail(three):
    gateway = await three(tool("search"), upstreams={"api": {"url": f"http://127.0.0.1:{unused_port()}"}})
    assert await search(gateway, "alice", "a", "b", "c") == ["upstream_failed"] * 3
    assert await search(gateway, "bob", "a") == ["circuit_open"]
