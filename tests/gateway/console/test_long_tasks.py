"""Plans and rollbacks in the console."""

import re

import pytest

from tests.support.console import submit
from tests.support.price_list import RULES, TOOLS, pricing, serve_prices

RUN = {"agent": "alice", "run": "r"}
HOLD_PLANS = {"id": "plans", "decision": "require_approval", "tools": ["gate_plan"]}


@pytest.fixture
async def gateway(start):
    return await start(*TOOLS, rules=[*RULES, HOLD_PLANS])


def shown(page):
    return re.search(r'name="shown" value="(\w+)"', page.text)[1]


async def test_an_admin_rolls_back_what_the_dry_run_showed_and_nothing_else(gateway, api, visitor):
    prices, web = serve_prices(api), await visitor(gateway, "admin")
    await gateway.call("set_price", {"sku": "a", "price": 5}, run="r")
    await gateway.call("announce", run="r")

    preview = await submit(web, "/console/run/rollback", **RUN)
    assert "Undo 1 write" in preview.text and "no_undo" in preview.text and "price: 5" in preview.text
    await gateway.call("set_price", {"sku": "b", "price": 6}, run="r")
    preview = await submit(web, "/console/run/rollback", **RUN, shown=shown(preview))
    assert "have changed since you looked" in preview.text
    assert prices == {"a": 5, "b": 6}

    done = await submit(web, "/console/run/rollback", **RUN, shown=shown(preview))
    assert prices == {"a": 1, "b": 2}
    page = (await web.get(done.headers["location"])).text
    assert "admin began a rollback to the start" in page and "2 undone, 1 left in place" in page


async def test_a_conflict_is_shown_and_can_be_left_in_place(gateway, api, visitor):
    prices, web = serve_prices(api), await visitor(gateway, "admin")
    for sku in "ab":
        await gateway.call("set_price", {"sku": sku, "price": 5}, run="r")
    prices["b"] = 99

    preview = (await submit(web, "/console/run/rollback", **RUN)).text
    assert "conflict" in preview and 'name="shown"' not in preview
    form = RUN | {"skip": re.search(r'name="skip" value="(\w+)"', preview)[1]}
    preview = await submit(web, "/console/run/rollback", **form)
    await submit(web, "/console/run/rollback", **form, shown=shown(preview))

    assert prices == {"a": 1, "b": 99}


async def test_only_an_admin_may_even_try_a_rollback(gateway, api, visitor):
    serve_prices(api)
    await gateway.call("set_price", {"sku": "a", "price": 5}, run="r")
    web, sent = await visitor(gateway, "approver"), len(api.received)

    assert "/run/rollback" not in (await web.get("/console/run", params=RUN)).text
    assert (await submit(web, "/console/run/rollback", **RUN)).status_code == 403
    assert len(api.received) == sent


async def test_a_held_plan_is_a_list_of_steps_whose_words_stay_text(gateway, visitor):
    telling = {"id": "tell", "goal": "<b>Tell\u202e", "tools": ["announce"], "needs": ["price-a"]}
    assert await gateway.outcome("gate_plan", {"plan": [pricing("a", 5), telling]}, run="r") == "approval_required"

    page = (await (await visitor(gateway, "approver")).get("/console/approvals")).text

    first, second = re.search(r'id="plan">(.*?)</ol>', page, re.DOTALL)[1].split("</li>")[:2]
    assert "result.price == 5" in first and "cannot be undone" not in first
    assert "&lt;b&gt;Tell<mark>" in second and "After price-a" in second and "cannot be undone" in second


async def test_a_long_plan_is_listed_whole_or_not_at_all(gateway, visitor):
    steps = [pricing("a", 5, id=f"step-{number}", goal="Price it. " * 40) for number in range(100)]
    assert await gateway.outcome("gate_plan", {"plan": steps}, run="r") == "approval_required"

    for who, allowed in (("approver", {100}), ("auditor", {0, 100})):
        page = (await (await visitor(gateway, who)).get("/console/approvals")).raise_for_status()
        assert page.text.count("Checked by") in allowed
