"""Connecting a user's account, and revoking it, against a real authorization server."""

import mcp_types as types
import pytest
from mcp.shared.exceptions import MCPError
from yarl import URL

from callgate_gateway.console.connect_links import LINK_SECONDS, VISIT_SECONDS
from tests.support.authorization_server import web_client
from tests.support.connecting import crm
from tests.support.consent import begin, connect, link_in
from tests.support.console import submit
from tests.support.gateway import KEYS


@pytest.fixture
async def service(issuer):
    async with crm(issuer) as service:
        yield service


@pytest.fixture
async def gateway(start, service):
    return await start(*service.tools, **service.settings)


@pytest.fixture
async def browser():
    async with web_client() as client:
        yield client


async def link_for(gateway, agent="alice", **options):
    return link_in(await gateway.error("crm_echo", agent=agent, **options))


async def sign_in(gateway, issuer, agent):
    await connect(issuer, await gateway.error("crm_echo", agent=agent), agent, f"{agent}-at-crm")


async def holders(gateway, **params):
    return [token["user"] for token in (await gateway.admin("GET", "/tokens", params=params)).json()["tokens"]]


def events(gateway, action):
    return [(event["operator"], event["detail"]) for event in gateway.events() if event["action"] == action]


async def test_each_user_connects_their_own_account(gateway, issuer, service):
    error = await gateway.error("crm_echo")
    assert error["executed"] == "no"
    assert link_in(error) == await link_for(gateway) != await link_for(gateway, "bob")
    await connect(issuer, error, "alice", "alice-at-crm")
    assert await gateway.outcome("crm_echo", agent="bob") != "success"
    await sign_in(gateway, issuer, "bob")
    for agent in ("alice", "bob"):
        assert await gateway.outcome("crm_echo", agent=agent) == "success"
        assert service.last_account == f"{agent}-at-crm"
    assert events(gateway, "connect") == [(None, {"upstream": "crm", "user": user}) for user in ("alice", "bob")]


async def test_the_link_is_on_the_configured_address_whatever_the_agent_sends(gateway):
    headers = {"Host": "other.invalid", "X-Forwarded-Host": "other.invalid"}
    assert (await link_for(gateway, headers=headers)).startswith(f"{gateway.url}/console/")
    assert await gateway.reload(public_url="https://gate.invalid") == ""
    assert (await link_for(gateway, headers=headers)).startswith("https://gate.invalid/console/")


@pytest.mark.parametrize(
    ("key", "status", "words"),
    [(KEYS["bob"], 403, "another user"), (KEYS["admin"], 403, "operator"), ("", 401, "not known")],
)
async def test_a_link_is_of_no_use_to_anyone_else(gateway, browser, key, status, words):
    answer = await browser.post(await link_for(gateway), data={"key": key})
    assert (answer.status_code, words in answer.text, list(browser.cookies)) == (status, True, [])


async def test_another_site_cannot_sign_a_visitor_in(gateway, browser):
    headers = {"Sec-Fetch-Site": "cross-site"}
    answer = await browser.post(await link_for(gateway), data={"key": KEYS["alice"]}, headers=headers)
    assert (answer.status_code, list(browser.cookies)) == (403, [])


@pytest.mark.parametrize("has_own_visit", [False, True])
async def test_a_forwarded_authorization_url_connects_nobody(gateway, issuer, browser, has_own_visit):
    async with web_client() as bobs:
        forwarded = await begin(bobs, await link_for(gateway, "bob"), "bob")
    if has_own_visit:
        await begin(browser, await link_for(gateway), "alice")
    answer = await browser.get(await issuer.approve(forwarded, "alice-at-crm"))
    assert (answer.status_code, "did not start" in answer.text) == (403, True)
    assert await holders(gateway) == await issuer.requests() == []


@pytest.mark.parametrize("change", [lambda url: url.update_query(iss="x"), lambda url: url.without_query_params("iss")])
async def test_an_answer_must_name_the_issuer(gateway, issuer, browser, change):
    callback = await issuer.approve(await begin(browser, await link_for(gateway), "alice"), "ann")
    answer = await browser.get(str(change(URL(callback))))
    assert (answer.status_code, "iss " in answer.text) == (502, True)
    assert await holders(gateway) == await issuer.requests() == []


async def test_links_and_visits_expire(gateway, issuer, browser, clock):
    link = await link_for(gateway)
    callback = await issuer.approve(await begin(browser, link, "alice"), "ann")
    clock.advance(VISIT_SECONDS + 1)
    assert "This sign-in has expired" in (await browser.get(callback)).text
    clock.advance(LINK_SECONDS)
    for answer in (await browser.get(link), await browser.post(link, data={"key": KEYS["alice"]})):
        assert (answer.status_code, "This link has expired" in answer.text) == (410, True)
    assert (await browser.get(await link_for(gateway))).status_code == 200


async def test_an_outage_of_the_issuer_is_shown_with_its_cause(gateway, issuer, browser):
    link = await link_for(gateway)
    await issuer.outage(503)
    answer = await browser.post(link, data={"key": KEYS["alice"]})
    assert (answer.status_code, "503" in answer.text) == (502, True)


async def test_the_visitor_is_whom_auth_user_says(start, issuer, browser):
    async with crm(issuer, user="agent.claims.email") as service:
        gateway = await start(*service.tools, **service.settings, jwt=issuer.jwt_settings)
        robot, ann = [await issuer.jwt(name, email="<ann>@example.com") for name in ("robot", "ann")]
        error = await gateway.error("crm_echo", agent=robot)
        assert "&lt;ann&gt;@example.com" in (await browser.get(link_in(error))).text
        for other in (await issuer.jwt("robot", email="eve@example.com"), KEYS["alice"]):
            assert (await browser.post(link_in(error), data={"key": other})).status_code == 403
        await connect(issuer, error, ann, "ann-at-crm")
        assert await gateway.outcome("crm_echo", agent=robot) == "success"


async def test_a_modern_mcp_client_is_asked_to_open_the_link(gateway, issuer):
    async def open_link(_, params):
        await connect(issuer, {"message": params.url}, "alice", "ann")
        return types.ElicitResult(action="accept")

    async with gateway.mcp() as client:
        assert link_in({"message": (await client.call_tool("crm_echo", {})).content[0].text})
    async with gateway.mcp(elicitation_callback=open_link) as client:
        assert not (await client.call_tool("crm_echo", {})).is_error


async def test_a_legacy_mcp_client_gets_the_link_in_an_error(gateway):
    async def unasked(*_):
        raise AssertionError

    async with gateway.mcp(mode="legacy", elicitation_callback=unasked) as client:
        with pytest.raises(MCPError) as raised:
            await client.call_tool("crm_echo", {})
    assert raised.value.code == types.URL_ELICITATION_REQUIRED
    assert [each["url"] for each in raised.value.data["elicitations"]] == [await link_for(gateway)]


async def test_any_replica_takes_the_next_step_and_heeds_a_revocation(start, issuer, service, redis_store, browser):
    first = await start(*service.tools, **service.settings, store=redis_store)
    second = await start(*service.tools, **service.settings, store=redis_store, public_url=first.url)
    callback = await issuer.approve(await begin(browser, await link_for(second), "alice"), "ann")
    assert (await browser.get(callback.replace(first.url, second.url))).status_code == 303
    assert [await each.outcome("crm_echo") for each in (first, second)] == ["success"] * 2
    await issuer.outage(503)  # The token stays good there, so only the gateway can stop its use.
    answer = await first.admin("POST", "/tokens/revoke", {"user": "alice"})
    assert answer.json() == {"revoked": [{"upstream": "crm", "user": "alice", "at_issuer": False}]}
    assert await link_for(second) == await link_for(first)
    assert len(service.upstream.received) == 2


async def test_only_an_admin_revokes_and_nobody_sees_a_token(gateway, issuer):
    for agent in ("alice", "bob"):
        await sign_in(gateway, issuer, agent)
    alices, bobs = [request["answer"] for request in await issuer.requests()]
    listed = (await gateway.admin("GET", "/tokens", who="auditor")).json()["tokens"]
    assert [set(token) for token in listed] == [{"upstream", "user", "since", "renewed"}] * 2
    for who, body, status in [
        ("approver", {"user": "alice"}, 403),
        ("alice", {"user": "alice"}, 401),
        ("admin", {}, 400),
        ("admin", {"user": "carol"}, 404),
        ("admin", {"upstream": "api"}, 404),
        ("admin", {"upstream": "crm", "user": "alice"}, 200),
    ]:
        assert (await gateway.admin("POST", "/tokens/revoke", body, who=who)).status_code == status
    assert await holders(gateway) == ["bob"]
    assert events(gateway, "revoke_token") == [("admin", {"upstream": "crm", "user": "alice", "at_issuer": True})]
    for kind in ("access_token", "refresh_token"):
        assert [(await issuer.introspect(each[kind]))["active"] for each in (alices, bobs)] == [False, True]
        assert alices[kind].encode() not in gateway.stored_bytes()


async def test_revoking_ends_only_that_users_mcp_session(start, issuer):
    async with crm(issuer, "legacy") as service:
        gateway, sessions = await start(**service.settings), []
        for agent in ("alice", "bob"):
            await connect(issuer, await service.ask(gateway, agent), agent, agent)
            await gateway.until_listed("crm_echo")
            assert await gateway.outcome("crm_echo", {"text": "hi"}, agent=agent) == "success"
            sessions.append(service.last_session)
        await gateway.admin("POST", "/tokens/revoke", {"user": "alice"})
        await connect(issuer, await service.ask(gateway), "alice", "alice")
        for agent, before in zip(("alice", "bob"), sessions, strict=True):
            assert await gateway.outcome("crm_echo", {"text": "again"}, agent=agent) == "success"
            assert (service.last_session == before) == (agent == "bob")


async def test_the_console_revokes_the_gateways_own_token(start, issuer):
    async with crm(issuer, grant="client_credentials", **await issuer.register()) as service:
        gateway = await start(*service.tools, **service.settings)
        assert await gateway.outcome("crm_echo") == "success"
        await gateway.http.post("/console/sign-in", data={"key": KEYS["admin"]})
        assert "The gateway's own" in (await gateway.http.get("/console/tokens")).text
        assert (await submit(gateway.http, "/console/tokens/revoke", upstream="crm", user="")).status_code == 303
        assert await holders(gateway) == []


async def test_the_command_lists_and_revokes(gateway, issuer, callgate, monkeypatch):
    await sign_in(gateway, issuer, "alice")
    monkeypatch.setenv("CALLGATE_URL", gateway.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    assert (await callgate("tokens", "list")).out.splitlines()[1].split()[:2] == ["crm", "alice"]
    assert (await callgate("tokens", "revoke")).failed_with("--upstream, --user")
    revoked = await callgate("tokens", "revoke", "--upstream", "crm")
    assert revoked.out.splitlines()[1].split() == ["crm", "alice", "deleted", "revoked"]
    assert (await callgate("tokens", "list", "--json")).json == {"tokens": []}
