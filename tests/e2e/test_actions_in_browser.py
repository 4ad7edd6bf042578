"""Double clicks, banners and a second tab, in headless Chromium."""

from tests.e2e.test_console import QUIET
from tests.support.gateway import KEYS, tool
from tests.support.needs import module, program


async def test_a_double_click_back_and_a_sign_out_in_another_tab(start):
    api, gateway = module("playwright.async_api"), await start(tool("read"))
    api.expect.set_options(timeout=30_000)
    for name in ("alice", "bob"):
        await gateway.admin("POST", "/halts", {"scope": "agent", "name": name})
    async with api.async_playwright() as playwright:
        as_people_have_it = {"ignore_default_args": ["--disable-back-forward-cache"]}
        browser = await playwright.chromium.launch(executable_path=program("chromium"), args=QUIET, **as_people_have_it)
        tabs = await browser.new_context()
        page, other = await tabs.new_page(), await tabs.new_page()

        async def sign_in():
            await page.get_by_label("Operator key").fill(KEYS["admin"])
            await page.keyboard.press("Enter")
            await page.get_by_role("heading", name="Kill switch").wait_for()

        await page.goto(f"{gateway.url}/console/halts?scope=tool")
        await sign_in()
        # With the page's clock stopped, the second click is soon after the first on any machine.
        tools = await tabs.new_cdp_session(page)
        await tools.send("Animation.enable")
        await tools.send("Animation.setPlaybackRate", {"playbackRate": 0})
        await page.get_by_role("button", name="Resume").first.click()
        await api.expect(page.get_by_role("status")).to_have_text("The halt of the agent alice is lifted.")
        is_hit = "b => { const r = b.getBoundingClientRect(); return document.elementFromPoint(r.x + 9, r.y + 9) == b }"
        assert not await page.get_by_role("button", name="Resume").evaluate(is_hit)
        assert await page.get_by_role("link", name="An upstream").evaluate(is_hit)
        await tools.send("Animation.setPlaybackRate", {"playbackRate": 1})
        await page.get_by_role("button", name="Resume").click(trial=True)

        await page.get_by_role("link", name="Events").click()
        await api.expect(page.get_by_role("row").nth(1)).to_contain_text("Lifted a halt of the agent alice")
        await page.go_back(wait_until="commit")
        await page.get_by_role("heading", name="Kill switch").wait_for()
        assert await page.get_by_role("status").count() == 0

        await page.goto(f"{gateway.url}/console/halts?scope=tool")
        await other.goto(f"{gateway.url}/console/events")
        await other.get_by_role("button", name="Sign out").click()
        await other.get_by_label("Operator key").wait_for()
        await page.get_by_role("button", name="Resume").click()
        await api.expect(page.get_by_role("alert")).to_contain_text("nothing was done")
        await sign_in()
        assert page.url.endswith("/console/halts?scope=tool")
        assert await gateway.outcome("read", agent="bob") == "halted"
        await browser.close()
