import asyncio

import pytest

from tests.support.gateway import tool
from tests.support.http_service import DROP

REFUNDS = {"id": "refunds", "per": "run", "tools": ["refund"], "sum": {"of": "args.amount", "max": 500}}


@pytest.fixture
def limited(start):
    tools = tool("read", loop=False), tool("refund", "POST", loop=False)
    return lambda *limits, **more: start(*tools, policy={"limits": list(limits)}, **more)


async def test_racing_calls_never_overspend(limited, api):
    gateway = await limited(REFUNDS)
    outcomes = await asyncio.gather(*(gateway.outcome("refund", {"amount": 60}, run="r") for _ in range(40)))
    assert sorted(outcomes) == ["budget_exceeded"] * 32 + ["success"] * 8
    assert len(api.received) == 8
    assert await gateway.outcome("refund", {"amount": 20}, run="r") == "success"


async def test_the_agent_gets_a_note_at_eighty_percent_and_a_refusal_that_names_the_limit(limited):
    gateway = await limited({"id": "steps", "per": "run", "calls": 5, "message": "Split the task."})
    notes = [(await gateway.call("read", run="r"))["notes"] for _ in range(5)]
    assert notes[:4] == [[], [], [], ["You have used 4, and the limit steps is 5 calls for this run. Plan to finish."]]
    error = await gateway.error("read", run="r")
    assert (error["code"], error["rule"], error["retryable"]) == ("budget_exceeded", "steps", False)
    assert error["message"].endswith("You have used 5. Split the task.")
    assert gateway.audit()[-1]["rule"] == "steps"
    assert [await gateway.outcome("read", run="r") for _ in range(5)] == ["budget_exceeded"] * 5
    assert await gateway.outcome("read", run="another") == "success"


async def test_a_limit_by_agent_holds_across_invented_runs_and_a_restart(limited):
    gateway = await limited({"id": "total", "per": "agent", "calls": 3})
    assert [await gateway.outcome("read", run=f"r{n}") for n in range(3)] == ["success"] * 3
    await gateway.restart()
    assert (await gateway.outcome("read", run="fresh"), await gateway.outcome("read")) == ("budget_exceeded",) * 2
    assert await gateway.outcome("read", agent="bob") == "success"


async def test_a_window_slides_and_says_how_long_to_wait(limited, clock):
    gateway = await limited({"id": "pace", "per": "agent", "calls": 2, "window": "1m"})
    await gateway.call("read")
    clock.advance(45)
    await gateway.call("read")
    response = await gateway.post("read")
    assert (response.status_code, response.headers["Retry-After"]) == (429, "15")
    clock.advance(15)
    assert (await gateway.outcome("read"), (await gateway.error("read"))["retry_after"]) == ("success", 45)


@pytest.mark.parametrize("arguments", [{"amount": -5}, {"amount": "5"}, {"amount": True}, {"amount": None}, {}])
async def test_an_amount_that_is_negative_or_no_number_is_refused(limited, api, arguments):
    error = await (await limited(REFUNDS)).error("refund", arguments, run="r")
    assert (error["code"], error["rule"], api.received) == ("denied", "refunds", [])
    assert "args.amount must be a number from 0 to 500" in error["message"]


async def test_sums_are_exact(limited):
    gateway = await limited({**REFUNDS, "sum": {"of": "args.amount", "max": 0.3}})
    outcomes = [await gateway.outcome("refund", {"amount": amount}, run="r") for amount in (0.1, 0.2, 1e-9)]
    assert outcomes == ["success", "success", "budget_exceeded"]


async def test_only_a_call_that_did_not_run_gives_back_what_it_reserved(limited, api):
    gateway = await limited(REFUNDS, defaults={"retry": {"attempts": 1}})
    api.next("/refund", 429, DROP)
    outcomes = [await gateway.outcome("refund", {"amount": 500, "n": n}, run="r") for n in range(3)]
    assert outcomes == ["upstream_failed", "upstream_failed", "budget_exceeded"]


async def test_a_call_that_one_limit_refuses_spends_nothing_of_another(limited):
    gateway = await limited(REFUNDS, {"id": "steps", "per": "run", "calls": 1})
    assert await gateway.outcome("refund", {"amount": 501}, run="r") == "budget_exceeded"
    assert await gateway.outcome("read", run="r") == "success"


async def test_a_run_has_a_duration_and_the_implicit_run_has_none(limited, clock):
    gateway = await limited({"id": "time", "per": "run", "duration": "10m"})
    await gateway.call("read", run="r")
    await gateway.call("read")
    clock.advance(540)
    assert (await gateway.call("read", run="r"))["notes"][0].startswith("60 s are left")
    clock.advance(61)
    assert (await gateway.outcome("read", run="r"), await gateway.outcome("read")) == ("budget_exceeded", "success")


async def test_a_duration_by_agent_is_time_spent_in_calls(limited, api, clock):
    gateway = await limited({"id": "time", "per": "agent", "duration": "10s"})
    api.always("/read", lambda _: clock.advance(6) or {})
    assert [await gateway.outcome("read", run=f"r{n}") for n in range(3)] == ["success", "success", "budget_exceeded"]


async def test_the_implicit_run_never_locks_a_key_out(limited, clock):
    gateway = await limited({"id": "steps", "per": "run", "calls": 1})
    await gateway.call("read")
    assert (await gateway.error("read"))["retry_after"] == 3600
    clock.advance(3600)
    assert await gateway.outcome("read") == "success"


async def test_spending_lasts_until_thirty_days_after_the_runs_last_call(limited, clock):
    gateway = await limited(REFUNDS)
    await gateway.call("refund", {"amount": 500}, run="r")
    for _ in range(3):
        clock.advance(29 * 86_400)
        await gateway.call("read", run="r")
    assert await gateway.outcome("refund", {"amount": 1}, run="r") == "budget_exceeded"
    clock.advance(31 * 86_400)
    assert await gateway.outcome("refund", {"amount": 1}, run="r") == "success"
