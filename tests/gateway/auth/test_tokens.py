import asyncio
import subprocess
import sys

import pytest
from mcp.client.auth.utils import extract_scope_from_www_auth
from mcp.shared.auth import ProtectedResourceMetadata

from callgate_gateway.auth.jwks import REFRESH_SECONDS, RETRY_SECONDS
from callgate_gateway.config.deployment import InvalidDeployment
from tests.support.gateway import ALLOW_ALL, bearer, tool
from tests.support.http_service import HANG, http_service
from tests.support.identity_provider import DISCOVERY, IdentityProvider, private_key, public_jwk
from tests.support.waiting import until

READ = tool("read", loop=False)
METADATA = "/.well-known/oauth-protected-resource"


@pytest.fixture
async def provider(clock):
    async with http_service() as service:
        yield IdentityProvider(service, clock)


async def works(gateway, token):
    outcome = await gateway.outcome("read", agent=token)
    assert outcome in ("success", "unauthenticated", "gateway_unavailable")
    return outcome == "success"


async def test_policy_and_the_log_see_a_tokens_name_roles_and_claims(start, provider, api):
    rule = {**ALLOW_ALL, "agents": ["auth0|7"], "roles": ["sales"], "when": "agent.claims.team == 'east'"}
    gateway = await start(READ, rules=[rule], jwt=provider.settings())
    token = provider.token(sub="auth0|7", roles=["sales"], team="east")
    assert await works(gateway, token)
    async with gateway.mcp(token) as client:
        assert not (await client.call_tool("read", {})).is_error
    for claims in ({"roles": ["sales"], "team": "west"}, {"team": "east"}):
        assert await gateway.outcome("read", agent=provider.token(sub="auth0|7", **claims)) == "denied"
    assert {record["agent"] for record in gateway.audit()} == {"auth0|7"}
    assert token not in repr(api.received) and token.encode() not in gateway.stored_bytes()
    assert not [each for each in (await gateway.status())["warnings"] if each.startswith("policies")]


@pytest.mark.parametrize(
    ("path", "claims"),
    [
        ("scope", {"scope": "openid sales"}),
        ("realm_access.roles", {"realm_access": {"roles": ["sales"]}}),
        ("https://example.com/roles", {"https://example.com/roles": ["sales"]}),
        ("kubernetes.io.namespace", {"kubernetes.io": {"namespace": "sales"}}),
    ],
)
async def test_roles_come_from_the_chosen_claim(start, provider, path, claims):
    settings = provider.settings(roles_claim=path, name_claim="azp")
    gateway = await start(READ, rules=[{**ALLOW_ALL, "agents": ["app"], "roles": ["sales"]}], jwt=settings)
    assert await works(gateway, provider.token(azp="app", **claims))
    assert await gateway.outcome("read", agent=provider.token(azp="app", roles=["sales"])) == "denied"


async def test_each_kind_of_asymmetric_key_works(start, provider):
    algorithms = ["ES256", "RS256", "PS256", "EdDSA"]
    provider.publish({"kty": "unheard-of"}, *(public_jwk(each, each) for each in algorithms))
    gateway = await start(READ, jwt=provider.settings())
    for each in algorithms:
        assert await works(gateway, provider.token(kid=each, algorithm=each))
        assert await works(gateway, provider.token(kid=None, algorithm=each, key=private_key(each, each)))


async def test_a_bad_token_is_refused_with_its_cause(start, provider, clock, api):
    provider.publish(public_jwk("first"), {"kty": "oct", "kid": "shared", "k": "YWFh" * 11})
    gateway = await start(READ, jwt=provider.settings(operator_roles={"ops": "admin"}))
    token = provider.token
    causes = {
        "has expired": [token(exp=clock.now() - 31)],
        "not valid yet": [token(nbf=clock.now() + 31)],
        "needs an exp": [token(exp=each) for each in (None, "never", float("nan"), float("inf"))],
        "another audience": [token(aud="callgate-test")],
        "has no aud": [token(aud=None)],
        "another issuer": [token(iss=provider.issuer[:-1])],
        "not signed by": [token(key=private_key("other")), token(kid="other"), token(algorithm="RS256")],
        "signed with one of": [token(algorithm="none"), token(kid="shared", algorithm="HS256", key="a" * 33)],
        "not an access token": [token(typ=each) for each in ("logout+jwt", "secevent+jwt", "dpop+jwt", 7)],
        "needs a name": [token(sub=each) for each in (None, "", "a\nb", "a" * 129, "a*", "alice ")],
        "signs in with a key": [token(sub="alice"), token(sub="admin"), token(sub="auditor", roles=["ops"])],
        "list of text": [token(roles={"a": 1}), token(roles=[1])],
        "valid Unicode": [token(team="\ud800")],
        "well-formed": ["a.b.c", ".."],
        "characters": [token(padding="a" * 13_000)],
    }
    for cause, tokens in causes.items():
        for each in tokens:
            error = await gateway.error("read", agent=each)
            assert (error["code"], cause in error["message"]) == ("unauthenticated", True), (cause, error)
    assert not api.received


async def test_token_types_are_media_types_and_can_be_narrowed(start, provider):
    gateway = await start(READ, jwt=provider.settings())
    tokens = [provider.token(typ=each) for each in ("at+jwt", "application/AT+JWT", "JWT", "JOSE", None)]
    assert [await works(gateway, each) for each in tokens] == [True] * 5
    await gateway.reload(jwt=provider.settings(token_types="application/at+jwt"))
    assert [await works(gateway, each) for each in tokens] == [True, True, False, False, False]


async def test_scopes_are_named_in_the_challenge_and_the_metadata(start, provider):
    gateway = await start(READ, jwt=provider.settings(scopes=["tools:call", "api://gate/use"]))
    assert extract_scope_from_www_auth(await gateway.http.post("/mcp")) == "tools:call api://gate/use"
    assert (await gateway.http.get(f"{METADATA}/mcp")).json()["scopes_supported"] == ["tools:call", "api://gate/use"]


async def test_a_token_that_has_worked_still_expires(start, provider, clock):
    gateway = await start(READ, jwt=provider.settings())
    token = provider.token(exp=clock.now() + 60)
    assert await works(gateway, token)
    clock.advance(90)
    assert not await works(gateway, token)


async def test_a_token_is_an_agents_or_an_operators_and_never_both(start, provider):
    gateway = await start(READ, jwt=provider.settings(operator_roles={"sre": "admin", "risk": "auditor"}))
    halt = {"scope": "agent", "name": "not-seen-yet"}
    for roles, is_agent, reads, halts in [(["admin"], True, 401, 401), (["risk"], False, 200, 403)]:
        token = provider.token(roles=roles)
        assert await works(gateway, token) == is_agent
        assert (await gateway.admin("GET", "/status", who=token)).status_code == reads
        assert (await gateway.admin("POST", "/halts", halt, who=token)).status_code == halts
    assert (await gateway.admin("POST", "/halts", halt, who=provider.token(sub="kim", roles="risk sre"))).is_success
    assert "kim" in gateway.events()[-1].values()
    assert await gateway.outcome("read", agent=provider.token(sub="not-seen-yet")) == "halted"


async def test_waiters_share_one_fetch_and_plain_keys_need_none(start, provider):
    gateway = await start(READ, jwt=provider.settings())
    assert await works(gateway, "alice") and not await works(gateway, "wrong-key")
    assert not provider.service.received
    assert all(await asyncio.gather(*(works(gateway, provider.token(sub=f"a{n}")) for n in range(10))))
    assert provider.fetches == 1


async def test_a_new_key_is_fetched_on_sight_at_a_limited_rate(start, provider, clock):
    gateway = await start(READ, jwt=provider.settings())
    assert await works(gateway, provider.token())
    provider.publish(public_jwk("first"), public_jwk("second"))
    clock.advance(RETRY_SECONDS)
    assert await works(gateway, provider.token(kid="second"))
    for n in range(5):
        assert not await works(gateway, provider.token(kid=f"unknown-{n}"))
    assert provider.fetches == 2


async def test_a_withdrawn_key_takes_its_verified_tokens_with_it(start, provider, clock):
    gateway = await start(READ, jwt=provider.settings())
    token = provider.token()
    assert await works(gateway, token)
    provider.publish()
    clock.advance(2 * REFRESH_SECONDS)
    assert not await works(gateway, token)


async def test_a_routine_refresh_delays_no_call(start, provider, clock):
    gateway = await start(READ, jwt=provider.settings())
    assert await works(gateway, provider.token())
    provider.service.next("/keys", HANG)
    clock.advance(REFRESH_SECONDS)
    call = asyncio.create_task(works(gateway, provider.token()))
    await until(lambda: provider.fetches == 2)
    assert await asyncio.wait_for(call, 4)


async def test_known_keys_outlast_an_outage_for_the_stated_time(start, provider, clock, caplog):
    gateway = await start(READ, jwt=provider.settings(outage_grace="20m"))
    token = provider.token()
    assert await works(gateway, token)
    provider.service.always("/keys", 503)
    clock.advance(REFRESH_SECONDS + 1199)
    await gateway.reload(allowed_origins=["https://app.example"])
    assert await works(gateway, token)
    assert "HTTP 503" in caplog.text
    clock.advance(1)
    for method, path in [("POST", "/mcp"), ("POST", "/v1/tools/read"), ("GET", "/v1/tools"), ("GET", "/admin/status")]:
        answer = await gateway.http.request(method, path, headers=bearer(token))
        assert (answer.status_code, answer.headers["retry-after"]) == (503, str(RETRY_SECONDS))
        assert "cannot be checked now" in answer.json()["error"]["message"]
        assert "www-authenticate" not in answer.headers
    provider.publish(public_jwk("first"))
    clock.advance(RETRY_SECONDS)
    assert await works(gateway, token)


async def test_discovery_falls_back_to_rfc_8414_and_trusts_only_its_own_issuer(start, provider, clock):
    gateway = await start(READ, jwt=provider.settings())
    provider.service.always(DISCOVERY, 404)
    answers = [{**provider.metadata, "issuer": f"{provider.issuer}2"}, ["nonsense"], provider.metadata]
    provider.service.next("/.well-known/oauth-authorization-server/realm", *answers)
    for expected in (False, False, True):
        assert await works(gateway, provider.token()) == expected
        clock.advance(RETRY_SECONDS)


async def test_tokens_follow_a_reload(start, provider):
    gateway = await start(READ)
    token = provider.token()
    settings = provider.settings(jwks_url=provider.metadata["jwks_uri"])
    for edit, expected in [
        ({}, False),
        ({"jwt": settings}, True),
        ({"jwt": {**settings, "audience": ["other"]}}, False),
        ({"jwt": settings}, True),
        ({"jwt": None}, False),
        ({"jwt": settings, "agents": {"robot": {"key": "key-of-robot-0123456789"}}}, False),
    ]:
        await gateway.reload(**edit)
        assert await works(gateway, token) == expected
    assert [request.target for request in provider.service.received] == ["/keys"]


async def test_a_401_leads_an_mcp_client_to_the_provider_only_if_there_is_one(start, provider):
    gateway = await start(READ)
    assert (await gateway.http.post("/mcp")).headers["www-authenticate"] == "Bearer"
    assert (await gateway.http.get(METADATA)).status_code == 404
    await gateway.reload(jwt=provider.settings())
    challenge = (await gateway.http.post("/mcp")).headers["www-authenticate"]
    assert challenge == f'Bearer resource_metadata="{gateway.url}{METADATA}/mcp"'
    found = ProtectedResourceMetadata.model_validate_json((await gateway.http.get(f"{METADATA}/mcp")).content)
    assert (str(found.resource), str(found.authorization_servers[0])) == (f"{gateway.url}/mcp", provider.issuer)
    await gateway.reload(jwt=provider.settings(public_url="https://gate.example/"))
    challenge = (await gateway.http.post("/runs/7/mcp", headers=bearer("a.b.c"))).headers["www-authenticate"]
    assert challenge == f'Bearer error="invalid_token", resource_metadata="https://gate.example{METADATA}"'
    assert (await gateway.http.get(METADATA)).json()["resource"] == "https://gate.example"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"issuer": "http://id.example"}, "issuer: should be an https:// URL"),
        ({"audience": []}, "audience"),
        ({"scopes": 'a" b'}, "should be one scope"),
        ({"audience": None}, '"audience" is missing'),
        ({"operator_roles": {"sre": "root"}}, '"root" is not one of'),
    ],
)
async def test_unsafe_settings_stop_the_start(start, provider, fault, message):
    with pytest.raises(InvalidDeployment, match=message):
        await start(jwt=provider.settings(**fault))


def test_a_gateway_without_tokens_does_not_load_their_library():
    program = "import sys, callgate_gateway.app; print('jwt' in sys.modules or 'httpx' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"
