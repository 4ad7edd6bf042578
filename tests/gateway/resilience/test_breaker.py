import asyncio

import pytest

from gateway.resilience.breaker import Circuit
from tests.support.gateway import tool
from tests.support.http_service import HANG
from tests.support.waiting import until
from tool_registry.settings import Breaker


@pytest.fixture
async def tripped(start, api):
    gateway = await start(tool("read", alternatives=["cache"]), tool("cache", alternatives=["read"]))
    api.always("/read", 503)
    assert [await gateway.outcome("read") for _ in range(3)] == ["upstream_failed"] * 3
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
