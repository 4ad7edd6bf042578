import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool

TOOLS = [tool("read", input_schema=schema(limit={"type": "integer", "default": 500})), tool("drop", "DELETE")]


def allow(**keys):
    return {"id": "grant", "decision": "allow", "agents": ["*"], "upstreams": ["*"], **keys}


def deny(**keys):
    return {"id": "block", "decision": "deny", **keys}


@pytest.mark.parametrize(
    ("rules", "alice", "bob"),
    [
        ([], [], []),
        ([allow(tools=[])], [], []),
        ([allow(roles=["read*"])], ["drop", "read"], []),
        ([allow(effects=["read"])], ["read"], ["read"]),
        ([allow(upstreams=["other"])], [], []),
        ([ALLOW_ALL, deny(agents=["bob"], tools=["dr?p"])], ["drop", "read"], ["read"]),
        ([ALLOW_ALL, deny(when="'destructive' in tool.labels")], ["read"], ["read"]),
        ([ALLOW_ALL, deny(when="args.limit > 5")], ["drop", "read"], ["drop", "read"]),
        ([allow(when="agent.name == 'bob' && args.limit < 5")], [], ["drop", "read"]),
    ],
)
async def test_an_agent_is_shown_only_what_it_could_call(start, rules, alice, bob):
    gateway = await start(*TOOLS, rules=rules)
    assert (await gateway.tool_names("alice"), await gateway.tool_names("bob")) == (alice, bob)
    for name in {"drop", "read"} - set(bob):
        assert await gateway.outcome(name, {"limit": 1}, agent="bob") == "denied"


@pytest.mark.parametrize(
    ("rules", "arguments", "outcome"),
    [
        ([allow(when="args.region == 'east'")], {"region": "east"}, "success"),
        ([allow(when="args.region == 'east'")], {"region": "east\0west"}, "denied"),
        ([allow(when="args.region == 'east'")], {"region": "east", "id": 10**30}, "success"),
        ([allow(when="args.region == 'east'")], {}, "denied"),
        ([allow(when="args.region")], {"region": "true"}, "denied"),
        ([allow(when="args.limit <= 100")], {"limit": "50"}, "success"),
        ([allow(when="args.limit <= 100")], {"limit": 10**30}, "denied"),
        ([allow(when="args.limit <= 100")], {}, "denied"),
        ([allow(when="now.getFullYear() == 2027")], {}, "success"),
        ([ALLOW_ALL, deny(when="args.region == 'west'")], {}, "denied"),
        ([ALLOW_ALL, deny(when="args.region == 'west'")], {"region": "east"}, "success"),
    ],
)
async def test_conditions_see_the_repaired_arguments_and_fail_closed(start, rules, arguments, outcome):
    assert await (await start(*TOOLS, rules=rules)).outcome("read", arguments) == outcome


async def test_a_default_is_seen_by_policy_but_not_sent(start, api):
    gateway = await start(*TOOLS, rules=[allow(when="args.limit == 500")])
    assert (await gateway.call("read"))["result"]["target"] == "/read"


async def test_a_denial_carries_the_nearest_rules_words_and_alternatives(start):
    rule = allow(when="args.limit < 5", message="Up to 4 rows.", alternatives=[{"tool": "drop", "when": "Always."}])
    error = await (await start(*TOOLS, rules=[rule])).error("read")
    assert (error["rule"], error["message"]) == ("grant", "read was not called. Up to 4 rows.")
    assert error["alternatives"] == [{"tool": "drop", "reason": "Always."}]


@pytest.mark.parametrize("arguments", [{"env": ["prod"]}, {"env": "test", "Env": "prod"}])
@pytest.mark.parametrize("when", ["args.env == 'prod'", "args['env'] == 'prod'", '"env" in args'])
async def test_an_undeclared_argument_cannot_be_disguised_from_policy(start, api, arguments, when):
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, deny(when=when)])
    assert (await gateway.outcome("drop", arguments), api.received) == ("invalid_arguments", [])
