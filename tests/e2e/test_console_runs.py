"""The pages of runs in headless Chromium. One gateway and one browser walk through them all."""

import re

from aiohttp import web

from callgate_gateway.console.pages import runs as run_pages
from tests.e2e.test_console import page as page
from tests.support.failing_runs import RULES, TOOLS, family, play
from tests.support.gateway import KEYS, tool
from tests.support.needs import module

HOLD = {"id": "hold", "decision": "require_approval", "tools": ["pay"]}


async def test_a_reviewer_is_led_to_the_step_that_failed_each_run(start, api, page, monkeypatch):
    expect = module("playwright.async_api").expect
    expect.set_options(timeout=30_000)
    monkeypatch.setattr(run_pages, "PAGE_STEPS", 12)
    gateway = await start(*TOOLS, tool("locked"), rules=RULES)
    await family(gateway, api)
    api.always("/locked", lambda _: web.json_response({"error": "API key revoked"}, status=403))
    await play(gateway, "long", [*["read"] * 3, "flaky", *["read"] * 20, "wipe", "read", "flaky"], "failed")
    await play(gateway, "quiet", ["read"], "failed")
    await play(gateway, "revoked", ["locked"], "failed")
    diagnosis, rows = page.locator("#diagnosis"), page.get_by_role("row")

    await page.goto(f"{gateway.url}/console/runs")
    await page.get_by_label("Operator key").fill(KEYS["admin"])
    await page.keyboard.press("Enter")
    await expect(rows.filter(has_text="revoked")).to_contain_text("environment: credentials")
    await expect(rows.filter(has_text="long")).to_contain_text("environment: outage Step 4")
    await page.get_by_role("link", name="long").click()
    await expect(page.locator("#stretch")).to_contain_text("Steps 16 to 27 of 27")
    await expect(diagnosis.get_by_role("heading", level=2)).to_contain_text("Why it failed environment: outage")
    await expect(page.locator("#earlier li")).to_have_text(["Step 25: wipe policy: denied"])
    await diagnosis.get_by_role("link", name="Step 4").click()
    await expect(page.locator(":target")).to_contain_text(re.compile(r"4\s+flaky"))
    await expect(diagnosis).to_contain_text("environment: outage")
    listed = (await gateway.admin("GET", "/runs?agent=alice&run=long")).json()["runs"]
    assert [(run["diagnosis"]["step"], run["diagnosis"]["earlier"][0]["step"]) for run in listed] == [(4, 25)]

    await page.goto(f"{gateway.url}/console/run?agent=alice&run=quiet")
    await expect(diagnosis).to_contain_text("No cause found")

    await page.goto(f"{gateway.url}/console/runs")
    await page.get_by_label("Id contains").fill("TOP")
    await page.get_by_label("Cause").select_option("outage")
    await page.get_by_role("button", name="Filter").click()
    await expect(rows).to_have_count(2)
    await page.get_by_role("link", name="top", exact=True).click()
    await expect(page.locator("#tree b")).to_have_text(["top", "child", "grandchild", "fine"])
    await diagnosis.get_by_role("link", name="Step 2 of the child run grandchild").click()
    await expect(page.get_by_role("heading", level=1)).to_contain_text("grandchild")
    await expect(page.locator(":target")).to_contain_text("upstream_failed")


async def test_a_runs_page_shows_what_it_waits_for_and_warns_before_a_resume_with_no_budget(start, page):
    expect = module("playwright.async_api").expect
    policy = {"pauses": [{"id": "stuck", "agents": ["alice"], "failures": 1}]}
    gateway = await start(*TOOLS, tool("pay", "POST"), rules=[*RULES, HOLD], policy=policy)
    await gateway.runs("POST", body={"id": "spent", "budget": {"calls": 1}})
    await play(gateway, "spent", ["read", "read"])
    approval = (await gateway.error("pay", run="paying"))["approval_id"]

    await page.goto(f"{gateway.url}/console/run?agent=alice&run=paying")
    await page.get_by_label("Operator key").fill(KEYS["admin"])
    await page.keyboard.press("Enter")
    await expect(page.locator("#waiting")).to_contain_text("pay needs a person's approval", timeout=30_000)
    await gateway.admin("POST", f"/approvals/{approval}/approve", who="approver")
    await page.reload()
    assert "approver approved pay" in await page.locator(".event").last.inner_text()

    await page.goto(f"{gateway.url}/console/run?agent=alice&run=spent")
    assert "no calls left" in await page.locator("#no-budget").inner_text()
    resume = {"agent": "alice", "run": "spent"}
    assert "no calls left" in (await gateway.admin("POST", "/runs/resume", resume)).json()["warning"]
    assert "warning" not in (await gateway.admin("POST", "/runs/resume", resume | {"renew": True})).json()
