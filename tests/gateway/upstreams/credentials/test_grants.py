"""Each grant, against a real authorization server."""

import asyncio
from urllib.parse import urlsplit

import pytest
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.pipeline.snapshot_manager import inspect
from tests.support.authorization_server import web_client
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, unused_port
from tests.support.http_service import HANG
from tests.support.identity_provider import private_key, public_jwk
from tests.support.network import Authority, relay
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

GRANTS = ["client_credentials", "token_exchange", "authorization_code"]


async def grants_of(issuer, kind):
    return [each for each in await issuer.requests() if each["grant_type"].endswith(kind)]


@pytest.mark.parametrize("grant", GRANTS)
@pytest.mark.parametrize("kind", ["http", "mcp"])
async def test_a_call_has_its_users_token_and_a_401_renews_it(serve, issuer, service, sign_in, store, grant, kind):
    async with issuer.mcp_upstream(legacy=bool(store)) as server:
        running = await serve(grant, mcp=server if kind == "mcp" else None, **store)
        name, guard = ("api_echo", server.guard) if kind == "mcp" else ("write", service.guard)
        for user in ("ann", "ben"):
            jwt = await issuer.jwt(user)
            if grant == "authorization_code":
                error = await running.error(name, agent=jwt)
                assert error["executed"] == "no"
                assert error["detail"]["elicitations"][0]["url"] in error["message"]
                await sign_in(running, user)
            before = len(guard.accepted)
            assert await running.outcome(name, agent=jwt) == "success"
            used = [each for each in guard.accepted[before:] if each.get("sub") in (user, None)]
            assert used
            assert (used[-1].get("sub") == user) == (grant != "client_credentials")

            await issuer.expire(used[-1]["token"])
            assert await running.outcome(name, {"text": "again"}, agent=jwt) == "success"
            assert jwt not in [*guard.rejected, *(each["token"] for each in guard.accepted)]
        assert len(server.calls if kind == "mcp" else service.received) == 4


async def test_a_private_key_and_a_token_url_are_enough(serve, issuer, service):
    keys = {"keys": [public_jwk("k")]}
    client = await issuer.register(token_endpoint_auth_method="private_key_jwt", jwks=keys)
    pem = private_key("k", "ES256").private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    auth = {**client, "client_secret": None, "private_key": pem, "issuer": None, "token_url": issuer.token_url}
    running = await serve("client_credentials", auth)
    assert await running.outcome("read") == "success"
    assert service.guard.accepted[0]["client_id"] == client["client_id"]


@pytest.mark.parametrize("client", [{}, {"client_id": None, "client_secret": None}], ids=["registered", "dynamic"])
async def test_the_issuer_is_discovered_from_the_upstream(serve, service, sign_in, client):
    running = await serve("authorization_code", {"issuer": None, **client})
    await sign_in(running, "alice")
    assert await running.outcome("read") == "success"
    assert service.guard.rejected == []


async def test_calls_on_two_replicas_cause_one_refresh(serve, issuer, service, sign_in, redis_store):
    replicas = [await serve("authorization_code", store=redis_store) for _ in range(2)]
    await sign_in(replicas[0], "alice")
    assert await replicas[1].outcome("read") == "success"
    for turn in (1, 2):  # The second needs the refresh token that the first was given.
        await issuer.expire(service.guard.accepted[-1]["token"])
        calls = [each.outcome("read", run=f"{turn}-{n}-{each.url}") for each in replicas for n in range(8)]
        assert set(await asyncio.gather(*calls)) == {"success"}
        assert len(await grants_of(issuer, "refresh_token")) == turn


async def test_a_second_401_is_the_answer(serve, service):
    running = await serve("client_credentials")
    service.always("/write", 401)
    assert await running.outcome("write") == "tool_error"
    assert len({each.headers["Authorization"] for each in service.received}) == len(service.received) == 2


async def test_an_outage_stops_only_those_without_a_token(serve, issuer, age_tokens):
    running = await serve("token_exchange")
    ann, ben = await issuer.jwt("ann"), await issuer.jwt("ben")
    assert await running.outcome("write", agent=ann, key="first") == "success"
    [exchange] = await grants_of(issuer, "token-exchange")
    await issuer.outage()
    for number in range(12):
        error = await running.error("read", agent=ben, run=str(number))
        assert (error["code"], error["executed"], error["retryable"]) == ("upstream_failed", "no", True)
        assert "503" in error["message"]
    age_tokens(exchange["answer"], 25)
    assert await running.outcome("read", agent=ann) == "success"
    age_tokens(exchange["answer"], -1)
    assert await running.outcome("read", agent=ann) == "upstream_failed"
    assert await running.outcome("write", agent=ann, key="first") == "success"  # A replay needs no token.


async def test_a_failure_names_its_cause(serve):
    running = await serve("client_credentials", {"client_secret": "not-the-right-secret"})
    error = await running.error("read")
    assert ("invalid_client" in error["message"], error["retryable"]) == (True, False)
    assert "invalid_client" in (await running.status())["upstreams"]["api"]["problem"]
    running = await serve("client_credentials", {"token_url": f"http://127.0.0.1:{unused_port()}/token"})
    assert "refused" in (await running.error("read"))["message"]
    running = await serve("token_exchange")
    assert "used a key" in (await running.error("read"))["message"]


async def test_no_token_for_a_denied_call_and_no_approver_for_one_without_a_token(serve, issuer):
    rules = [
        ALLOW_ALL,
        {"id": "big", "decision": "deny", "tools": ["read"], "when": "args.n > 1"},
        {"id": "ask", "decision": "require_approval", "tools": ["write"]},
    ]
    running = await serve("client_credentials", rules=rules)
    assert await running.outcome("read", {"n": 2}) == "denied"
    assert await issuer.requests() == []
    await issuer.outage()
    assert await running.outcome("write") == "upstream_failed"
    assert (await running.admin("GET", "/approvals")).json()["approvals"] == []


async def test_waiting_for_a_sign_in_is_no_loop(serve, sign_in):
    running = await serve("authorization_code")
    for _ in range(4):
        assert "must first sign in" in (await running.error("read", run="r"))["message"]
    await sign_in(running, "alice")
    assert await running.outcome("read", run="r") == "success"


async def test_tokens_are_never_shown_or_stored_in_the_clear(serve, issuer, service, sign_in, caplog):
    caplog.set_level("DEBUG", "callgate")
    running = await serve("authorization_code")
    for user in ("alice", "bob"):
        await sign_in(running, user)
    answers = [each["answer"] for each in await issuer.requests()]
    tokens = [answer[kind] for answer in answers for kind in ("access_token", "refresh_token")]
    service.always("/read", {"seen": [f"Bearer%20{token}" for token in tokens]})
    assert await running.reload(concurrency=99) == ""
    assert (await running.call("read"))["result"] == {"seen": ["Bearer%20[redacted]"] * 4}
    await running.stop()
    kept = b"".join(path.read_bytes() for path in running.state_folder.rglob("*") if path.is_file())
    assert not [token for token in tokens if token.encode() in kept or token in caplog.text]


async def test_keys_rotate_and_a_lost_one_means_signing_in_again(serve, sign_in, store):
    running = await serve("authorization_code", **store)
    await sign_in(running, "alice")
    for keys in (["a" * 32], ["b" * 32, "a" * 32], ["b" * 32]):
        assert await running.reload(token_key=keys) == ""
        assert await running.outcome("read", run=keys[0] + keys[-1]) == "success"
    await running.reload(token_key="c" * 32)
    assert "must first sign in" in (await running.error("read"))["message"]
    await sign_in(running, "alice")
    assert await running.outcome("read") == "success"


@pytest.mark.parametrize("edit", ["url", "scopes", "client_id", "issuer"])
async def test_an_edit_sends_no_old_token_to_a_new_place(serve, sign_in, api, service, edit):
    running = await serve("authorization_code")
    await sign_in(running, "alice")
    changes = {"scopes": ["write"], "client_id": "other", "issuer": api.url}
    edited = {"url": api.url} if edit == "url" else {"auth": running.api["auth"] | {edit: changes[edit]}}
    assert await running.reload(upstreams={"api": running.api | edited}) == ""
    assert "must first sign in" in (await running.error("read"))["message"]
    assert api.received == service.received == []


async def test_users_of_one_agent_share_no_replay_or_stored_result(serve, issuer, service):
    upstream, rules = {"inline_limit": 1000}, [ALLOW_ALL, ALLOW_BUILTIN]
    running = await serve("token_exchange", upstream=upstream, rules=rules)
    await running.reload(jwt=issuer.jwt_settings | {"name_claim": "app"})
    ann, ben = [await issuer.jwt(user, app="helper") for user in ("ann", "ben")]
    service.next("/write", {"for": "ann"}, {"for": "ben"})
    for user, jwt in [("ann", ann), ("ben", ben)] * 2:
        assert (await running.call("write", agent=jwt, key="same"))["result"] == {"for": user}
    assert [each["sub"] for each in service.guard.accepted] == ["ann", "ben"]

    service.next("/read", {"text": "private " * 500})
    page = {"result_id": (await running.call("read", agent=ann))["result"]["result_id"], "offset": 0}
    assert await running.outcome("gate_read_result", page, agent=ann) == "success"
    assert await running.outcome("gate_read_result", page, agent=ben) == "tool_error"


async def test_users_of_one_agent_have_a_session_each(serve, issuer):
    async with issuer.mcp_upstream(legacy=True) as server:
        upstream = {"session": "shared", "caller_headers": {"X-User": "agent.claims.sub"}}
        running = await serve("token_exchange", {"user": "agent.claims.sub"}, mcp=server, upstream=upstream)
        await running.reload(jwt=issuer.jwt_settings | {"name_claim": "app"})
        for user in ("ann", "ben", "ann"):
            assert await running.outcome("api_echo", agent=await issuer.jwt(user, app="helper")) == "success"
        users = {each["token"]: each["sub"] for each in server.guard.accepted}
        seen = {
            (headers["mcp-session-id"], headers["x-user"], users[headers["authorization"].removeprefix("Bearer ")])
            for headers, _ in server.requests
            if "mcp-session-id" in headers
        }
        assert sorted(each[1:] for each in seen) == [("ann", "ann"), ("ben", "ben")]
        assert len({each[0] for each in seen}) == 2


async def test_a_server_that_lists_only_to_a_user(serve, issuer, sign_in):
    async with issuer.mcp_upstream() as server:
        rule = {"id": "echo", "decision": "allow", "agents": ["alice"], "tools": ["api_echo"]}
        running = await serve("authorization_code", mcp=server, rules=[rule])
        problems = (await inspect(load_deployment(running.config))).problems
        assert [each for each in problems if "only to a user with a token" in each.message and each.warning]
        assert (await running.tool_names(), await running.tool_names("bob")) == (["api_sign_in"], [])
        assert "must first sign in" in (await running.error("api_sign_in"))["message"]
        assert await running.outcome("api_sign_in", agent="bob") == "unknown_tool"

        await sign_in(running, "alice")
        async with running.mcp() as client:
            assert not (await client.call_tool("api_sign_in", {})).is_error
        assert await running.tool_names() == ["api_echo"]

        await running.restart()
        assert await running.outcome("api_echo") == "success"
        oauth = running.gateway.snapshots.snapshot.upstreams["api"].credentials.oauth
        assert [each.user for each in await oauth.signed_in()] == ["alice"]
        assert (await oauth.revoke("alice")).at_issuer
        assert "must first sign in" in (await running.error("api_echo"))["message"]
        assert await oauth.signed_in() == []


async def test_another_name_for_an_unlisted_tool_asks_for_sign_in(serve, issuer, sign_in):
    async with issuer.mcp_upstream() as server:
        rule = {"id": "say", "decision": "allow", "agents": ["alice"], "tools": ["say"]}
        running = await serve("authorization_code", mcp=server, rules=[rule])
        (running.config.parent / "tools").mkdir(exist_ok=True)
        (running.config.parent / "tools/say.yaml").write_text("- {name: say, from: api_echo}")
        await running.restart()
        assert (await running.tool_names(), await running.tool_names("bob")) == (["api_sign_in"], [])
        assert "must first sign in" in (await running.error("say"))["message"]
        await sign_in(running, "alice")
        assert await running.outcome("say") == "success"


async def test_the_issuer_is_reached_with_the_upstreams_tls_settings(serve, issuer, tmp_path):
    authority = Authority(tmp_path / "authority")
    async with relay(urlsplit(issuer.url).port, authority.server_context(mutual=True)) as port:
        auth = {"token_url": f"https://127.0.0.1:{port}/token"}
        running = await serve("client_credentials", auth)
        assert "not signed by a trusted authority" in (await running.error("read"))["message"]
        tls = {"ca_file": authority.file, **authority.issue("client")}
        running = await serve("client_credentials", auth, upstream={"tls": tls})
        assert await running.outcome("read") == "success"


async def test_a_user_whose_grant_has_ended_is_asked_again_and_others_carry_on(serve, issuer, sign_in):
    async with issuer.mcp_upstream(legacy=True) as server:
        running = await serve("authorization_code", mcp=server)
        await sign_in(running, "bob")
        assert await running.outcome("api_echo", agent="bob") == "success"
        await sign_in(running, "alice")
        auth, token = running.api["auth"], (await issuer.requests())[-1]["answer"]["refresh_token"]
        async with web_client(auth=(auth["client_id"], auth["client_secret"])) as http:
            (await http.post(f"{issuer.token_url}/revocation", data={"token": token})).raise_for_status()

        error = await running.error("api_echo")
        assert ("must first sign in" in error["message"], error["executed"]) == (True, "no")
        assert await running.outcome("api_echo", {"text": "still"}, agent="bob") == "success"
        await sign_in(running, "alice")
        assert await running.outcome("api_echo") == "success"


async def test_a_refresh_that_outlasts_its_call_is_kept(serve, issuer, api, service, sign_in, monkeypatch):
    async def slowly(received):
        if b"grant_type=refresh_token" in received.body:
            await api.released.wait()
        headers = {name: received.headers[name] for name in ("Authorization", "Content-Type")}
        async with web_client() as http:
            return (await http.post(issuer.token_url, content=received.body, headers=headers)).json()

    api.always("/token", slowly)
    endpoints = {"token_url": f"{api.url}/token", "authorization_url": f"{issuer.url}/auth"}
    running = await serve("authorization_code", endpoints)
    await sign_in(running, "alice")
    assert await running.outcome("write") == "success"
    await issuer.expire(service.guard.accepted[-1]["token"])
    with monkeypatch.context() as hurried:
        hurried.setattr("callgate_gateway.upstreams.credentials.oauth.WAIT_SECONDS", 0)
        error = await running.error("write", {"n": 2})
    assert ("did not answer in time" in error["message"], error["executed"]) == (True, "no")
    api.release()
    await running.restart()
    assert await running.outcome("write", {"n": 2}) == "success"
    assert len(await grants_of(issuer, "refresh_token")) == 1


async def test_those_who_wait_for_the_issuer_take_no_slots(serve, issuer, api):
    running = await serve(
        "token_exchange", {"token_url": f"{api.url}/token"}, upstream={"url": api.url, "concurrency": 1}
    )
    api.next("/token", {"access_token": "token-of-ann-0123456789"}, HANG)
    ann, ben = await issuer.jwt("ann"), await issuer.jwt("ben")
    assert await running.outcome("read", agent=ann) == "success"
    waiting = asyncio.create_task(running.error("read", agent=ben))
    await until(lambda: len(api.received) == 3)
    assert await running.outcome("write", agent=ann) == "success"
    api.release()
    assert (await waiting)["executed"] == "no"


async def test_signing_in_again_starts_a_new_session_on_every_replica(serve, issuer, sign_in, redis_store):
    async with issuer.mcp_upstream(legacy=True) as server:
        first, second = [await serve("authorization_code", mcp=server, store=redis_store) for _ in range(2)]
        await sign_in(first, "alice")
        assert await second.outcome("api_echo", {"text": "first"}) == "success"
        await issuer.expire((await issuer.requests())[-1]["answer"]["access_token"])
        assert await second.outcome("api_echo", {"text": "refreshed"}) == "success"
        await sign_in(first, "alice")
        assert await second.outcome("api_echo", {"text": "another account"}) == "success"
        used = [headers["mcp-session-id"] for headers, sent in server.requests if sent.get("method") == "tools/call"]
        assert used[0] == used[1] != used[2]
