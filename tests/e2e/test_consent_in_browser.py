"""Connecting an account and signing in to the console, in headless Chromium, with a real authorization server."""

import pytest

from tests.e2e.test_console import QUIET
from tests.support.connecting import crm
from tests.support.consent import link_in
from tests.support.gateway import KEYS
from tests.support.https_proxy import https_proxy
from tests.support.needs import module, program

ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
async def chromium():
    path = program("chromium")
    async with module("playwright.async_api").async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=[*QUIET, ONLY_LOOPBACK])
        yield browser
        await browser.close()


@pytest.fixture
async def page(chromium):
    page = await chromium.new_page(ignore_https_errors=True)
    page.set_default_timeout(60_000)
    yield page
    await page.close()


async def go_to_issuer(page, key):
    await page.get_by_label("Your Callgate key").fill(key)
    await page.get_by_role("button", name="Continue").click()


async def consent(page, account):
    await page.locator("[name=login]").fill(account)
    await page.locator("[name=password]").fill("any")
    await page.get_by_role("button", name="Sign-in").click()
    await page.get_by_role("button", name="Continue").click()
    await page.get_by_role("heading", name="Connected").wait_for()


@pytest.mark.parametrize("store", ["embedded", pytest.param("redis", marks=pytest.mark.redis)])
@pytest.mark.parametrize("kind", ["http", "mcp"])
async def test_a_person_connects_an_account(start, issuer, page, request, kind, store):
    shared = {"store": request.getfixturevalue("redis_store")} if store == "redis" else {}
    async with crm(issuer, kind) as service:
        gateway = await start(*service.tools, **service.settings, **shared)
        await page.goto(link_in(await service.ask(gateway)))
        await go_to_issuer(page, KEYS["alice"])
        await consent(page, "ann")
        await gateway.until_listed("crm_echo")
        assert await gateway.outcome("crm_echo", {"text": "hi"}) == "success"
        assert service.last_account == "ann"


async def test_behind_an_https_proxy_with_the_issuers_tokens(start, issuer, page, tmp_path):
    async with crm(issuer) as service:
        jwt = issuer.jwt_settings | {"operator_roles": {"platform": "admin"}}
        gateway = await start(*service.tools, **service.settings, jwt=jwt)
        ann, operator = await issuer.jwt("ann"), await issuer.jwt("olga", roles=["platform"])
        async with https_proxy(tmp_path / "nginx", gateway.url) as public:
            assert await gateway.reload(public_url=public) == ""
            await page.goto(link_in(await gateway.error("crm_echo", agent=ann)))
            await go_to_issuer(page, ann)
            await page.get_by_role("link", name="Cancel").click()
            await page.get_by_role("heading", name="Access was not granted").wait_for()
            [visit] = await page.context.cookies(public)
            assert (visit["name"].startswith("__Host-"), visit["secure"], visit["httpOnly"]) == (True, True, True)
            await page.get_by_role("link", name="Start again").click()
            await go_to_issuer(page, ann)
            await consent(page, "ann-at-crm")
            assert await gateway.outcome("crm_echo", agent=ann) == "success"

            await page.goto(f"{public}/console/tokens")
            await page.get_by_label("Operator key or token").fill(operator)
            await page.keyboard.press("Enter")
            await page.wait_for_url(f"{public}/console/tokens")
            [session] = await page.context.cookies(page.url)
            assert (session["name"], session["secure"], session["httpOnly"]) == ("callgate_session", True, True)

            form = {"upstream": "crm", "user": "ann"}
            form["form_token"] = await page.locator("[name=form_token]").first.input_value()
            forged = await page.request.post(
                f"{public}/console/tokens/revoke", form=form, headers={"Origin": issuer.url}
            )
            assert forged.status == 403
            await page.get_by_role("row").filter(has_text="ann").get_by_role("button", name="Revoke").click()
            await page.get_by_role("status").filter(has_text="revoked, here and at the issuer").wait_for()
            assert link_in(await gateway.error("crm_echo", agent=ann)).startswith(public)
            assert [event["operator"] for event in gateway.events() if event["action"] == "revoke_token"] == ["olga"]
