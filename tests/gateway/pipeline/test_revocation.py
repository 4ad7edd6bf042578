"""A rejected edit still takes away, and never gives."""

import asyncio
import json

import pytest

from callgate_gateway.auth.identity import hash_key
from tests.support.gateway import ALLOW_ALL, KEYS, tool
from tests.support.identity_provider import IdentityProvider
from tests.support.mcp_wire import modern

READ = tool("read", loop=False)
HALT = {"scope": "tool", "name": "read"}
SETTINGS = """\
listen: 127.0.0.1:0
linger: 0
agents:
  alice: {{key: [{alice}, spare], roles: [reader, writer]}}
  bob: {{key: "${{BOB_KEY}}"}}
operators:
  admin: {{key_sha256: "{admin}", role: admin}}
upstreams:
  api: {{url: "{url}"}}
"""
FAULTS = {
    "a tool file": ("tools/typo.yaml", "nmae: x"),
    "a policy file": ("policies/typo.yaml", "rules: ["),
    "a tool's upstream": ("tools/typo.yaml", json.dumps({**tool("more"), "upstream": "ap"})),
    "an unknown setting": ("callgate.yaml", "concurency: 5\n"),
    "an unset variable": ("callgate.yaml", "concurrency: ${NOT_SET}\n"),
    "bad YAML": ("callgate.yaml", "audit: {max_bytes: 300\n"),
    "a change that needs a restart": ("callgate.yaml", "telemetry: {log_format: json}\n"),
}


@pytest.fixture
def settings(api, monkeypatch):
    monkeypatch.setenv("BOB_KEY", KEYS["bob"])
    return SETTINGS.format(alice=KEYS["alice"], admin=hash_key(KEYS["admin"]), url=api.url)


async def edit(gateway, settings, fault=None):
    gateway.config.write_text(settings)
    if fault:
        with (gateway.folder / FAULTS[fault][0]).open("a") as file:
            file.write(FAULTS[fault][1])
    await gateway.reload()
    return (await gateway.http.get("/readyz")).json()["files"] == "in force"


async def let_in(gateway, *keys):
    return [key for key in keys if await gateway.outcome("read", agent=key) == "success"]


@pytest.mark.parametrize("fault", FAULTS)
async def test_keys_and_roles_are_taken_away_and_none_is_given(start, settings, fault):
    writers = {"id": "writers", "decision": "allow", "roles": ["writer", "new"], "tools": ["write"]}
    gateway = await start(READ, tool("write"), rules=[{**ALLOW_ALL, "tools": ["read"]}, writers])
    assert await edit(gateway, settings)
    edited = settings.replace(", spare", ", fresh").replace("writer", "new").replace("role: admin", "role: auditor")
    assert not await edit(gateway, edited.replace("  bob:", "  carol: {key: carol}\n  # bob:"), fault)
    assert await let_in(gateway, "alice", "spare", "fresh", "bob", "carol") == ["alice"]
    assert await gateway.outcome("write") == "denied"
    assert (await gateway.admin("POST", "/halts", HALT)).status_code == 403
    revoked = next(event for event in gateway.events() if event["action"] == "access_revoked")
    assert "bob" in str(revoked["detail"]) and "spare" not in str(revoked["detail"])


async def test_only_a_sound_edit_gives_back(start, settings):
    gateway = await start(READ)
    await edit(gateway, settings)
    await edit(gateway, settings.replace(", spare", ""), "an unknown setting")
    await edit(gateway, settings.replace("role: admin", "role: approver"), "an unknown setting")
    assert not await let_in(gateway, "spare")
    assert await edit(gateway, settings)
    assert await let_in(gateway, "spare")


async def test_a_typo_alone_locks_nobody_out(start, settings):
    gateway = await start(READ)
    await edit(gateway, settings)
    typos = [("agents:", "agnets:"), ("roles:", "rols:"), ("{key: [", "{kye: ["), ("  bob", "bob"), ("  bob", "\tbob")]
    for broken in [*(settings.replace(*typo) for typo in typos), settings.replace("]}", "]"), "", "{", "lisen: x"]:
        assert not await edit(gateway, broken)
        assert await let_in(gateway, "alice", "spare", "bob") == ["alice", "spare", "bob"], broken
    assert "access_revoked" not in [event["action"] for event in gateway.events()]


@pytest.mark.parametrize("typo", [("agents:", "agnets:"), ("roles:", "rols:"), ("]}", "]")])
async def test_a_key_is_revoked_with_the_typo_right_beside_it(start, settings, typo):
    gateway = await start(READ)
    await edit(gateway, settings)
    assert not await edit(gateway, settings.replace(", spare", "").replace(*typo) + "# spare is gone\n")
    assert await let_in(gateway, "alice", "spare", "bob") == ["alice", "bob"]


@pytest.mark.parametrize(
    ("deny", "reads"),
    [
        ({"roles": ["writ*"]}, True),
        ({"when": "'writer' in agent.roles"}, False),
    ],
)
async def test_losing_a_role_lifts_no_deny(start, settings, deny, reads):
    rules = [ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["write"], **deny}]
    gateway = await start(READ, tool("write"), rules=rules)
    await edit(gateway, settings)
    await edit(gateway, settings.replace(", writer", ""), "a tool file")
    assert await gateway.outcome("write") in ("denied", "unauthenticated")
    assert bool(await let_in(gateway, "alice")) == reads


async def test_a_console_session_and_an_open_stream_end(start, settings):
    gateway = await start(READ)
    await edit(gateway, settings)
    await gateway.http.post("/console/sign-in", data={"key": KEYS["admin"]})
    assert (await gateway.http.get("/console/calls")).status_code == 200
    listen = modern("subscriptions/listen", agent="bob", notifications={"toolsListChanged": True})
    async with gateway.http.stream("POST", "/mcp", **listen) as stream:
        assert stream.headers["content-type"] == "text/event-stream"
        await edit(gateway, settings.replace("  bob:", "#").replace("  admin:", "#"), "a tool file")
        await asyncio.wait_for(stream.aread(), 5)
    assert (await gateway.http.get("/console/calls")).status_code != 200


@pytest.mark.parametrize("fault", ["a tool file", "an unknown setting", "bad YAML"])
async def test_tokens_lose_what_the_edit_takes(start, settings, api, clock, fault):
    def with_jwt(**more):
        return f"{settings}jwt: {json.dumps(provider.settings(**more))}\n"

    provider = IdentityProvider(api, clock)
    robot, other = provider.token(), provider.token(aud="other")
    sre, lead, named_bob = provider.token(roles=["sre"]), provider.token(roles=["lead"]), provider.token(sub="bob")
    gateway = await start(READ)
    assert await edit(
        gateway, with_jwt(audience=["callgate", "other"], operator_roles={"sre": "admin", "lead": "admin"})
    )
    await edit(gateway, with_jwt(operator_roles={"lead": "auditor"}).replace("  bob:", "#"), fault)
    assert await let_in(gateway, robot, other, sre, named_bob) == [robot]
    assert (await gateway.admin("GET", "/status", who=sre)).status_code == 401
    assert (await gateway.admin("GET", "/status", who=lead)).status_code == 200
    assert (await gateway.admin("POST", "/halts", HALT, who=lead)).status_code == 403
    await edit(gateway, settings, fault)
    assert not await let_in(gateway, robot)
