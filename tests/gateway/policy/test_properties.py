"""What holds for every policy, on random rules and calls."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from callgate_gateway.analysis.policy.hidden import split_rules
from callgate_gateway.core.call import Agent
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.policy.decision import Policy, decide, run_facts
from callgate_gateway.policy.files import PolicyFiles, Rule
from callgate_registry.definition import Effect
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool

seeded = settings(max_examples=120, derandomize=True, database=None, deadline=None)

PERMITS = {"deny": 0, "require_approval": 1, "allow": 2}
ANYTHING = Schema({"type": "object"})
TOOLS = [
    Tool("get_a", "api", None, Effect.READ, ANYTHING),
    Tool("get_b", "web", None, Effect.READ, ANYTHING, labels=frozenset({"web"})),
    Tool("pay", "api", None, Effect.IRREVERSIBLE, ANYTHING),
]
AGENTS = [Agent("alice", ("reader",)), Agent("bob", ("reader", "payer"), b'{"team": "red"}'), Agent("carol")]
ATOMS = [
    "true",
    "false",
    "args.n > 5",
    'args.s == "x"',
    "has(args.n)",
    '"s" in args',
    "size(args) == 0",
    '"web" in tool.labels',
    '"web" in run.labels',
    '"get_a" in run.succeeded',
    'agent.claims.team == "red"',
    "now.getHours() < 12",
]

atoms = st.sampled_from([*ATOMS, *(f"!({atom})" for atom in ATOMS)])
conditions = atoms | st.builds("{} {} {}".format, atoms, st.sampled_from(["&&", "||"]), atoms)
values = st.sampled_from([0, 9, "x", "y", None, [9]])
calls = st.tuples(
    st.sampled_from(AGENTS),
    st.sampled_from(TOOLS),
    st.dictionaries(st.sampled_from(["n", "s"]), values),
    st.builds(run_facts, st.sampled_from(["r", "implicit"]), st.sets(st.just("get_a")), st.sets(st.just("web"))),
    st.sampled_from([0, 50_000]),
)


def selecting(*choices):
    return st.sampled_from([["*"], ["*"], ["*"], *choices])


def rules(*decisions, **fixed):
    required = {
        "decision": st.sampled_from(decisions),
        "agents": selecting(["alice", "bob"], ["?o*"], []),
        "tools": selecting(["get_*"], ["pay", "get_a"]),
    }
    optional = {"when": conditions, "roles": selecting(["payer"]), "message": st.just("No."), **fixed}
    optional |= {"effects": st.just(["read"]), "upstreams": selecting(["api"])}
    return st.fixed_dictionaries(required, optional=optional)


any_rule = rules("allow", "allow", "allow", "require_approval", "deny")
policies = st.lists(any_rule, max_size=6)
OPEN = {"decision": "allow", "agents": ["*"], "tools": ["*"]}
permissive_policies = policies | policies.map(lambda written: [OPEN, *written])


def named(written):
    return [Rule.model_validate({"id": f"r{index}", **rule}) for index, rule in enumerate(written)]


def judge(parsed, call):
    agent, tool, arguments, run, now = call
    compiled = Policy(PolicyFiles(parsed)).compile(agent, tool)
    facts = compiled.facts_for(tool, arguments, now) | {"run": run}
    return compiled, facts, decide(compiled.rules, facts)


def verdict(written, call):
    return judge(named(written), call)[2].verdict


@seeded
@given(st.lists(rules("deny", "require_approval") | rules("allow").map(lambda r: r | {"when": "args.absent"})), calls)
def test_with_no_allow_that_matches_a_call_is_denied(written, call):
    assert verdict(written, call) == "deny"


@seeded
@given(policies, rules("allow"), calls)
def test_a_deny_wins_over_an_allow_of_the_same_calls_and_over_everything_else(written, rule, call):
    if verdict([rule], call) == "allow":
        assert verdict([OPEN, *written, rule, rule | {"decision": "deny"}], call) == "deny"


@seeded
@given(permissive_policies, calls, st.data())
def test_neither_the_order_of_rules_nor_their_ids_matter(written, call, data):
    parsed = named(written)
    decision = judge(parsed, call)[2]
    assert judge(data.draw(st.permutations(parsed)), call)[2] == decision
    assert verdict(data.draw(st.permutations(written)), call) == decision.verdict


@pytest.mark.parametrize("decision", ["deny", "require_approval"])
@seeded
@given(permissive_policies, calls, st.data())
def test_adding_a_deny_or_an_approval_rule_never_permits_more(decision, written, call, data):
    assert PERMITS[verdict([*written, data.draw(rules(decision))], call)] <= PERMITS[verdict(written, call)]


@seeded
@given(permissive_policies, any_rule, calls)
def test_a_shadow_rule_changes_nothing(written, rule, call):
    before, after = judge(named(written), call), judge(named([*written, rule | {"shadow": True}]), call)
    assert (before[2].verdict, before[2].rule_id) == (after[2].verdict, after[2].rule_id)
    assert (before[0].always_denied is None) == (after[0].always_denied is None)


@seeded
@given(permissive_policies, calls)
def test_an_always_denied_tool_is_never_allowed_whatever_the_arguments_run_and_time(written, call):
    compiled, _, decision = judge(named(written), call)
    assert compiled.always_denied is None or decision.verdict == "deny"


@seeded
@given(conditions, calls, values)
def test_a_condition_that_is_settled_without_a_redacted_value_is_right_for_the_real_one(condition, call, secret):
    [rule] = named([OPEN | {"when": condition}])
    facts = judge([rule], call)[1]
    logged, real = (facts | {"args": facts["args"] | {"n": value}} for value in (REDACTED, secret))
    [masked], blind = split_rules([rule], logged)
    assert blind or decide([masked], logged).verdict == decide([rule], real).verdict
