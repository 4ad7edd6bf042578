"""Limits and labels that reach past one run, agent or replica."""

import asyncio
import os
from collections import Counter

import pytest

from callgate_gateway.config.deployment import InvalidDeployment
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, tool, unused_port
from tests.support.redis_servers import redis_cluster

REFUND = tool("refund", "POST", loop=False)
CAP = {"id": "cap", "per": "all", "tools": ["refund"], "sum": {"of": "args.amount", "max": 500}}
AGENTS = ("alice", "bob")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


@pytest.fixture(params=["embedded", "redis", "redis cluster"])
def replicas(request, start):
    """Two replicas of one deployment. The embedded store has one, given twice."""
    store = {}
    if request.param == "redis":
        store["store"] = request.getfixturevalue("redis_store")
    elif request.param == "redis cluster":
        url = request.getfixturevalue("cluster")[0].url
        store["store"] = {"url": url, "cluster": True, "prefix": os.urandom(4).hex()}

    async def replicas(*tools, limits=(), **files):
        files |= {"policy": {"limits": list(limits)}, **store}
        first = await start(*tools, **files)
        return first, await start(*tools, **files) if store else first

    return replicas


async def race(gateways, arguments, *, each=6, agents=AGENTS):
    calls = [(gateway, agent) for _ in range(each) for gateway in gateways for agent in agents]
    # Each differs from the rest, or it could be refused as the repeat of a write in flight.
    racing = (one.outcome("refund", arguments | {"n": n}, agent=agent) for n, (one, agent) in enumerate(calls))
    return Counter(await asyncio.gather(*racing))


async def left(gateway, agent="alice"):
    rows = (await gateway.call("gate_status", agent=agent))["result"]["limits"]
    return {row["limit"]: row.get("left") for row in rows}


async def test_racing_agents_share_one_cap_and_each_customer_has_a_count(replicas, api, clock):
    each = {"id": "each", "per": "all", "by": "args.customer", "tools": ["refund"], "calls": 3, "window": "1d"}
    one, two = both = await replicas(REFUND, limits=[CAP, each], rules=[ALLOW_ALL, ALLOW_BUILTIN])
    assert await race(both, {"amount": 10, "customer": 5}) == {"success": 3, "rate_limited": 21}
    for customer in (5.0, "5"):
        assert await two.outcome("refund", {"amount": 1, "customer": customer}) == "rate_limited"
    assert await race(both, {"amount": 200, "customer": 6}) == {"success": 2, "budget_exceeded": 22}
    assert sum(request.json["amount"] for request in api.received) == 430

    error = await one.error("refund", {"amount": 71, "customer": 7}, agent="bob")
    assert error["message"].endswith("500 in all for all agents together. What is left is 70, and this call needs 71.")
    error = await one.error("refund", {"amount": 1})
    assert (error["code"], error["rule"]) == ("denied", "each")
    assert (await two.call("gate_status", agent="bob"))["result"]["limits"] == [
        {"limit": "cap", "measure": "sum", "max": 500, "left": 70, "per": "all", "tools": ["refund"]},
        {"limit": "each", "measure": "calls", "max": 3, "by": "args.customer", "per": "all"}
        | {"tools": ["refund"], "window": 86_400},
    ]
    clock.advance(86_401)
    await two.restart()
    assert await two.outcome("refund", {"amount": 70, "customer": 5}) == "success"


async def test_calls_that_do_no_work_take_nothing_from_those_that_fit(replicas, api):
    own = {"id": "own", "per": "agent", "agents": ["alice"], "tools": ["refund"], "calls": 1}
    limits = [CAP | {"tools": ["refund", "away", "held", "poll"]}, own]
    rules = [ALLOW_ALL, ALLOW_BUILTIN, {"id": "ask", "decision": "require_approval", "tools": ["held"]}]
    away = tool("away", "POST", upstream="gone")
    one, two = both = await replicas(
        *(REFUND, away, tool("held", "POST"), tool("poll")),
        limits=limits,
        rules=rules,
        upstreams={"gone": {"url": f"http://127.0.0.1:{unused_port()}"}},
    )
    assert (await one.error("away", {"amount": 500}))["executed"] == "no"
    assert await one.outcome("held", {"amount": 500}) == "approval_required"
    assert await one.outcome("held", {"amount": 501}) == "budget_exceeded"  # Nobody is asked for nothing.
    polls = Counter([await two.outcome("poll", {"amount": 10}, run="r") for _ in range(8)])
    assert polls["loop_detected"] > 0
    rest = 500 - 10 * polls["success"]
    assert (await left(one))["cap"] == rest

    # All but one of alice's calls pass the cap and then lose to her own limit. Bob's must not be kept out by them.
    share = {"amount": rest / 5}
    hers, his = await asyncio.gather(race(both, share, agents=["alice"]), race(both, share, each=2, agents=["bob"]))
    assert (hers, his) == ({"success": 1, "budget_exceeded": 11}, {"success": 4})
    assert await left(two) == {"cap": 0, "own": 0}


async def test_usage_and_time_count_for_all_and_a_refusal_leaves_no_label(replicas):
    web, send = tool("web", labels=["web"]), tool("send", "POST")
    after_web = {"id": "after-web", "decision": "deny", "tools": ["send"], "when": '"web" in agent.labels'}
    limit = {"id": "bill", "per": "all", "tools": ["web"], "cost": 10, "duration": "1h"}
    one, two = await replicas(web, send, limits=[limit], rules=[ALLOW_ALL, after_web])
    assert await one.outcome("web", run="first") == "success"
    assert await two.outcome("send", run="second") == "denied"
    assert (await one.runs("POST", "/first/usage", {"cost": 10})).is_success
    assert await two.outcome("web", agent="bob") == "budget_exceeded"
    assert await two.outcome("send", agent="bob") == "success"


async def test_an_agent_keeps_its_labels_for_an_hour_whatever_its_run_id(replicas, api, clock):
    tools = tool("web", labels=["web"], loop=False), tool("vault", labels=["vault"], loop=False)
    rules = [
        ALLOW_ALL,
        {"id": "no-vault", "decision": "deny", "tools": ["vault"], "when": '"web" in agent.labels'},
        {"id": "no-web", "decision": "deny", "tools": ["web"], "when": '"vault" in agent.labels'},
    ]
    both = await replicas(*tools, rules=rules)
    calls = [(name, gateway) for _ in range(5) for name in ("web", "vault") for gateway in both]
    await asyncio.gather(*(gateway.call(name, run=f"r{n}") for n, (name, gateway) in enumerate(calls)))
    ((_, count),) = Counter(request.target for request in api.received).items()
    loser = "vault" if api.received[0].target == "/web" else "web"
    assert count == 10
    assert loser in await both[0].tool_names()
    assert await both[0].outcome(loser, agent="bob") == "success"
    clock.advance(3599)
    assert await both[1].outcome(loser) == "denied"
    clock.advance(12)
    assert await both[1].outcome(loser) == "success"


@pytest.mark.parametrize("per", ["run", "agent"])
async def test_by_divides_any_limit_and_stores_no_value(start, redis_server, redis_store, per):
    limit = {"id": "each", "per": per, "by": "[args.region, args.card]", "calls": 1}
    gateway = await start(REFUND, policy={"limits": [limit]}, rules=[ALLOW_ALL, ALLOW_BUILTIN], store=redis_store)
    arguments = {"region": 1, "card": "canary" * 5000}
    assert await gateway.outcome("refund", arguments, run="r") == "success"
    error = await gateway.error("refund", arguments | {"region": 1.0}, run="r")
    assert (error["code"], "canary" in str(error)) == ("budget_exceeded", False)
    assert await gateway.outcome("refund", arguments | {"region": 2}, run="r") == "success"
    assert await gateway.outcome("refund", arguments, run="r", agent="bob") == "success"
    assert await gateway.outcome("refund", arguments, run="s") == ("success" if per == "run" else "budget_exceeded")
    assert (await gateway.call("gate_status", run="r"))["result"]["budget_left"] == {}
    keys = redis_server.client.keys(f"{redis_store['prefix']}:*calls:each*")
    assert keys
    assert all(len(key) < 100 and "canary" not in str(key) for key in keys)


async def test_a_team_shares_a_bill(start):
    teams = {"alice": "sales", "bob": "sales", "carol": "support"}
    agents = {who: {"key": f"{who}-0123456789-abcdef", "roles": [team]} for who, team in teams.items()}
    alice, bob, other = (agent["key"] for agent in agents.values())
    limit = {"id": "bill", "per": "all", "by": "agent.roles[0]", "cost": 10}
    gateway = await start(REFUND, agents=agents, policy={"limits": [limit]})
    for agent, cost, rest in ((alice, 4, 6), (other, 1, 9), (bob, 6, 0)):
        assert (await gateway.runs("POST", "/r/usage", {"cost": cost}, agent=agent)).json()["budget_left"] == {
            "cost": rest
        }
    assert [await gateway.outcome("refund", agent=each) for each in (alice, other)] == ["budget_exceeded", "success"]


async def test_a_limit_binds_another_name_for_its_tool_through_the_same_counter(start):
    allow = ALLOW_ALL | {"tools": ["*"]}
    gateway = await start(REFUND, {"name": "pay_back", "from": "refund"}, policy={"limits": [CAP]}, rules=[allow])
    assert await gateway.outcome("pay_back", {"amount": 300}) == "success"
    assert await gateway.outcome("refund", {"amount": 300}, agent="bob") == "budget_exceeded"


@pytest.mark.parametrize(
    ("limit", "fault"),
    [
        ({"by": "args.a", "cost": 1}, "tokens and cost belong to no call"),
        ({"by": "args.a", "duration": "1h"}, "by cannot divide a run's age"),
        ({"by": None, "calls": 1}, "is blank"),
        ({"by": "call.targets", "calls": 1}, 'call has no field "targets"'),
    ],
)
async def test_a_by_that_cannot_work_is_an_error(start, limit, fault):
    with pytest.raises(InvalidDeployment, match=fault):
        await start(REFUND, policy={"limits": [{"id": "each", "per": "run", **limit}]})
