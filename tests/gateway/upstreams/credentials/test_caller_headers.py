import json

import pytest

from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.core.issued_tokens import IssuedTokens
from callgate_gateway.core.secrets import Secrets
from tests.support.gateway import bearer, tool, write_deployment
from tests.support.mcp_server import http_server

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("patient")]

CLIENT = {
    "grant": "client_credentials",
    "token_url": "https://id.test/token",
    "client_id": "a",
    "client_secret": "bbbb",
}


async def test_values_are_text(start, api):
    headers = {"X-User": "agent.name", "X-Roles": "agent.roles + ['a,b']", "X-N": "size(agent.roles)"}
    headers |= {"X-Call": "tool.name + ' ' + run.id", "X-Reader": "'reader' in agent.roles"}
    running = await start(tool("read"), upstreams={"api": {"url": api.url, "caller_headers": headers}})
    await running.call("read", run="r1", headers={"X-User": "root"})
    sent = [api.received[0].headers.getall(name) for name in headers]
    assert sent == [["alice"], ['reader, "a,b"'], ["1"], ["read r1"], ["true"]]


@pytest.mark.parametrize("expression", ["agent.claims.email", r"'a\r\nX-Admin: 1'", "'root '", "null", "agent"])
async def test_a_value_that_cannot_be_sent_refuses_the_call(start, api, expression):
    running = await start(tool("read"), upstreams={"api": {"url": api.url, "caller_headers": {"X-User": expression}}})
    error = await running.error("read")
    assert (error["code"], error["executed"], api.received) == ("denied", "no", [])
    assert "caller_headers.X-User" in error["message"]


async def test_an_agent_cannot_set_or_shadow_one(start, api, tmp_path):
    parameters = [
        {"name": "x-user", "in": "header", "required": True, "schema": {"type": "string"}},
        {"name": "X_User", "in": "header", "schema": {"type": "string"}},
    ]
    paths = {"/me": {"get": {"operationId": "me", "parameters": parameters, "responses": {}}}}
    (document := tmp_path / "api.json").write_text(json.dumps({"openapi": "3.1.0", "paths": paths}))
    upstream = {"url": api.url, "openapi": str(document), "caller_headers": {"X-User": "agent.name"}}
    running = await start(upstreams={"api": upstream})
    assert await running.outcome("api_me") == "success"
    await running.call("api_me", {"X_User": "root"})
    await running.call("api_me", {"x-user": "root"})
    answer = await running.http.get("/proxy/api/me", headers=bearer("alice") | {"X-User": "root", "X_User": "root"})
    assert answer.status_code == 200
    for received in api.received:
        assert [value for name, value in received.headers.items() if name.lower().endswith("user")] == ["alice"]


@pytest.mark.parametrize("legacy", [False, True])
async def test_an_mcp_server_is_told_too(start, legacy):
    async with http_server(legacy) as server:
        running = await start(upstreams={"s": {"mcp": {"url": server.url}, "caller_headers": {"X-User": "agent.name"}}})
        for agent in ("alice", "bob"):
            assert await running.outcome("s_echo", agent=agent) == "success"

        def told(method):
            return [headers.get("x-user") for headers, message in server.requests if message.get("method") == method]

        assert told("tools/call") == ["alice", "bob"]
        assert told("initialize") == ([None, "alice", "bob"] if legacy else [])


@pytest.mark.parametrize(
    ("upstream", "words"),
    [
        ({"caller_headers": {"X-User": "args.user"}}, "may read only agent, tool, run.id"),
        ({"caller_headers": {"X-User": "agent.nme"}}, "has no field"),
        ({"caller_headers": {"Host": "agent.name"}}, "is set by the gateway"),
        ({"caller_headers": {"X-User": "agent.name"}, "headers": {"x_user": "a"}}, "both headers and caller_headers"),
        ({"auth": CLIENT, "headers": {"authorization": "a"}}, "both headers and auth"),
        ({"auth": CLIENT | {"token_url": "http://id.test/token"}}, "in the clear"),
        ({"auth": CLIENT | {"user": "agent.name"}}, "not for client_credentials"),
        ({"auth": CLIENT | {"grant": "token_exchange"}}, "needs `jwt`"),
        ({"auth": {"grant": "authorization_code"}}, "need token_key"),
    ],
)
def test_bad_settings_say_why(tmp_path, upstream, words):
    config = write_deployment(tmp_path, upstreams={"api": {"url": "https://api.test", **upstream}}, store="redis://r")
    assert words in str([each.message for each in load_deployment(config).problems])


def test_the_scrubber_keeps_the_tokens_used_last():
    issued, secrets = IssuedTokens(most=10_000), Secrets()
    secrets.include(issued)
    tokens = [f"eyJhbGciOiJSUzI1NiJ9.user{number}.Zm9v{number:08}/x+=" for number in range(10_002)]
    for token in [*tokens[:10_000], tokens[0], *tokens[10_000:]]:
        issued.add(token)
    echoed = json.dumps(tokens[:4]).replace("/", "\\/")
    scrubber = secrets.for_reply("api", failed=False)
    assert json.loads(scrubber.text(echoed)) == ["[redacted]", tokens[1], tokens[2], "[redacted]"]
    assert scrubber.data(b"\xff" + tokens[-1].encode()) == b"\xff[redacted]"
