"""Resources, prompts, completion and instructions, between clients and servers of both generations."""

import json
from itertools import product

import pytest
from mcp.server.subscriptions import PromptsListChanged, ResourcesListChanged, ResourceUpdated
from mcp.shared.exceptions import MCPError
from mcp_types import ElicitResult, PromptReference, ResourceTemplateReference
from starlette.responses import JSONResponse

from tests.support.gateway import ALLOW_ALL, KEYS
from tests.support.http_service import http_service
from tests.support.identity_provider import IdentityProvider
from tests.support.mcp_offerings import Offerings, user
from tests.support.mcp_server import http_server
from tests.support.mcp_wire import events, legacy, modern, open_session, own_client
from tests.support.waiting import until

GRANT = {"id": "grant", "decision": "allow", "agents": ["alice"], "resources": ["note://*"], "prompts": ["*"]}
NOT_B = {"id": "not-b", "decision": "deny", "resources": ["note://b"]}
UPDATED = "notifications/resources/updated"
both_servers = pytest.mark.parametrize("server", ["modern", "legacy"], indirect=True)
both_clients = pytest.mark.parametrize("mode", ["auto", "legacy"])


@pytest.fixture
async def server(request):
    async with http_server(getattr(request, "param", None) == "legacy", kind=Offerings) as fixture:
        yield fixture


@pytest.fixture
async def gateway(start, server):
    return await start(upstreams={"fx": {"mcp": {"url": server.url}, "pin": False}}, rules=[ALLOW_ALL, GRANT])


async def ask(gateway, mode, method, session=None, **params):
    """The JSON-RPC answer, as it is on the wire."""
    if mode == "legacy":
        return (await gateway.http.post("/mcp", **legacy(session, id=1, method=method, params=params))).json()
    request = modern(method, **params)
    request["headers"]["mcp-name"] = params.get("uri") or params.get("name", "")
    return (await gateway.http.post("/mcp", **request)).json()


def answer_with(server, method, result):
    server.intercept = lambda m: m.get("method") == method and JSONResponse({"id": m["id"], "result": result(m)})


async def set_rules(gateway, *rules):
    gateway.write("policies/policy.json", {"rules": [ALLOW_ALL, *rules]})
    assert not await gateway.reload()


@both_servers
@both_clients
async def test_the_official_client_uses_everything_and_each_use_is_recorded(gateway, mode):
    async with gateway.mcp(mode=mode) as client:
        assert "Read the notes first." in client.instructions
        capabilities = client.server_capabilities
        assert (
            capabilities.resources.subscribe and capabilities.prompts.list_changed and capabilities.tools.list_changed
        )
        assert "io.modelcontextprotocol/ui" in capabilities.extensions
        assert [each.uri for each in (await client.list_resources()).resources] == ["note://a", "note://b"]
        [template] = (await client.list_resource_templates()).resource_templates
        [prompt] = (await client.list_prompts()).prompts
        assert (template.uri_template, prompt.name) == ("note://day/{day}", "fx_greet")
        assert [each.text for each in (await client.read_resource("note://a")).contents] == ["A."]
        assert [each.blob for each in (await client.read_resource("note://b")).contents] == ["Qg=="]
        assert json.loads((await client.read_resource("note://day/3")).contents[0].text) == {"day": "3"}
        [message] = (await client.get_prompt("fx_greet", {"who": "Ada"})).messages
        assert message.content.text == 'greet {"who": "Ada"}'
        for reference, name, known_as in [
            (PromptReference(name="fx_greet"), "who", "greet"),
            (ResourceTemplateReference(uri=template.uri_template), "day", template.uri_template),
        ]:
            assert (await client.complete(reference, {"name": name, "value": "A"})).completion.values == [
                "A…",
                known_as,
            ]
    assert [each["outcome"] for each in gateway.audit()] == ["success"] * 6


@both_clients
async def test_an_agent_with_no_grant_is_told_of_nothing_and_reads_nothing(gateway, mode):
    async with gateway.mcp("bob", mode=mode) as client:
        capabilities = client.server_capabilities
        assert (capabilities.resources, capabilities.prompts, capabilities.completions) == (None, None, None)
        assert (await client.list_resources()).resources == (await client.list_prompts()).prompts == []
        for use in (client.read_resource("note://a"), client.get_prompt("fx_greet", {"who": "Ada"})):
            with pytest.raises(MCPError) as raised:
                await use
            assert (raised.value.code, raised.value.data["code"]) == (403, "denied")


@both_servers
@pytest.mark.parametrize(("mode", "code"), [("auto", -32602), ("legacy", -32002)])
async def test_each_generation_gets_its_own_codes_and_cache_fields(gateway, server, mode, code):
    for uri in ("note://absent", "note://day/never"):
        error = (await ask(gateway, mode, "resources/read", uri=uri))["error"]
        assert (error["code"], error["data"]["uri"]) == (code, uri)
    assert (await ask(gateway, mode, "prompts/get", name="fx_absent"))["error"]["code"] == -32602
    for method, params in [
        *((f"{kind}/list", {}) for kind in ("resources", "resources/templates", "prompts")),
        ("resources/read", {"uri": "note://a"}),
    ]:
        result = (await ask(gateway, mode, method, **params))["result"]
        fields = [result.get(name) for name in ("resultType", "ttlMs", "cacheScope")]
        assert fields == (["complete", 0, "private"] if mode == "auto" else [None] * 3)


@both_clients
async def test_unknown_fields_survive(gateway, server, mode):
    extra = {"com.example/x": [1, None], "_meta": {"com.example/y": 2}}
    contents = [{"uri": "note://a", "text": "A.", **extra}]
    answer_with(server, "resources/read", lambda _: {"contents": contents, **extra})
    result = (await ask(gateway, mode, "resources/read", uri="note://a"))["result"]
    assert (result["contents"], result["com.example/x"], result["_meta"]["com.example/y"]) == (contents, [1, None], 2)


@both_clients
async def test_unknown_fields_survive_in_lists(server, start, mode):
    extra = {"com.example/x": [1, None], "_meta": {"com.example/y": 2}}
    entries = {
        "tools": {"name": "t", "inputSchema": {"type": "object"}},
        "resources": {"name": "r", "uri": "note://r"},
        "prompts": {"name": "p"},
    }

    def listing(message):
        kind = message.get("method", "").removesuffix("/list")
        return kind in entries and JSONResponse({"id": message["id"], "result": {kind: [entries[kind] | extra]}})

    server.intercept = listing
    gateway = await start(upstreams={"fx": {"mcp": {"url": server.url}, "prefix": ""}}, rules=[ALLOW_ALL, GRANT])
    for kind, entry in entries.items():
        [listed] = (await ask(gateway, mode, f"{kind}/list"))["result"][kind]
        assert listed.items() >= (entry | extra).items()


async def test_a_prompt_has_only_the_content_that_the_revision_has(gateway, server):
    link = {"type": "resource_link", "uri": "note://a", "name": "A"}
    answer_with(server, "prompts/get", lambda _: user(link))
    request = legacy(None, id=1, method="prompts/get", params={"name": "fx_greet", "arguments": {"who": "Ada"}})
    request["headers"]["mcp-protocol-version"] = "2025-03-26"
    [message] = (await gateway.http.post("/mcp", **request)).json()["result"]["messages"]
    assert json.loads(message["content"]["text"]) == link


@both_clients
async def test_a_read_may_ask_for_input(gateway, server, mode):
    def read(message):
        if answers := message["params"].get("inputResponses"):
            return {
                "contents": [
                    {"uri": "note://a", "text": f"{answers['pin']['action']} {message['params']['requestState']}"}
                ]
            }
        form = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
        questions = {"pin": {"method": "elicitation/create", "params": form}}
        return {"resultType": "input_required", "inputRequests": questions, "requestState": "kept"}

    async def accept(*_):
        return ElicitResult(action="accept", content={})

    answer_with(server, "resources/read", read)
    async with gateway.mcp(mode=mode, elicitation_callback=accept) as client:
        assert (await client.read_resource("note://a")).contents[0].text == "accept kept"
    assert [each["outcome"] for each in gateway.audit()] == ["input_required", "success"]


@pytest.mark.parametrize("server", ["legacy"], indirect=True)
async def test_a_note_stays_out_of_the_contents(gateway):
    await ask(gateway, "legacy", "resources/read", uri="note://b")
    await gateway.restart()
    result = (await ask(gateway, "legacy", "resources/read", uri="note://a"))["result"]
    assert result["contents"] == [{"uri": "note://a", "mimeType": "text/plain", "text": "A."}]
    assert "has restarted" in result["_meta"]["dev.callgate/notes"][0]


async def test_a_long_list_comes_in_pages_that_skip_nothing_when_it_changes(server, start):
    server.resources = {f"note://{n:04}/{'x' * 600}": {"text": ""} for n in range(1000)}
    gateway = await start(upstreams={"fx": {"mcp": {"url": server.url}}}, rules=[GRANT])
    first = (await ask(gateway, "auto", "resources/list"))["result"]
    await set_rules(gateway, GRANT, {"id": "fewer", "decision": "deny", "resources": ["note://000*"]})
    second = (await ask(gateway, "auto", "resources/list", cursor=first["nextCursor"]))["result"]
    assert [each["uri"] for each in first["resources"] + second["resources"]] == list(server.resources)
    assert "nextCursor" not in second
    assert (await ask(gateway, "auto", "resources/list", cursor="²"))["error"]["code"] == -32602


def listen(**wanted):
    return modern("subscriptions/listen", notifications=wanted)


def get(session):
    return {"headers": legacy(session)["headers"]}


async def hear_update(server, stream, uri):
    await server.announce(ResourceUpdated(uri))
    message = await anext(stream)
    assert (message["method"], message["params"]["uri"]) == (UPDATED, uri)
    return message


@both_servers
async def test_a_modern_client_hears_of_what_it_may_read_until_the_grant_goes(gateway, server):
    await set_rules(gateway, GRANT, NOT_B)
    async with gateway.http.stream(
        "POST", "/mcp", **listen(resourceSubscriptions=["note://b", "note://a"])
    ) as response:
        stream = events(response)
        assert (await anext(stream))["params"]["notifications"] == {"resourceSubscriptions": ["note://a"]}
        await server.announce(ResourceUpdated("note://b"))
        message = await hear_update(server, stream, "note://a")
        assert message["params"]["_meta"] == {"io.modelcontextprotocol/subscriptionId": 1}
        await set_rules(gateway)
        assert [each["result"]["resultType"] async for each in stream] == ["complete"]
    await until(lambda: not server.subscribed)
    assert [each["outcome"] for each in gateway.audit()] == ["denied", "success"]


@both_servers
async def test_a_legacy_client_hears_on_its_stream_and_keeps_its_subscriptions_between_streams(gateway, server):
    session = await open_session(gateway)
    for uri in ("note://a", "note://b"):
        assert (await ask(gateway, "legacy", "resources/subscribe", session, uri=uri))["result"] == {}
    await server.announce(ResourceUpdated("note://a"))
    async with gateway.http.stream("GET", "/mcp", **get(session)) as response:
        assert (await anext(first := events(response)))["params"] == {"uri": "note://a"}
        await ask(gateway, "legacy", "resources/unsubscribe", session, uri="note://a")
        async with gateway.http.stream("GET", "/mcp", **get(session)) as response:
            assert [each async for each in first] == []
            await server.announce(ResourceUpdated("note://a"))
            await hear_update(server, second := events(response), "note://b")
            await gateway.http.delete("/mcp", **get(session))
            assert [each async for each in second] == []
    await until(lambda: not server.subscribed)


@both_servers
@both_clients
async def test_each_list_announces_its_own_changes(gateway, server, mode):
    await gateway.tool_names()
    wanted = listen(toolsListChanged=True, promptsListChanged=True, resourcesListChanged=True)
    opening = ("POST", wanted) if mode == "auto" else ("GET", get(await open_session(gateway)))
    async with own_client(gateway) as http, http.stream(opening[0], "/mcp", **opening[1]) as response:
        stream = events(response)
        if mode == "auto":
            assert len((await anext(stream))["params"]["notifications"]) == 3
        server.prompts["later"] = []
        await server.announce(PromptsListChanged())
        assert (await anext(stream))["method"] == "notifications/prompts/list_changed"
        server.resources["note://later"] = {"text": ""}
        await server.announce(ResourcesListChanged())
        assert (await anext(stream))["method"] == "notifications/resources/list_changed"
        await set_rules(gateway, GRANT, {"id": "no-echo", "decision": "deny", "tools": ["fx_echo"]})
        assert (await anext(stream))["method"] == "notifications/tools/list_changed"
        await gateway.stop()
        assert [each async for each in stream if "method" in each] == []


@pytest.mark.parametrize("server", ["legacy"], indirect=True)
@pytest.mark.parametrize("ending", ["key", "role", "no stream"])
async def test_a_legacy_subscription_ends_with_its_key_its_role_or_its_client(gateway, server, clock, ending):
    await set_rules(gateway, {**GRANT, "agents": ["*"], "roles": ["reader"]})
    await ask(gateway, "legacy", "resources/subscribe", await open_session(gateway), uri="note://a")
    assert server.subscribed == {"note://a"}
    alice = {"key": "another-key-0123456789" if ending == "key" else KEYS["alice"]}
    clock.advance(301 if ending == "no stream" else 0)
    assert not await gateway.reload(
        agents={"alice": alice | {"roles": ["other" if ending == "role" else "reader"]}}, linger=0.001
    )
    await until(lambda: not server.subscribed)


async def test_an_agent_may_subscribe_to_only_so_many_resources(gateway):
    uris = [f"note://day/{n}" for n in range(1001)]
    answer = (await gateway.http.post("/mcp", **listen(resourceSubscriptions=uris))).json()
    assert "1000 resources" in answer["error"]["message"]
    assert gateway.audit() == []


async def test_an_expired_token_hears_nothing_and_a_fresh_one_takes_up_its_subscriptions(server, start, clock):
    async with http_service() as service:
        provider = IdentityProvider(service, clock)
        upstreams = {"fx": {"mcp": {"url": server.url}}}
        gateway = await start(upstreams=upstreams, rules=[GRANT | {"agents": ["*"]}], jwt=provider.settings())
        old, fresh = (provider.token(exp=clock.now() + seconds) for seconds in (10, 10_000))
        request = legacy("s", agent=old, id=1, method="resources/subscribe", params={"uri": "note://a"})
        await gateway.http.post("/mcp", **request)
        async with gateway.http.stream("GET", "/mcp", headers=request["headers"]) as response:
            await hear_update(server, stream := events(response), "note://a")
            clock.advance(200)
            await server.announce(ResourceUpdated("note://a"))
            assert [each async for each in stream] == []
        async with gateway.http.stream("GET", "/mcp", headers=legacy("s", agent=fresh)["headers"]) as response:
            await hear_update(server, events(response), "note://a")


@both_clients
async def test_odd_params_get_an_answer_and_never_crash(gateway, mode):
    reference = {"type": "ref/prompt", "name": "fx_greet"}
    requests = {
        "resources/list": {"cursor": "0 note://a"},
        "resources/read": {"uri": "note://a", "inputResponses": {}, "requestState": None},
        "resources/subscribe": {"uri": "note://a"},
        "resources/unsubscribe": {"uri": "note://a"},
        "prompts/get": {"name": "fx_greet", "arguments": {"who": "Ada"}},
        "completion/complete": {"ref": reference, "argument": {"name": "who", "value": ""}, "context": {}},
    }
    for method, params in requests.items():
        for name, odd in product([*params, "_meta"], [None, 7, "", [], {}, {"name": "fx_greet", "arguments": None}]):
            request = modern(method, **params) if mode == "auto" else legacy("s", id=1, method=method, params=params)
            request["json"]["params"] = request["json"]["params"] | {name: odd}
            request["headers"]["mcp-name"] = params.get("uri") or params.get("name", "")
            response = await gateway.http.post("/mcp", **request)
            assert response.status_code < 500 and '"jsonrpc"' in response.text, (method, name, odd)
            assert "-32603" not in response.text, (method, name, odd)
