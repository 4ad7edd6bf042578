"""Reviewing runs that have plans, child calls and rollbacks."""

import re

import pytest

from callgate_gateway.analysis.review.origins import trace
from callgate_gateway.analysis.review.report import compare_runs
from callgate_gateway.analysis.review.runs import recent_runs
from tests.support.price_list import RULES, TOOLS, pricing, serve_prices


class Task:
    def __init__(self, gateway, run):
        self.gateway, self.run = gateway, run

    async def plan(self, *steps, **more):
        (await self.gateway.runs("POST", body={"id": self.run, "plan": steps, **more})).raise_for_status()
        return self

    async def set(self, sku, price):
        return await self.gateway.outcome("set_price", {"sku": sku, "price": price}, run=self.run)

    async def finish(self, step):
        return await self.gateway.outcome("gate_finish_step", {"id": step}, run=self.run)


@pytest.fixture
def prices(api):
    return serve_prices(api)


@pytest.fixture
async def gateway(start, prices):
    return await start(*TOOLS, rules=RULES)


async def test_a_wrong_plan_a_wrong_execution_and_a_changed_environment_are_told_apart(
    gateway, api, prices, story, reading
):
    task = await Task(gateway, "skipped").plan(pricing("a", 5))
    await task.finish("price-a")

    task = await Task(gateway, "mistyped").plan(pricing("a", 6, input={"price": 6}))
    await task.set("a", 60)
    await task.finish("price-a")

    task = await Task(gateway, "contradictory").plan(pricing("a", 7, input={"price": 70}))
    await task.set("a", 70)
    await task.finish("price-a")

    task = await Task(gateway, "delegated").plan(pricing("a", 3, input={"price": 3}))
    await task.finish("price-a")
    await gateway.runs("POST", body={"id": "helper", "parent": "delegated"})
    await Task(gateway, "helper").set("a", 30)
    await task.finish("price-a")

    task = await Task(gateway, "overwritten").plan(pricing("a", 8))
    await task.set("a", 8)
    prices["a"] = 99
    await task.finish("price-a")
    await task.finish("price-a")

    task = await Task(gateway, "ignored").plan(pricing("a", 9))
    api.next("/set_price", {"saved": True})
    await task.set("a", 9)

    announcing = {"id": "tell", "goal": "Tell.", "tools": ["announce"], "needs": ["price-a"]}
    for run, steps in (("incomplete", []), ("too early", [announcing])):
        await Task(gateway, run).plan(pricing("a", 10), *steps)
        await gateway.call("announce", run=run)

    await gateway.call("gate_plan", {"plan": [pricing("a", 11, tools=["no_such_tool"])]}, run="refused")

    await Task(gateway, "no output").plan(pricing("a", 99, output_schema={"type": "object"}))
    await gateway.runs("POST", "/no output/finish_step", {"id": "price-a", "output": 1})

    await Task(gateway, "outage").plan(pricing("a", 99))
    api.always("/get_price", 503)
    await gateway.runs("POST", "/outage/finish_step", {"id": "price-a"})

    expected = {
        "skipped": ("wrong execution", "step not done"),
        "mistyped": ("wrong execution", "input not followed"),
        "delegated": ("wrong execution", "input not followed"),
        "contradictory": ("wrong plan", "goal not reached"),
        "overwritten": ("changed environment", "changed state"),
        "ignored": ("changed environment", "write did not hold"),
        "incomplete": ("wrong plan", "outside the plan"),
        "too early": ("wrong execution", "outside the plan"),
        "refused": ("wrong plan", "plan refused"),
        "outage": ("changed environment", "check not run"),
        "no output": ("wrong execution", "wrong output"),
    }
    found = {run: story(gateway, run).diagnosis for run in expected}
    assert {run: (each.fault, each.cause) for run, each in found.items()} == expected
    assert "Step 1 sent 60 as price, where the plan has 6." in found["mistyped"].evidence
    listed = {each.run_id: each.diagnosis for each in reading(gateway, recent_runs).runs}
    assert listed["overwritten"] == found["overwritten"]
    assert "changed state" in [row["cause"] for row in reading(gateway, compare_runs)["causes"]]


async def test_a_step_that_is_repaired_or_planned_away_is_not_blamed(gateway, story):
    task = await Task(gateway, "r").plan(pricing("a", 5), pricing("b", 6))
    await gateway.call("announce", run="r")
    assert [await task.finish("price-a"), await task.set("a", 5)] == ["invalid_output", "success"]
    assert [await task.finish("price-a"), await task.finish("price-b")] == ["success", "invalid_output"]
    assert story(gateway).diagnosis.plan_step == "price-b"

    await task.plan(pricing("a", 5), pricing("b", 2))

    told = story(gateway)
    assert told.diagnosis is None
    assert [step.status for step in told.plan.steps.values()] == ["finished", "open"]


async def test_child_calls_are_neither_repeats_nor_the_agents_calls_nor_sources(gateway, api, story, reading):
    api.always("/get_price", {"price": 5, "owner_id": "U-123456"})
    await Task(gateway, "r").set("a", 5)
    await gateway.call("announce", {"user_id": "U-123456"}, run="r")

    told = story(gateway)
    assert [[child.call.purpose for child in step.children] for step in told.timeline] == [["before", "verify"], []]
    assert not any(step.repeat_of for step in told.steps)
    assert reading(gateway, compare_runs)["calls"] == 2
    assert [origin.call_id for origin in reading(gateway, trace, told.steps[-1].call).origins] == [None]


async def test_runs_show_has_the_plan_nested_calls_notes_and_the_rollback(gateway, callgate):
    task = await Task(gateway, "r").plan(pricing("a", 5), pricing("b", 6), constraints=["Both or neither."])
    await task.set("a", 5)
    await task.finish("price-a")
    await task.finish("price-b")
    await gateway.runs("POST", "/r/usage", {"note": "I give up.\x1b[2J"})
    await gateway.runs("POST", "/r/rollback")

    shown = (await callgate("runs", "show", "r", "-c", gateway.config)).out

    for pattern in (
        r"Constraint: Both or neither\.",
        r"price-a +rolled back",
        r"1  set_price .* success  undone",
        r"2  └ before: get_price",
        r"└ undo: set_price .*\"price\": 1",
        r"\d    └ verify: get_price",
        r"Note: I give up\.",
        r"The rollback is complete\. Writes: 1 undone\.",
        r"agent \(step not done\), a wrong execution",
    ):
        assert re.search(pattern, shown), shown
    assert "\x1b" not in shown


async def test_an_earlier_page_of_a_run_knows_of_a_later_rollback(gateway, story):
    await Task(gateway, "r").set("a", 5)
    later = await gateway.call("announce", run="r")
    await gateway.runs("POST", "/r/rollback")

    earlier = story(gateway, before=later["call_id"])
    assert (earlier.steps[0].is_undone, earlier.rollback.action) == (True, "rollback_ended")
