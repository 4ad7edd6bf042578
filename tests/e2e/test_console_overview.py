"""The overview in headless Chromium."""

import asyncio

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.summary import read_summary
from tests.e2e.test_console import page as page
from tests.gateway.audit.test_summary import call
from tests.support.gateway import KEYS, tool
from tests.support.needs import module


async def test_each_period_is_exact_on_a_busy_log_and_a_quiet_tool_that_fails_comes_first(start, api, clock, page):
    expect = module("playwright.async_api").expect
    expect.set_options(timeout=30_000)
    gateway = await start(tool("quiet"))
    api.always("/quiet", 401)
    for number in range(2):
        await gateway.call("quiet", {"page": number})
        clock.advance(300)
    ages = [3 * 86_400] * 998 + [7200] * 2000 + [10] * 18_000
    log = AuditLog(gateway.state_folder)
    await [log.begin(call((clock.now() - age) * 1000), synced=False) for age in ages][-1]
    await log.close()
    with AuditReader(gateway.state_folder) as reader:  # A slow machine would otherwise say that it is indexing.
        await asyncio.to_thread(read_summary, reader, 0, 1, 1)

    await page.goto(f"{gateway.url}/console")
    await page.get_by_label("Operator key").fill(KEYS["auditor"])
    await page.keyboard.press("Enter")
    for period, calls in (("15m", "18,002"), ("24h", "20,002"), ("7d", "21,000")):
        await page.get_by_role("link", name=period, exact=True).click()
        await expect(page.locator(".figures dd").first).to_have_text(calls)
    await expect(page.locator("#failing tr").nth(1)).to_contain_text("quiet")
    await expect(page.locator("#failing tr").nth(1)).to_contain_text("10 min ago")
    await page.locator("#failing").get_by_role("link", name="tool_error").click()
    await expect(page.get_by_role("main")).to_contain_text("401")
