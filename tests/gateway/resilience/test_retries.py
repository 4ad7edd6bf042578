import asyncio

import pytest
from aiohttp import web

from callgate_gateway.resilience.retry_budget import RetryBudget
from callgate_gateway.upstreams.delivery import parse_retry_after
from tests.support.gateway import tool, unused_port
from tests.support.http_service import DROP, HANG
from tests.support.waiting import until

NO_BREAKER = {"failures": 10_000}


@pytest.mark.parametrize(
    ("effect", "failure", "sends", "outcome", "executed"),
    [
        *[(effect, failure, 2, "success", "yes") for effect in ("read", "idempotent") for failure in (503, 408, DROP)],
        *[(effect, 429, 2, "success", "yes") for effect in ("read", "write", "irreversible")],
        *[
            (effect, failure, 1, "upstream_failed", "unknown")
            for effect in ("write", "irreversible")
            for failure in (500, 503, 408, DROP)
        ],
        ("read", 404, 1, "tool_error", "yes"),
        ("read", 501, 1, "upstream_failed", "unknown"),
    ],
)
async def test_a_call_is_sent_again_only_as_its_effect_allows(start, api, effect, failure, sends, outcome, executed):
    gateway = await start(tool("work", "PUT", effect=effect))
    await gateway.call("work", {"warm": "the connection, which tempts an HTTP client to resend by itself"})
    api.next("/work", failure)
    assert await gateway.outcome("work") == outcome
    assert len(api.received) - 1 == sends
    assert (gateway.audit()[1]["attempts"], gateway.audit()[1]["executed"]) == (sends, executed)


@pytest.mark.parametrize(("failure", "code"), [(DROP, "upstream_failed"), (HANG, "upstream_timeout")])
async def test_a_write_with_no_answer_is_sent_once_and_the_advice_is_to_check(start, api, failure, code):
    gateway = await start(tool("pay", "POST", timeout="200ms"))
    api.next("/pay", failure)
    error = await gateway.error("pay")
    assert (error["code"], error["executed"], error["retryable"]) == (code, "unknown", False)
    assert "Check whether it did" in error["next_step"]
    assert len(api.received) == 1


async def test_a_write_that_never_left_is_retried_and_names_no_address(start):
    port = unused_port()
    gateway = await start(tool("pay", "POST"), upstreams={"api": {"url": f"http://127.0.0.1:{port}"}})
    error = await gateway.error("pay")
    assert (error["code"], error["executed"], error["retryable"]) == ("upstream_failed", "no", True)
    assert (
        error["message"] == "pay failed after 4 attempts: it could not be reached (the server refused the connection)."
    )


async def test_an_earlier_attempts_unknown_outcome_outlasts_a_later_refusal(start, api):
    gateway = await start(tool("set", "PUT"))
    api.next("/set", DROP, 429, 429, 429)
    assert (await gateway.error("set"))["executed"] == "unknown"


async def test_waits_double_with_jitter(start, api, clock):
    gateway = await start(tool("read", retry={"backoff": "1s"}))
    api.always("/read", 503)
    await gateway.call("read")
    assert [ceiling / 2 <= wait <= ceiling for wait, ceiling in zip(clock.sleeps, [1, 2, 4], strict=True)] == [True] * 3
    assert len({wait / ceiling for wait, ceiling in zip(clock.sleeps, [1, 2, 4], strict=True)}) == 3


async def test_retry_after_is_waited_for_or_handed_on_when_it_passes_the_deadline(start, api, clock):
    gateway = await start(tool("read"))
    api.next("/read", web.Response(status=429, headers={"Retry-After": "7"}))
    assert await gateway.outcome("read") == "success"
    api.next("/read", web.Response(status=429, headers={"Retry-After": "120"}))
    response = await gateway.post("read")
    assert (response.headers["Retry-After"], response.json()["error"]["retry_after"]) == ("120", 120)
    assert clock.sleeps == [7]


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("3", 3), ("Thu, 01 Jan 1970 00:01:40 GMT", 60), ("soon", None), ("-1", None), ("nan", None)],
)
def test_retry_after_is_read_in_both_forms(header, seconds):
    assert parse_retry_after(header, now=40) == seconds


async def test_retries_stay_inside_the_deadline(start, api, clock):
    gateway = await start(tool("read", timeout="5s", retry={"attempts": 50, "backoff": "1s"}))
    api.always("/read", 503)
    await gateway.call("read")
    assert 2 <= len(api.received) <= 4
    assert sum(clock.sleeps) < 5


async def test_an_outage_is_not_multiplied(start, api):
    gateway = await start(tool("read", breaker=NO_BREAKER, retry={"backoff": "1ms"}))
    api.always("/read", 503)
    for number in range(150):
        await gateway.call("read", {"n": number})
    assert len(api.received) == 150 + 100 + 150 // 5


def test_the_retry_budget_comes_back():
    budget = RetryBudget()
    assert sum(budget.take_retry(0) for _ in range(200)) == 100
    assert (budget.take_retry(9), budget.take_retry(10)) == (False, True)


async def test_of_fifty_calls_a_failure_and_a_hang_up_affect_only_themselves(start, api):
    async def answer(received):
        return {"/read?n=0": 500, "/read?n=1": HANG}.get(received.target, {"ok": True})

    gateway = await start(tool("read", retry={"attempts": 1}))
    api.always("/read", answer)
    calls = [gateway.outcome("read", {"n": n}, timeout=1 if n == 1 else 30) for n in range(50)]
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert outcomes[0] == "upstream_failed"
    assert outcomes[2:] == ["success"] * 48
    await gateway.drain()
    assert [record["arguments"] for record in gateway.audit(outcome="interrupted")] == [{"n": 1}]


async def test_the_next_call_works_after_a_hundred_are_cancelled(start, api):
    gateway = await start(tool("read"), tool("other"))
    api.always("/read", HANG)
    calls = [asyncio.create_task(gateway.call("read", {"n": n})) for n in range(100)]
    await until(lambda: len(api.received) == 100)
    for call in calls:
        call.cancel()
    await gateway.drain()
    api.always("/read", {"ok": True})
    assert await gateway.outcome("read") == "success"
