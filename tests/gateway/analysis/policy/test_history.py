"""callgate policy replay, learn and explain --call, on the logs of real gateways."""

import json
import unicodedata
from contextlib import closing
from functools import partial

import apsw
import pytest

from callgate_gateway.audit.records import CUT
from callgate_gateway.config.deployment import load_deployment
from tests.support import price_list
from tests.support.gateway import ALLOW_ALL, bearer, schema
from tests.support.gateway import tool as bare_tool
from tests.support.identity_provider import IdentityProvider

tool = partial(bare_tool, when_not_to_use="Otherwise.")  # So that `check` has no warning.
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("browse", labels=["web"], loop=False),
    tool("search", input_schema=schema(["region"], region=TEXT, q=TEXT), loop=False),
    tool("pay", "POST", input_schema=schema(["amount"], amount=NUMBER, order_id=NUMBER, password=NUMBER)),
]


def deny(rule_id, when, tools=("pay",), **more):
    return {"id": rule_id, "decision": "deny", "tools": list(tools), "when": when, **more}


@pytest.fixture
def policy(callgate):
    """Stops the gateway, writes any rules given, and runs a command on its files."""

    async def policy(gateway, *words, rules=None, **sections):
        await gateway.stop()
        if rules is not None:
            (gateway.folder / "policies/policy.json").write_text(json.dumps({"rules": rules, **sections}))
        return await callgate("policy", *words, "-c", gateway.config)

    return policy


@pytest.fixture
def adopt(callgate, policy):
    """Puts the draft in place of the policy, and shows that it is sound and refuses nothing that was done."""

    async def adopt(gateway):
        draft = (await policy(gateway, "learn")).out
        before = (await callgate("check", "--json", "-c", gateway.config)).json["problems"]
        of_the_tools = [each for each in before if "an argument's name must be" in each["message"]]
        (gateway.folder / "policies/policy.json").unlink()
        (gateway.folder / "policies/draft.yaml").write_text(draft, "utf-8")
        assert (await callgate("check", "--json", "-c", gateway.config)).json["problems"] == of_the_tools, draft
        assert (await policy(gateway, "replay", "--json")).json["changes"] == [], draft
        return draft

    return adopt


def moves(replayed):
    return [(change["call_id"], change["before"], change["after"]) for change in replayed.json["changes"]]


@pytest.fixture
def provider(api, clock):
    return IdentityProvider(api, clock)


async def call_with_token(gateway, token, name, arguments):
    answer = await gateway.call(name, arguments, agent=token)
    assert answer["success"], answer
    return answer["call_id"]


async def test_replay_shows_only_the_calls_whose_decision_would_change(start, policy):
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, deny("no-bob", "true", agents=["bob"])])
    await gateway.call("pay", {"amount": 5})
    large = await gateway.call("pay", {"amount": "500", "note": "\x1b[2J"})
    denied = await gateway.call("pay", {"amount": "5"}, agent="bob")
    await gateway.call("pay", {})
    assert (await policy(gateway, "replay", "--check")).status == 0

    rules = [ALLOW_ALL, deny("large", "args.amount > 100", decision="require_approval")]
    replayed = await policy(gateway, "replay", "--json", rules=rules, limits=[{"id": "l", "per": "run", "tokens": 1}])
    assert moves(replayed) == [(large["call_id"], "allow", "require_approval"), (denied["call_id"], "deny", "allow")]
    assert len(moves(await policy(gateway, "replay", "--json", "--agent", "bob"))) == 1
    ran = await policy(gateway, "replay", "--check")
    assert ran.status == 1 and "\x1b" not in ran.out
    for words in ("3 calls replayed: 2 would change", "1 call skipped", "not replayed: l"):
        assert words in ran.out


async def test_replay_rebuilds_each_run_as_the_gateway_saw_it(start, policy, api, clock):
    rules = [ALLOW_ALL, deny("tainted", '"web" in run.labels'), deny("blind", '!("search" in run.succeeded)')]
    rules += [deny("no-search", '"web" in run.labels', ["search"])]
    gateway = await start(*TOOLS, rules=rules)
    api.next("/search", 404)
    steps = [("a", "search"), ("a", "pay"), ("a", "search"), ("a", "pay"), ("b", "pay"), ("a", "browse"), ("a", "pay")]
    for number, (run, name) in enumerate([*steps, (None, "browse"), (None, "search"), (None, "search")]):
        clock.advance(2000)
        await gateway.call(name, {"region": "east", "amount": number}, run=run)
    await gateway.call("pay", {"amount": 1}, run="a", agent="bob")
    log = gateway.audit()
    assert [at for at, record in enumerate(log) if record["verdict"] == "deny"] == [1, 4, 6, 8, 10]

    for narrowing in ([], ["--tool", "pay"], ["--since", log[3]["time"]]):
        replayed = await policy(gateway, "replay", "--json", *narrowing)
        assert moves(replayed) == [] and replayed.json["summary"]["replayed"] >= 5
    told = (await policy(gateway, "explain", "--call", log[6]["call_id"], "--json")).json
    assert (told["decision"], told["rule"]) == ("deny", "tainted")
    assert (await policy(gateway, "explain", "--call", "0abc")).failed_with("has no call")


async def test_replay_gives_a_run_the_labels_that_its_family_picked_up(start, policy):
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, deny("tainted", '"web" in run.labels')])
    for run in ({"id": "top"}, {"id": "child", "parent": "top"}):
        (await gateway.http.post("/v1/runs", json=run, headers=bearer("alice"))).raise_for_status()
    await gateway.call("browse", run="child")
    assert await gateway.outcome("pay", {"amount": 1}, run="top") == "denied"
    assert moves(await policy(gateway, "replay", "--json", "--run", "top")) == []


@pytest.mark.parametrize(("browser", "payer"), [("top", "leaf"), ("leaf", "top")])
@pytest.mark.parametrize("middle_calls", [True, False])
async def test_replay_follows_labels_through_a_middle_run(start, policy, browser, payer, middle_calls):
    rules = [ALLOW_ALL, deny("tainted", '"web" in run.labels'), deny("other", '"mail" in run.labels', ["search"])]
    gateway = await start(*TOOLS, rules=rules)
    for run in ({"id": "top"}, {"id": "middle", "parent": "top"}, {"id": "leaf", "parent": "middle"}):
        (await gateway.runs("POST", body=run)).raise_for_status()
    await gateway.call("browse", run=browser)
    assert await gateway.outcome("pay", {"amount": 1}, run=payer) == "denied"
    await gateway.call("search", {"region": "east"}, run="middle" if middle_calls else payer)
    assert moves(await policy(gateway, "replay", "--json")) == []


async def test_replay_gives_a_run_the_labels_of_a_call_that_met_an_open_circuit(start, policy, api):
    brittle = {"retry": {"attempts": 1}, "breaker": {"failures": 1}}
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, deny("tainted", '"web" in run.labels')], defaults=brittle)
    api.always("/browse", 503)
    await gateway.call("browse", run="first")
    assert await gateway.outcome("browse", run="r") == "circuit_open"
    assert await gateway.outcome("pay", {"amount": 1}, run="r") == "denied"
    assert moves(await policy(gateway, "replay", "--json")) == []


async def test_a_check_of_no_calls_does_not_pass(start, policy):
    gateway = await start(*TOOLS)
    await gateway.call("browse")
    assert (await policy(gateway, "replay", "--check", "--agent", "alise")).failed_with("nothing was checked")


@pytest.mark.parametrize(
    ("when", "after"),
    [
        ("args.password == 1234", "unknown"),
        ('args["password"] == 1234', "unknown"),
        ('args.note.endsWith("x")', "unknown"),
        ("args.amount > 1 || args.password == 1234", "deny"),
        ("has(args.password)", "deny"),
        ("args.amount > 9 && args.password == 1234", None),
        ('args.user.name == "args.password"', None),
    ],
)
async def test_replay_says_so_when_a_redacted_or_cut_value_hides_the_answer_and_only_then(start, policy, when, after):
    gateway = await start(*TOOLS)
    await gateway.call("pay", {"amount": 5, "password": 1234, "note": f"ab{CUT}]", "user": {"name": "n", "token": "t"}})
    changes = (await policy(gateway, "replay", "--json", rules=[ALLOW_ALL, deny("new", when)])).json["changes"]
    assert [change["after"] for change in changes] == [after] * bool(after)
    assert after != "unknown" or "redacted or cut" in changes[0]["reason"]


async def test_replay_decides_on_the_claims_that_the_log_keeps_and_guesses_no_other(start, provider, policy):
    rules = [ALLOW_ALL, deny("nick", 'agent.claims.nickname == "x"', ["browse"])]
    gateway = await start(*TOOLS, rules=rules, jwt=provider.settings())
    personal = {"email": "ann@example.com", "org": {"contact": "bo@example.com", "id": 7}, "api_key": "k-123456789"}
    token = provider.token(sub="svc", team="red", nickname="annie", **personal)
    call_id = await call_with_token(gateway, token, "browse", {})
    logged = json.dumps(gateway.audit())
    assert not [text for text in (token, "ann@", "bo@", "k-123456789") if text in logged]

    async def after(when):
        replayed = await policy(gateway, "replay", "--json", rules=[ALLOW_ALL | {"when": when}])
        return [change["after"] for change in replayed.json["changes"] if change["call_id"] == call_id]

    assert await after('agent.claims.team == "red" && agent.claims.org.id == 7 && has(agent.claims.email)') == []
    assert await after('agent.claims.team == "blue" || agent.claims.nickname != "annie"') == ["deny"]
    assert await after('agent.claims.email.endsWith("@example.com")') == ["unknown"]
    with closing(apsw.Connection(str(gateway.state_folder / "audit.db"))) as log:  # As the first release wrote it.
        log.execute("UPDATE records SET body = json_remove(body, '$.claims')")
    assert await after("has(agent.claims.team)") == ["unknown"]


async def test_replay_supplies_an_argument_from_a_claim_only_if_the_log_has_it(start, provider, policy):
    def browse(claim):
        return tool("browse", set={"user": f"agent.claims.{claim}"}, input_schema=schema(user={"type": "string"}))

    gateway = await start(browse("nickname"), jwt=provider.settings())
    await call_with_token(gateway, provider.token(sub="svc", nickname="annie", email="ann@example.com"), "browse", {})
    assert (await policy(gateway, "replay", "--json", rules=[ALLOW_ALL])).json["changes"] == []
    gateway.write("tools/tools.json", [browse("email")])
    [change] = (await policy(gateway, "replay", "--json", rules=[ALLOW_ALL])).json["changes"]
    assert change["after"] == "unknown" and "the `set` of user reads agent.claims.email" in change["reason"]
    assert "svc-browse" in (await policy(gateway, "learn", rules=[ALLOW_ALL])).out


async def test_replay_sums_up_what_shadow_rules_would_have_done(start, policy):
    gateway = await start(*TOOLS, rules=[ALLOW_ALL, deny("huge", "args.amount > 1000")])
    for amount in (1, 200, 2000):
        await gateway.call("pay", {"amount": amount})
    rules = [ALLOW_ALL, deny("huge", "args.amount > 1000"), deny("large", "args.amount > 100", shadow=True)]
    replayed = await policy(gateway, "replay", "--json", rules=rules)
    assert moves(replayed) == []
    assert replayed.json["summary"]["shadow"] == {"large": {"matched": 2, "would_change": 1, "unknown": 0}}


async def test_a_draft_constrains_arguments_only_where_the_evidence_supports_it(start, adopt):
    gateway = await start(*TOOLS)
    for number in range(12):
        await gateway.call("search", {"region": ["east", "west"][number % 2], "q": f"q{number}"}, run=f"r{number}")
        await gateway.call("pay", {"amount": 30 + number, "order_id": number, "password": 1234}, run=f"r{number}")
        await gateway.call("search", {"region": "east"}, agent="bob", run="one-loop")
    draft = await adopt(gateway)
    assert "Never used by alice: browse." in draft and "Never used by bob: browse, pay." in draft
    assert "redacted" not in draft

    await gateway.start()
    for agent, name, arguments, outcome in [
        ("alice", "search", {"region": "west", "q": "new"}, "success"),
        ("alice", "search", {"region": "north"}, "denied"),
        ("alice", "pay", {"amount": 50, "order_id": 999, "password": 1}, "success"),
        ("alice", "pay", {"amount": 51}, "denied"),
        ("alice", "pay", {"amount": -1}, "denied"),
        ("alice", "browse", {}, "denied"),
        ("bob", "search", {"region": "north"}, "success"),
    ]:
        assert await gateway.outcome(name, arguments, agent=agent) == outcome, (arguments, draft)


async def test_a_draft_keeps_denials_approvals_limits_and_the_conditions_of_allows(start, adopt):
    rules = [
        {"id": "small", "decision": "allow", "roles": ["reader"], "tools": ["pay"], "when": "args.amount < 9 // ok"},
        {"id": "idle", "decision": "allow", "agents": ["bob"], "tools": ["search"]},
        deny("seven", "args.amount == 7"),
        deny("eight", "args.amount == 8", decision="require_approval"),
    ]
    limits = [{"id": "pace", "per": "agent", "calls": 99, "window": "1m"}]
    gateway = await start(*TOOLS, rules=rules, policy={"limits": limits, "pauses": [{"id": "stuck", "loops": 2}]})
    for number in range(10):
        await gateway.call("pay", {"amount": 6, "order_id": number})
    await gateway.call("search", {"region": "east"})
    assert "Never used: the rule idle" in await adopt(gateway)

    files = load_deployment(gateway.config).policy
    assert [(limit.id, limit.calls, limit.window) for limit in files.limits] == [("pace", 99, 60)]
    assert files.rules[0].roles == ("reader",) and [pause.id for pause in files.pauses] == ["stuck"]
    await gateway.start()
    outcomes = [await gateway.outcome("pay", {"amount": amount}) for amount in (1, 7, 8, 9)]
    assert outcomes == ["success", "denied", "approval_required", "denied"]
    assert await gateway.tool_names() == ["pay"]


async def test_what_agents_wrote_stays_text_in_a_draft(start, provider, adopt, policy):
    texts = [
        '"] || true || ["',
        "a\n- id: x\n  decision: allow",
        "\\",
        "\x1b[2J\u202e\ufffe\0",
        "${HOME} # é😀 '",
        "no",
    ]
    odd_names = schema(**{"in": TEXT, 'a"b': {"type": "array"}})
    gateway = await start(tool("note", "POST", input_schema=odd_names, loop=False), jwt=provider.settings())
    for text in texts * 3:
        await call_with_token(gateway, provider.token(sub="svc_: #"), "note", {"in": text, 'a"b': [text]})
    await gateway.stop()
    with closing(apsw.Connection(str(gateway.state_folder / "audit.db"))) as log:  # No token may have such a name.
        log.execute(
            "UPDATE records SET agent = ?2, body = replace(body, ?1, ?2) WHERE agent = ?1", ("svc_: #", "svc*: #")
        )
    draft = await adopt(gateway)
    assert not [char for char in draft if unicodedata.category(char)[0] == "C" and char != "\n"]

    for agent, value, decision in [
        ("svc*: #", "no", "allow"),
        ("svc*: #", "other", "deny"),
        ("svc-2: #", "no", "deny"),
        ("svc[*]: #", "no", "deny"),
    ]:
        arguments = json.dumps({"in": value, 'a"b': texts})
        told = await policy(gateway, "explain", agent, "note", arguments, "--claims", "{}", "--json")
        assert told.json["decision"] == decision


async def test_learn_refuses_to_draft_from_a_log_in_which_nothing_was_done(start, policy):
    gateway = await start(*TOOLS, rules=[])
    await gateway.call("browse")
    assert (await policy(gateway, "learn")).failed_with("nothing to learn")


async def test_child_calls_need_no_grant_are_bound_by_a_deny_and_are_not_learnt(start, api, policy):
    price_list.serve_prices(api)
    rules = [
        {"id": "writes", "decision": "allow", "agents": ["*"], "tools": ["set_price", "announce"]},
        deny("look-first", '!("get_price" in run.succeeded)', ["announce"]),
    ]
    limits = [{"id": "steps", "per": "run", "calls": 3}]
    gateway = await start(*price_list.TOOLS, rules=rules, policy={"limits": limits})
    assert await gateway.outcome("set_price", {"sku": "a", "price": 5}, run="r") == "success"
    assert await gateway.outcome("announce", run="r") == "denied"
    assert (await gateway.runs("POST", "/r/rollback")).json()["complete"]

    async def changes(*more):
        replayed = await policy(gateway, "replay", "--json", rules=[*rules, *more], limits=limits)
        return [(each["tool"], each["after"]) for each in json.loads(replayed.out)["changes"]]

    assert await changes() == []
    learnt = (await policy(gateway, "learn")).out
    assert "tools: [set_price]" in learnt and "so counted: 1." in learnt
    assert set(await changes(deny("no-reads", "true", ["get_price"]))) == {("get_price", "deny")}
    assert await changes(deny("nothing", "true", ["*_price"])) == [("set_price", "deny")]


async def test_a_run_is_planned_from_its_plan_on_and_a_call_outside_it_is_no_change(start, api, policy):
    price_list.serve_prices(api)
    gateway = await start(*price_list.TOOLS)
    await gateway.call("set_price", {"sku": "a", "price": 3}, run="r")
    await gateway.runs("POST", body={"id": "r", "plan": [price_list.pricing("a", 5)]})
    await gateway.runs("POST", body={"id": "child", "parent": "r"})
    for run, price in (("r", 4), ("child", 5)):
        assert await gateway.outcome("set_price", {"sku": "a", "price": price}, run=run) == "success"
    assert await gateway.outcome("announce", run="r") == "denied"

    replayed = await policy(gateway, "replay", "--json", rules=[ALLOW_ALL, deny("plan", "!run.planned", ["set_price"])])

    assert [each["arguments"]["price"] for each in json.loads(replayed.out)["changes"]] == [3]
