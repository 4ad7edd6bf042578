"""`set` and `from`, and the marks `untrusted` and `open_world`."""

import json

import mcp_types as types
import pytest

from callgate_registry.exports import FORMATS
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, schema, tool, write_deployment
from tests.support.identity_provider import IdentityProvider
from tests.support.mcp_server import http_server
from tests.support.openapi import INTEGER, STRING, body, document, operation, parameter, record, ref
from tests.support.openapi import start_with as start_with
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

PAYMENT = schema(["tenant", "amount"], tenant=STRING, amount=INTEGER, currency={"enum": ["EUR", "USD"]})
PAY = tool("pay", "POST", input_schema=PAYMENT, set={"tenant": "agent.name"})
PAY_EUROS = {"name": "pay_euros", "from": "pay", "description": "Pays in euros.", "set": {"currency": '"EUR"'}}


def rule(decision, **more):
    return {"id": f"{decision}-{len(json.dumps(more))}", "decision": decision, "agents": ["*"], **more}


async def everything_published(gateway):
    async with gateway.mcp() as client:
        texts = [(await client.list_tools()).model_dump_json()]
    for query in ({}, *({"format": name} for name in FORMATS)):
        texts.append((await gateway.http.get("/v1/tools", params=query, headers=bearer("alice"))).text)
    return texts


async def test_the_gateway_supplies_it_and_the_agent_never_sees_it(start, api):
    pay = PAY | {"examples": [{"tenant": "acme", "amount": 1}]}
    strict = PAY | {"name": "strict", "input_schema": PAYMENT | {"additionalProperties": False}}
    gateway = await start(
        pay, strict, rules=[ALLOW_ALL, ALLOW_BUILTIN, rule("deny", when='args.tenant == "bob"', tools=["pay"])]
    )
    api.always("/pay", {"amount": "paid"})
    assert await gateway.outcome("pay", {"amount": "5"}, run="r") == "success"
    assert api.received[0].json == gateway.audit()[0]["arguments"] == {"amount": 5, "tenant": "alice"}
    assert await gateway.outcome("pay", {"amount": 5}, agent="bob") == "denied"

    answers = [
        await gateway.call("gate_find_tools", {"query": "pay"}),
        await gateway.call("gate_status", run="r"),
        await gateway.call("pay", {"amount": 1, "tenat": "x"}),
        *[await gateway.error(name, wrong) for name in ("pay", "strict") for wrong in ({}, {"amount": [1]})],
        await gateway.error("strict", {"amount": 1, "tenat": "x"}),
    ]
    assert answers[-1]["suggested_arguments"] == {"amount": 1}
    for text in [*await everything_published(gateway), *map(json.dumps, answers)]:
        assert "amount" in text
        assert '"tenant' not in text.replace("\\", "")


async def test_an_agents_own_value_is_refused_however_it_is_spelt(start, api):
    gateway = await start(PAY)
    for name in ("tenant", "Tenant", "TENANT", "ｔenant", " tenant", "tenant[]", "tenant.id", "ten_ant"):  # noqa: RUF001
        for value in ("alice", None):
            error = await gateway.error("pay", {"amount": 1, name: value})
            assert (error["code"], error["violations"][0]["path"]) == ("invalid_arguments", f"/{name}")
            assert error["example"] == {"amount": 1}
    async with gateway.mcp() as client:
        assert (await client.call_tool("pay", {"amount": 1, "tenant": "bob"})).is_error
    answer = await gateway.http.post("/proxy/api/pay", json={"amount": 1, "tenant": "bob"}, headers=bearer("alice"))
    assert answer.headers["Callgate-Error"] == "invalid_arguments"
    assert api.received == []


async def test_each_token_gets_its_own_claim_and_one_that_fails_refuses_the_call(start, api, clock):
    provider = IdentityProvider(api, clock)
    shops = {"shop": "agent.claims.shop"}
    listed = tool("listed", input_schema=schema(shop={"type": ["integer", "array", "null"]}), set=shops)
    gateway = await start(listed, jwt=provider.settings())
    for shop, target in ((1, "/listed?shop=1"), ("2", "/listed?shop=2")):
        answer = await gateway.call("listed", agent=provider.token(shop=shop))
        assert (api.received[-1].target, answer.get("notes") or []) == (target, [])
    for shop in (None, [], "not-a-number"):
        error = await gateway.error("listed", agent=provider.token(shop=shop))
        assert (error["code"], error["executed"]) == ("denied", "no")
        assert "not-a-number" not in json.dumps(error)
    assert "your token has no claim shop" in (await gateway.error("listed", agent=provider.token()))["message"]
    assert api.received[-1].target == "/listed?shop=2"


async def test_every_place_of_an_openapi_operation(start_with, api):
    places = parameter("org", "path", required=True), parameter("region"), parameter("X-Desk", "header")
    order = record(["owner"], owner=STRING, region=STRING, item=STRING, parent=ref("Order"))
    bulk = body({"oneOf": [record(region=STRING), {"type": "array"}]})
    paths = {
        "/orgs/{org}/orders": {"post": operation(*places, id="order", body=body(ref("Order")))},
        "/bulk": {"post": operation(parameter("region"), id="bulk", body=bulk)},
    }
    fixed = {"org": "agent.name", "region": '"eu"', "X-Desk": '"d1"', "owner": "agent.name"}
    tools = {"name": "order", "set": fixed}, {"name": "bulk", "set": {"region": '"eu"'}}
    gateway = await start_with(document(paths, schemas={"Order": order}), *tools)
    listed = (await gateway.http.get("/v1/tools", headers=bearer("alice"))).json()["tools"]
    shown = next(each["input_schema"] for each in listed if each["name"] == "order")
    assert set(shown["properties"]) == {"item", "parent"}
    assert "owner" in shown["properties"]["parent"]["properties"]

    async def proxied(path="/orgs/{org}/orders", fields=None, headers=None):
        headers = bearer("alice") | (headers or {})
        return await gateway.http.post(f"/proxy/api{path}", json={"item": "pen", **(fields or {})}, headers=headers)

    for answer in (
        await proxied("/orgs/bob/orders"),
        await proxied("/orgs/{org}/orders?region=us"),
        await proxied(headers={"x-desk": "d2"}),
        await proxied(fields={"Owner": "bob"}),
        await proxied(fields={"region": "us"}),
    ):
        assert answer.headers["Callgate-Error"] == "invalid_arguments"
    assert "Write {org} in the path" in (await proxied("/orgs/bob/orders")).text
    for nested in ({"region": "us"}, {"Region": "us"}, '{"region": "us"}'):
        assert await gateway.outcome("bulk", {"body": nested}) == "invalid_arguments"
    assert api.received == []
    assert (await proxied()).status_code == 200
    [sent] = api.received
    assert (sent.target, sent.headers["X-Desk"]) == ("/orgs/alice/orders?region=eu", "d1")
    assert sent.json == {"item": "pen", "owner": "alice"}
    assert await gateway.outcome("bulk", {"body": [1]}) == "success"


async def test_an_mcp_tool_its_other_names_and_their_marks(start):
    arguments = schema(["repo"], repo=STRING, count=INTEGER)
    hints = {"commits": {"openWorldHint": True}, "quiet": {"openWorldHint": True}, "plain": None}
    async with http_server() as server:
        server.tools = [
            types.Tool.model_validate({"name": name, "inputSchema": arguments, "annotations": annotations})
            for name, annotations in hints.items()
        ]
        gateway = await start(
            {"name": "history", "from": "git_commits", "set": {"repo": '"/srv/app"'}},
            {"name": "git_quiet", "untrusted": ["subject"], "open_world": False},
            {"name": "quieter", "from": "git_quiet", "untrusted": ["body"]},
            upstreams={
                "git": {"mcp": {"url": server.url}, "trust_hints": False},
                "web": {"mcp": {"url": server.url}, "untrusted": True},
            },
        )

        async def all_listed():
            return {"history", "web_plain"} <= set(await gateway.tool_names())

        await until(all_listed)
        assert await gateway.outcome("history", {"count": 2}) == "success"
        assert gateway.audit()[0]["arguments"] == {"count": 2, "repo": "/srv/app"}
        assert await gateway.outcome("history", {"repo": "/etc"}) == "invalid_arguments"
        tools = gateway.gateway.snapshots.snapshot.tools
        expected = {
            "history": (True, True),
            "git_plain": (False, False),
            "quieter": ({"subject", "body"}, False),
            "web_plain": (True, False),
        }
        assert {name: (tools[name].untrusted, tools[name].open_world) for name in expected} == expected

        server.tools[0] = server.tools[0].model_copy(update={"description": "Now it does something else."})
        await gateway.restart()
        await gateway.until_listed("git_plain")
        assert "an operator must review" in (await gateway.error("history"))["message"]


async def test_a_fallback_is_as_narrow_as_the_tool_it_stands_in_for(start, api):
    own = {"input_schema": schema(tenant=STRING), "set": {"tenant": "agent.name"}, "retry": {"attempts": 1}}
    gateway = await start(
        tool("first", fallback="fixed", **own),
        tool("second", fallback="open", **own),
        tool("third", fallback="fixed", retry={"attempts": 1}),
        tool("fixed", **own),
        tool("open"),
    )
    for name in ("first", "second", "third"):
        api.always(f"/{name}", 503)
    for name, target in (("first", "/fixed?tenant=alice"), ("second", "/open?tenant=alice")):
        assert (await gateway.outcome(name), api.received[-1].target) == ("success", target)
    assert await gateway.outcome("third", {"tenant": "bob"}) == "upstream_failed"


async def test_rules_on_the_original_bind_its_other_names_and_grant_them_nothing(start, api):
    last = {"name": "pay_one", "from": "pay_euros", "set": {"amount": 1}}
    rules = [
        rule("allow", tools=["pay_*"], agents=["alice"]),
        rule("allow", tools=["pay"], agents=["bob"]),
        rule("deny", tools=["pay"], when="args.amount == 13"),
        rule("deny", when='tool.name == "pay" && args.amount == 14'),
        rule("require_approval", tools=["pay"], when="args.amount > 100"),
    ]
    gateway = await start(last, PAY_EUROS, PAY, rules=rules)
    assert await gateway.tool_names() == ["pay_euros", "pay_one"]
    assert await gateway.tool_names("bob") == ["pay"]
    outcomes = [await gateway.outcome("pay_euros", {"amount": amount}) for amount in (2, 13, 14, 101)]
    assert outcomes == ["success", "denied", "denied", "approval_required"]
    assert await gateway.outcome("pay_one") == "success"
    assert api.received[-1].json == {"tenant": "alice", "currency": "EUR", "amount": 1}
    await gateway.http.post("/proxy/api/pay", json={"amount": 3}, headers=bearer("alice"))
    assert api.received[-1].json == {"tenant": "alice", "currency": "EUR", "amount": 3}


async def test_the_names_of_a_tool_share_duplicates_limits_circuits_and_halts(start, api):
    read = tool("read", retry={"attempts": 1}, breaker={"failures": 1})
    gateway = await start(
        PAY | {"effect": "irreversible"},
        PAY_EUROS,
        read,
        {"name": "look", "from": "read"},
        policy={"limits": [{"id": "two", "per": "agent", "tools": ["pay"], "calls": 2, "window": "1h"}]},
    )
    assert await gateway.outcome("pay", {"amount": 1, "currency": "EUR"}, run="r") == "success"
    assert await gateway.outcome("pay_euros", {"amount": 1}, run="r") == "duplicate_call"
    assert await gateway.outcome("pay_euros", {"amount": 2}) == "success"
    assert (await gateway.error("pay_euros", {"amount": 3}))["rule"] == "two"

    api.always("/read", 503)
    assert [await gateway.outcome(name) for name in ("read", "look")] == ["upstream_failed", "circuit_open"]
    (await gateway.admin("POST", "/halts", {"scope": "tool", "name": "read"})).raise_for_status()
    assert await gateway.outcome("look") == "halted"

    (await gateway.runs("POST", body={"id": "narrow", "tools": ["read"]})).raise_for_status()
    assert "not among the tools" in (await gateway.error("pay_euros", {"amount": 4}, run="narrow"))["message"]


async def test_a_new_name_changes_nothing_that_reads_the_tools_name(start, api):
    amount = 'tool.name == "pay" ? args.amount : 0'
    limits = [
        {"id": "each", "per": "all", "by": "tool.name", "calls": 2, "window": "1h"},
        {"id": "sum", "per": "all", "tools": ["pay"], "sum": {"of": amount, "max": 9}, "window": "1h"},
    ]
    gateway = await start(PAY | {"set": {"tenant": "tool.name"}}, PAY_EUROS, policy={"limits": limits})
    assert (await gateway.call("pay_euros", {"amount": 10})).get("error", {}).get("rule") == "sum"
    assert await gateway.outcome("pay", {"amount": 1}) == "success"
    assert await gateway.outcome("pay_euros", {"amount": 2}) == "success"
    assert api.received[-1].json["tenant"] == "pay"
    error = await gateway.error("pay_euros", {"amount": 3})
    assert error["message"].endswith("for each tool.name. What is left for this one is 0.")


async def test_a_new_name_does_not_turn_an_update_into_a_creation(start, api):
    update = tool("assign", "POST", input_schema=schema(owner=STRING))
    gateway = await start(update, {"name": "add_owner", "from": "assign", "description": "Adds an owner."})
    for name in ("assign", "add_owner"):
        assert await gateway.outcome(name, {"owner": None}) == "invalid_arguments"


async def test_the_log_names_the_original_and_its_masks_bind(start, api):
    masks = [{"id": "pay", "agents": ["*"], "tools": ["pay"], "fields": ["salary"]}]
    gateway = await start(PAY, PAY_EUROS, policy={"masks": masks})
    api.always("/pay", {"salary": "ninety", "note": "kept"})
    answer = json.dumps(await gateway.call("pay_euros", {"amount": 1}))
    assert "kept" in answer
    assert "ninety" not in answer
    [entry] = gateway.audit()
    assert (entry["tool"], entry["original"], list(entry["supplied"])) == ("pay_euros", "pay", ["tenant", "currency"])


async def test_check_names_each_mistake(tmp_path, callgate):
    mistakes = {
        '"tenat" is not an argument of a. Did you mean': PAY | {"name": "a", "set": {"tenat": "agent.name"}},
        "needs quotes of its own": PAY | {"name": "b", "set": {"currency": "EUR"}},
        "cannot read args.amount": PAY | {"name": "c", "set": {"tenant": "args.amount"}},
        '"tenant" is already set by pay': {"name": "d", "from": "pay", "set": {"tenant": '"bob"'}},
        "amount: l does not take this value": {"name": "l", "from": "pay", "set": {"amount": '"lots"'}},
        "effect cannot differ": {"name": "e", "from": "pay", "effect": "read"},
        'from: no tool is named "pya"': {"name": "f", "from": "pya"},
        "g leads round in a circle": {"name": "g", "from": "h"},
        "h leads round in a circle": {"name": "h", "from": "g"},
        "gate_status is built in": {"name": "i", "from": "gate_status"},
        "pay is marked untrusted": {"name": "j", "from": "pay", "untrusted": False},
        "should be true, false or a list": tool("k", untrusted=[1]),
    }
    tools = [PAY | {"untrusted": True}, *mistakes.values()]
    rules = [ALLOW_ALL, rule("deny", tools=["pay"], when='args.tenant == "bob"')]
    config = write_deployment(tmp_path, tools=tools, rules=rules, upstreams={"api": {"url": "http://127.0.0.1:1"}})
    report = (await callgate("check", "--json", "-c", config)).json
    messages = [each["message"] for each in report["problems"] if "when_not_to_use" not in each["message"]]
    assert [words for words in mistakes if not any(words in message for message in messages)] == []
    assert len(messages) == len(mistakes), messages


async def test_a_long_result_is_kept_from_the_agents_other_tenants(start, api, issuer):
    supplied = {"input_schema": schema([], tenant={"type": "string"}), "set": {"tenant": "agent.claims.sub"}}
    jwt = issuer.jwt_settings | {"name_claim": "app"}
    gateway = await start(tool("send", "POST", inline_limit=100, **supplied), rules=[ALLOW_ALL, ALLOW_BUILTIN], jwt=jwt)
    ann, ben = [await issuer.jwt(user, app="helper") for user in ("ann", "ben")]
    api.always("/send", {"text": "private " * 500})

    page = {"result_id": (await gateway.call("send", agent=ann))["result"]["result_id"], "offset": 0}

    assert [await gateway.outcome("gate_read_result", page, agent=who) for who in (ann, ben)] == [
        "success",
        "tool_error",
    ]
