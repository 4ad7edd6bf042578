"""Stored tokens through edits of the settings, and what a user without one is told."""

import mcp_types as types
import pytest
from aiohttp import web

from callgate_gateway.upstreams.credentials.token_store import KEEP_SECONDS
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN
from tests.support.network import tinyproxy

pytestmark = pytest.mark.anyio


async def test_users_of_one_run_see_only_their_own_facts_and_arguments(serve, issuer, service):
    running = await serve("token_exchange", rules=[ALLOW_ALL, ALLOW_BUILTIN])
    await running.reload(jwt=issuer.jwt_settings | {"name_claim": "app"})
    ann, ben = [await issuer.jwt(user, app="helper") for user in ("ann", "ben")]
    service.next("/write", 500)
    for name, arguments in [
        ("gate_remember", {"key": "salary", "value": "private"}),
        ("gate_checkpoint", {"summary": "private"}),
        ("write", {"text": "private"}),
    ]:
        await running.call(name, arguments, agent=ann, run="r")
    await running.call("gate_remember", {"key": "salary", "value": "his own"}, agent=ben, run="r")

    hers, his = [(await running.call("gate_status", agent=jwt, run="r"))["result"] for jwt in (ann, ben)]
    assert (hers["facts"], his["facts"]) == ({"salary": "private"}, {"salary": "his own"})
    assert hers["checkpoint"]["summary"] == "private"
    assert [[each["arguments"] for each in status["unknown_outcomes"]] for status in (hers, his)] == [
        [{"text": "private"}],
        [None],
    ]
    over_http = await running.http.get("/v1/runs/r", headers={"Authorization": f"Bearer {ben}"})
    assert "his own" in over_http.text
    assert "private" not in f"{his}{over_http.text}"
    assert (await running.gateway.runs.status("helper", "r", []))["checkpoint"] == hers["checkpoint"]


async def test_a_models_plan_is_hidden_from_the_runs_other_users(serve, issuer):
    running = await serve("token_exchange", rules=[ALLOW_ALL, ALLOW_BUILTIN])
    await running.reload(jwt=issuer.jwt_settings | {"name_claim": "app"})
    ann, ben = [await issuer.jwt(user, app="helper") for user in ("ann", "ben")]
    await running.call("gate_plan", {"plan": [{"id": "a", "goal": "private"}]}, agent=ann, run="r")
    assert "private" in (await running.error("write", {"text": "x"}, agent=ann, run="r"))["message"]

    asked = {"write": {"text": "x"}, "gate_finish_step": {"id": "a"}, "gate_plan": {"plan": [{"id": "b"}]}}
    errors = [await running.error(name, arguments, agent=ben, run="r") for name, arguments in asked.items()]
    assert {error["code"] for error in errors} == {"denied"}
    assert "private" not in f"{errors}{await running.call('gate_status', agent=ben, run='r')}"


async def test_the_link_is_given_once_and_not_to_a_halted_agent(serve, issuer):
    async with issuer.mcp_upstream() as server:
        running = await serve("authorization_code", mcp=server)
        async with running.mcp() as client:
            text = (await client.call_tool("api_sign_in", {})).content[0].text
        assert (text.count("/console/connect/"), "The tool said" in text) == (1, False)
        (
            await running.admin("POST", "/halts", {"scope": "agent", "name": "alice", "reason": "test"})
        ).raise_for_status()
        assert [await running.outcome(name) for name in ("api_sign_in", "api_echo")] == ["halted"] * 2


async def test_a_new_client_secret_signs_nobody_out(serve, sign_in, redis_store):
    running = await serve("authorization_code", store=redis_store)
    await sign_in(running, "alice")
    auth = running.api["auth"] | {"client_secret": "the-next-client-secret"}
    assert await running.reload(upstreams={"api": running.api | {"auth": auth}}) == ""
    await running.restart()
    assert await running.outcome("read") == "success"
    newcomer = await serve("authorization_code", auth, store=redis_store)
    assert await newcomer.outcome("write") == "success"


async def test_tokens_of_an_upstream_without_auth_can_still_be_revoked(serve, sign_in, service, store):
    running = await serve("authorization_code", **store)
    for user in ("alice", "bob"):
        await sign_in(running, user)
    assert await running.reload(upstreams={"api": {"url": service.url}}) == ""
    answer = await running.admin("POST", "/tokens/revoke", {"user": "alice"})
    assert answer.json() == {"revoked": [{"upstream": "api", "user": "alice", "at_issuer": False}]}
    assert [each["user"] for each in (await running.admin("GET", "/tokens")).json()["tokens"]] == ["bob"]
    assert await running.reload(upstreams={"api": running.api}) == ""
    assert [await running.outcome("read", agent=user) for user in ("alice", "bob")] == ["tool_error", "success"]


async def test_a_token_under_a_new_key_does_not_outlast_its_listing(serve, sign_in, clock):
    running = await serve("authorization_code")
    await sign_in(running, "alice")
    clock.advance(KEEP_SECONDS - 1000)
    assert await running.reload(token_key="a" * 32) == ""
    assert await running.outcome("read") == "success"
    clock.advance(2000)
    assert (await running.admin("GET", "/tokens")).json()["tokens"] == []
    assert "must first sign in" in (await running.error("write"))["message"]


async def test_a_wrong_address_names_its_setting(serve, api):
    api.always("/tokn", lambda _: web.Response(status=404))
    for path in ("oauth-authorization-server", "openid-configuration", "oauth-protected-resource"):
        api.always(f"/.well-known/{path}", 404)
    for auth, words in [
        ({"token_url": f"{api.url}/tokn"}, "check auth.token_url"),
        ({"issuer": api.url}, "found at auth.issuer"),
        ({"issuer": None}, "set auth.issuer or auth.token_url"),
    ]:
        running = await serve("client_credentials", auth, upstream={"url": api.url})
        for name in ("read", "write"):  # The second is answered while the SDK backs off.
            error = await running.error(name)
            assert (words in error["message"], error["retryable"]) == (True, False), error


async def test_only_the_log_has_the_issuers_description(serve, issuer, api, caplog):
    running, jwt = await serve("token_exchange", {"token_url": f"{api.url}/token"}), await issuer.jwt("ann")
    refusal = {"error": "invalid_scope", "error_description": f"No such scope\nfor {jwt}"}
    api.always("/token", lambda _: web.json_response(refusal, status=400))
    assert "No such scope" not in str(await running.error("read", agent=jwt))
    assert "It said: 'No such scope for [redacted]'" in caplog.text


async def test_the_issuer_is_reached_through_the_upstreams_proxy(serve, tmp_path):
    async with tinyproxy(tmp_path, "BasicAuth gate letmein") as port:
        running = await serve("client_credentials", upstream={"proxy": f"http://gate:letmein@127.0.0.1:{port}"})
        assert await running.outcome("read") == "success"
        running = await serve("client_credentials", upstream={"proxy": f"http://127.0.0.1:{port}"})
        error = await running.error("read")
        assert error["executed"] == "no"
        assert "authorization server is unavailable (the proxy wants a login" in error["message"]


@pytest.mark.parametrize("legacy", [False, True])
async def test_each_user_is_listed_their_own_resources(serve, issuer, legacy):
    async def list_resources(ctx, _):
        facts = await issuer.introspect(ctx.request.headers["authorization"].removeprefix("Bearer "))
        return types.ListResourcesResult(resources=[types.Resource(name="notes", uri=f"notes://{facts['sub']}")])

    async with issuer.mcp_upstream(legacy) as server:
        server.server.add_request_handler("resources/list", types.PaginatedRequestParams, list_resources)
        rule = {"id": "notes", "decision": "allow", "agents": ["*"], "resources": ["*"]}
        running = await serve("token_exchange", mcp=server, rules=[ALLOW_ALL, rule])
        await running.reload(jwt=issuer.jwt_settings | {"name_claim": "app"})
        for user in ("ann", "ben", "ann"):
            async with running.mcp(await issuer.jwt(user, app="helper")) as client:
                assert [each.uri for each in (await client.list_resources()).resources] == [f"notes://{user}"]
        async with running.mcp() as client:
            assert (await client.list_resources()).resources == []
