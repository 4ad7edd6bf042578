"""callgate policy test and explain"""

import pytest

from tests.support.gateway import schema, tool, write_deployment

TOOLS = [
    tool("search", input_schema=schema(["q"], q={"type": "string"}, limit={"type": "integer", "default": 10})),
    tool("pay", "POST", input_schema=schema(["amount"], amount={"type": "integer"})),
]
RULES = [
    {"id": "few", "decision": "allow", "roles": ["reader"], "tools": ["search"], "when": "args.limit <= 10"},
    {"id": "payers", "decision": "allow", "agents": ["bob"], "tools": ["pay"], "when": '"search" in run.succeeded'},
    {"id": "large", "decision": "require_approval", "tools": ["pay"], "when": "args.amount > 100"},
    {"id": "night", "decision": "deny", "tools": ["pay"], "when": "now.getHours() == 3", "shadow": True},
]
LIMITS = [{"id": "daily", "per": "agent", "tools": ["pay"], "sum": {"of": "args.amount", "max": 500}, "window": "1d"}]
SEARCH = {"agent": "alice", "tool": "search", "args": {"q": "a"}}
PAY = {"agent": "bob", "tool": "pay", "args": {"amount": "101"}, "now": "2025-01-01T12:00:00Z"}


@pytest.fixture
def deploy(tmp_path):
    def deploy(*tests):
        policy, upstreams = {"limits": LIMITS, "tests": tests}, {"api": {"url": "http://127.0.0.1:1"}}
        tools = [each | {"when_not_to_use": "Otherwise."} for each in TOOLS]
        write_deployment(tmp_path, tools=tools, rules=RULES, policy=policy, upstreams=upstreams)

    return deploy


async def test_tests_see_repairs_defaults_and_the_run_and_unreached_rules_are_listed(callgate, deploy):
    deploy(
        SEARCH | {"expect": "allow", "rule": "few"},
        SEARCH | {"agent": "anyone", "roles": ["reader"], "args": {"q": "a", "limit": "11"}, "expect": "deny"},
        PAY | {"run": {"succeeded": ["search"]}, "expect": "require_approval"},
        PAY | {"run": {"id": "implicit", "succeeded": ["search"]}, "expect": "deny"},
        PAY | {"agent": "alice", "args": {}, "expect": "deny"},
    )
    ran = await callgate("policy", "test")
    assert ran.status == 0 and "5 passed, 0 failed" in ran.out and "no test reaches the rule night" in ran.out
    assert (await callgate("policy", "test", "--json")).json["unreached"] == ["night"]


@pytest.mark.parametrize(
    ("test", "words"),
    [
        ({"expect": "deny"}, "expected deny, got allow by few"),
        ({"expect": "allow", "rule": "payers"}, "expected allow by payers, got allow by few"),
        ({"expect": "allow", "run": {"succeeded": ["serch"]}}, 'run.succeeded: no tool is named "serch"'),
        ({"expect": "deny", "tool": "serch"}, 'Did you mean "search"'),
        ({"expect": "deny", "agent": "alise"}, 'Did you mean "alice"'),
        ({"expect": "deny", "args": {}}, "got invalid_arguments: /q"),
    ],
)
async def test_a_wrong_or_misspelt_test_fails_with_its_place_and_cause(callgate, deploy, test, words):
    deploy(SEARCH | test)
    ran = await callgate("policy", "test")
    assert ran.status == 1 and words in ran.out and ran.out.startswith("policies/policy.json:")


async def test_a_test_and_explain_can_say_that_the_run_has_a_plan(callgate, tmp_path):
    rules = [{"id": "planned", "decision": "allow", "agents": ["bob"], "tools": ["pay"], "when": "run.planned"}]
    tests = [PAY | {"expect": "deny"}, PAY | {"run": {"planned": True}, "expect": "allow"}]
    upstreams = {"api": {"url": "http://127.0.0.1:1"}}
    write_deployment(tmp_path, tools=TOOLS, rules=rules, policy={"tests": tests}, upstreams=upstreams)
    assert "2 passed, 0 failed" in (await callgate("policy", "test")).out
    asked = "policy", "explain", "bob", "pay", '{"amount": 7}', "--json"
    assert [(await callgate(*asked, *flag)).json["decision"] for flag in ((), ("--planned",))] == ["deny", "allow"]


async def test_explain_says_why_each_rule_did_or_did_not_match_and_what_limits_apply(callgate, deploy):
    deploy()
    told = (
        await callgate("policy", "explain", "bob", "pay", '{"amount": "7"}', "--succeeded", "search", "--json")
    ).json
    assert (told["decision"], told["rule"], told["arguments"]) == ("allow", "payers", {"amount": 7})
    why = {rule["id"]: (rule["matched"], rule["why"]) for rule in told["rules"]}
    assert why["payers"] == (True, '"search" in run.succeeded is true')
    assert why["large"] == (False, "args.amount > 100 is false")
    assert why["few"] == (False, "roles is [reader], and the call has none; tools is [search], and the call has pay")
    assert [limit["allows"] for limit in told["limits"]] == ["args.amount up to 500 in all for each agent, every 1d"]

    ran = await callgate("policy", "explain", "--agent", "bob", "--tool", "pay", "--args", '{"amount": 7}')
    assert "deny (payers): no rule allows it" in ran.out
    assert "invalid_arguments: /amount" in (await callgate("policy", "explain", "bob", "pay")).out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["bob"], "give AGENT TOOL"),
        (["bob", "serch"], 'Did you mean "search"'),
        (["bob", "pay", "[1]"], "should be a JSON object"),
        (["bob", "--call", "1"], "goes alone"),
        (["--call", "1"], "no audit log"),
    ],
)
async def test_explain_names_what_is_wrong_with_its_arguments(callgate, deploy, words, cause):
    deploy()
    assert (await callgate("policy", "explain", *words)).failed_with(cause)
