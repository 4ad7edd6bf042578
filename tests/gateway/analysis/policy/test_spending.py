"""callgate policy replay on limits, against what a real gateway decided."""

import json
import random

import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool

NUMBER = {"type": "integer"}
TOOLS = [
    tool("look", loop=False),
    tool("pay", "POST", input_schema=schema(["amount"], amount=NUMBER, customer=NUMBER, password=NUMBER), loop=False),
]
SPEND = {"tools": ["pay"], "sum": {"of": "args.amount", "max": 100}}
LIMITS = [
    {"id": "steps", "per": "run", "calls": 5},
    {"id": "hourly", "per": "agent", "window": "1h", **SPEND},
    {"id": "shared", "per": "all", "window": "1h", "sum": {"of": "args.amount", "max": 150}},
    {"id": "each", "per": "all", "by": "args.customer", "window": "1h", "calls": 3},
]


@pytest.fixture
def replay(callgate):
    async def replay(gateway, limits, *words):
        await gateway.stop()
        (gateway.folder / "policies/policy.json").write_text(json.dumps({"rules": [ALLOW_ALL], "limits": limits}))
        return (await callgate("policy", "replay", "--json", *words, "-c", gateway.config)).json

    return replay


def moves(replayed):
    return [(change["call_id"], change["before"], change["after"]) for change in replayed["changes"]]


async def test_replay_refuses_exactly_the_calls_that_the_gateway_did(start, replay, clock):
    gateway, chance = await start(*TOOLS, policy={"limits": LIMITS}), random.Random(1)
    for run in ({"id": "top"}, {"id": "middle", "parent": "top"}, {"id": "leaf", "parent": "middle"}):
        (await gateway.runs("POST", body=run)).raise_for_status()
    for number in range(60):
        clock.advance(chance.choice([1, 30, 600]))
        arguments = {"amount": chance.randrange(60), "customer": number % 3}
        who = {"agent": chance.choice(["alice", "bob"]), "run": chance.choice(["top", "leaf", "other", None])}
        await gateway.call("pay", arguments, **who)
    refused = [each for each in gateway.audit() if each["outcome"] in ("rate_limited", "budget_exceeded")]
    assert {each["rule"] for each in refused} == {limit["id"] for limit in LIMITS}

    for narrowing in ([], ["--agent", "bob"], ["--run", "leaf"], ["--since", refused[0]["time"]]):
        replayed = await replay(gateway, LIMITS, *narrowing)
        assert moves(replayed) == [] and replayed["summary"]["replayed"]
    assert moves(await replay(gateway, [])) == [(each["call_id"], each["outcome"], "allow") for each in refused]


async def test_a_new_limit_gets_back_what_was_not_spent_and_says_where_the_log_begins(start, replay, api, clock):
    gateway = await start(*TOOLS, defaults={"retry": {"attempts": 1}})
    api.next("/pay", 429)
    ids = []
    for seconds, amount in [(1, 90), (60, 80), (1, 30), (3700, 31)]:
        clock.advance(seconds)
        ids.append((await gateway.call("pay", {"amount": amount}))["call_id"])
    replayed = await replay(gateway, [{"id": "hourly", "per": "agent", "window": "1h", **SPEND}])
    assert moves(replayed) == [(ids[2], "allow", "rate_limited")]
    assert replayed["summary"]["partial_windows"] == {"hourly": 3}


async def test_a_hidden_amount_leaves_its_window_unknown(start, replay, clock):
    gateway = await start(*TOOLS)
    ids = []
    for seconds, more in [(1, {"password": 1234}), (1, {}), (3700, {})]:
        clock.advance(seconds)
        ids.append((await gateway.call("pay", {"amount": len(ids), **more}))["call_id"])
    hidden = {"of": "has(args.password) ? args.password : 1", "max": 9}
    replayed = await replay(gateway, [{"id": "hourly", "per": "agent", "window": "1h", "sum": hidden}])
    assert moves(replayed) == [(ids[0], "allow", "unknown"), (ids[1], "allow", "unknown")]
