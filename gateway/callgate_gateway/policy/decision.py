"""The one decision function, which serves calling, listing, suggesting and testing."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Agent
from callgate_gateway.core.outcome import Shadow
from callgate_gateway.policy.conditions import BUDGET, Expression, Failure
from callgate_gateway.policy.files import Limit, PolicyFiles, Rule, Verdict
from callgate_gateway.policy.inputs import Reads, cel_view, with_budget
from callgate_gateway.policy.matching import Index, matches
from callgate_registry.builtin import GATE_PLAN, WAIT
from callgate_registry.offering import Offering
from callgate_registry.schemas import Violation, pointer
from callgate_registry.tool import Tool

Facts = dict[str, Any]

_WHY_HIDDEN = "why_hidden"  # Among the facts, for a body with a choice of media types.
_ORIGINALS = "originals"  # Among the facts, for a tool that is another name for others.
_PLANNING = "planning"  # Among the facts, for `gate_plan`.
_MAX_COMPILED = 4096
_MAX_AGENTS = 256


class Decision(msgspec.Struct, frozen=True):
    verdict: Verdict
    rule: Rule | None = None  # The rule that decided; for a default deny, an allow whose condition was not met.
    failure: Failure | None = None
    allowed_by: str | None = None  # For a call that is held, the rule that would let it go.

    @property
    def rule_id(self) -> str | None:
        return self.rule.id if self.rule else None


_DEFAULT_DENY = Decision("deny")
# An agent that can be told `in_progress` must be able to get the answer. A deny still binds.
_WITH_BACKGROUND = Rule(id="comes-with-background-tools", decision="allow", agents=("*",), tools=(WAIT,))
_TOOL_FILE = Rule.model_construct(id="(tool file)", decision="allow")


@dataclass(frozen=True, slots=True)
class CompiledPolicy:
    """What policy says of an agent and a tool before any call is made."""

    rules: list[Rule]
    shadow_rules: list[Rule]
    limits: list[Limit]
    facts: Facts
    reads_run: bool
    reads_call: bool
    reads_agent_labels: bool
    outline: dict[str, Any]  # The fields of the arguments that policy reads.
    undeclared: frozenset[str]  # Arguments that policy reads, and the schema says nothing of.
    always_denied: Decision | None  # Set when no arguments, at no time and in no run, could be allowed.

    def facts_for(self, tool: Tool, arguments: dict[str, Any], now: float) -> Facts:
        """All but what needs the store: `run`, `agent.labels`, and any untrusted targets."""
        budget = with_budget(tool.schema, arguments, self.outline)
        facts = {**self.facts, "args": budget.args, "now": datetime.fromtimestamp(now, UTC), BUDGET: budget}
        if self.reads_call:
            facts["call"] = call_facts(())
        if why_hidden := tool.why_hidden:
            facts[_WHY_HIDDEN] = lambda read: why_hidden(arguments, read)
        return facts

    def decide_completion(self, facts: Facts) -> Decision:
        """Conditions on arguments wait for the read or prompt itself. Nobody can be asked to approve each keystroke."""
        decision = decide(self.rules, {key: facts[key] for key in facts if key != "args"}, partial=True)
        return decision if decision.verdict == "allow" else Decision("deny", decision.rule)

    def disguised(self, arguments: dict[str, Any], *, in_query: bool) -> Iterator[Violation]:
        """Ways to make policy see one value and the tool another, where no schema rules them out."""
        watched = {name.casefold(): name for name in self.undeclared}
        for given, value in arguments.items():
            name = watched.get(given.casefold())
            if name and given not in self.undeclared:
                yield Violation(pointer((given,)), f'Write it as "{name}".')
            elif name and in_query and isinstance(value, list):
                yield Violation(pointer((given,)), "Must be a single value, not a list.")

    def shadows(self, facts: Facts) -> list[Shadow]:
        facts = facts | {BUDGET: facts[BUDGET].copy()}  # What they spend must not change a live decision.
        matched = [rule for rule in self.shadow_rules if applies(rule, facts)[0]]
        return [Shadow(rule.id, rule.decision, decide([*self.rules, rule], facts).verdict) for rule in matched]


def agent_facts(agent: Agent) -> Facts:
    return {"name": agent.name, "roles": list(agent.roles), "claims": cel_view(msgspec.json.decode(agent.claims_json))}


def tool_facts(tool: Tool) -> Facts:
    return {"name": tool.name, "effect": tool.effect.value, "upstream": tool.upstream, "labels": sorted(tool.labels)}


def run_facts(run_id: str, succeeded: Iterable[str], labels: Iterable[str], planned: bool = False) -> Facts:
    """The implicit run may be many tasks, so what succeeded in it proves nothing about this one."""
    facts = {"id": run_id, "labels": sorted(labels), "planned": planned}
    return facts if run_id == IMPLICIT_RUN else {**facts, "succeeded": sorted(succeeded)}


def call_facts(untrusted_targets: Iterable[Any]) -> Facts:
    return {"untrusted_targets": cel_view(list(untrusted_targets))}


def with_agent_labels(facts: Facts, labels: Iterable[str]) -> Facts:
    return facts | {"agent": facts["agent"] | {"labels": sorted(labels)}}


def with_past(facts: Facts, admitted: Facts) -> Facts:
    """With what the store told the call that was admitted, for judging a part of its answer."""
    return facts | {name: admitted[name] for name in ("agent", "run") if name in admitted}


def applies(rule: Rule, facts: Facts, *, partial: bool = False) -> tuple[bool, Failure | None]:
    """A condition that cannot be evaluated counts against the call, or with `partial` for it."""
    if _PLANNING in facts and _demands_a_plan(rule, facts):
        return False, None
    if rule.when and _ORIGINALS in facts:
        return _applies_by_each_name(rule, facts, partial)
    if rule.when and _WHY_HIDDEN in facts and (reason := facts[_WHY_HIDDEN](rule.when.arguments)):
        settled = rule.when.test({key: facts[key] for key in facts if key != "args"})  # As by `tool.name == "other"`.
        outcome = Failure(reason) if isinstance(settled, Failure) else settled
    else:
        outcome = True if rule.when is None else rule.when.test(facts)
    if isinstance(outcome, Failure):
        return (rule.decision == "allow") == partial, outcome
    return outcome, None


def _demands_a_plan(rule: Rule, facts: Facts) -> bool:
    """A restriction on tools at large, which a plan would lift, must not stop the call that sets one."""
    if rule.grants or rule.when is None or "run" not in facts or facts["run"]["planned"]:
        return False
    patterns = tuple(each for each in rule.tools or () if each != "*")
    if matches(patterns, GATE_PLAN.name) or GATE_PLAN.name in rule.when.strings:
        return False
    planned = facts | {"run": facts["run"] | {"planned": True}}
    if BUDGET in facts:  # It remembers each condition's outcome, and this one is only supposed.
        planned[BUDGET] = facts[BUDGET].copy()
        planned[BUDGET].known.pop(rule.when, None)
    return rule.when.test(planned) is False


def _applies_by_each_name(rule: Rule, facts: Facts, partial: bool) -> tuple[bool, Failure | None]:
    """A new name escapes no condition on `tool`: a restriction binds by any name, and a grant must hold for all."""
    own = {key: facts[key] for key in facts if key != _ORIGINALS}
    found = applies(rule, own, partial=partial)
    for tool in facts[_ORIGINALS] if rule.when and rule.when.reads("tool") else ():
        if found[0] == rule.grants and matches(rule.tools, tool["name"]):
            if BUDGET in own:
                own[BUDGET] = own[BUDGET].copy()
                own[BUDGET].known.pop(rule.when, None)
            found = applies(rule, own | {"tool": tool}, partial=partial)
    return found


def decide(rules: Iterable[Rule], facts: Facts, *, partial: bool = False) -> Decision:
    """With `partial` and only some of the facts, this asks whether any call could be allowed."""
    allowed = held = None
    nearest = _DEFAULT_DENY
    for rule in rules:
        if (rule.decision == "allow" and allowed) or (rule.decision == "require_approval" and held):
            continue
        matched, failure = applies(rule, facts, partial=partial)
        if not matched:
            says_more = nearest.rule is None or (rule.message and not nearest.rule.message)
            if nearest.failure and nearest.failure.over_budget:
                continue
            if rule.decision == "allow" and (says_more or (failure and failure.over_budget)):
                nearest = Decision("deny", rule, failure)
        elif rule.decision == "deny":
            return Decision("deny", rule, failure)
        elif rule.decision == "allow":
            allowed = Decision("allow", rule)
        else:
            held = Decision("require_approval", rule, failure)
    if allowed and held:
        return msgspec.structs.replace(held, allowed_by=allowed.rule_id)
    return allowed or nearest


class Policy:
    def __init__(self, files: PolicyFiles, supplying: Collection[Expression] = ()) -> None:
        """`supplying` has the expressions of tools' `set`, whose claims tell agents apart as a rule's do."""
        self.rules = Index(files.rules)
        self.limits = Index(files.limits)
        self.masks = Index(files.masks)
        self.background_tools: list[Tool] = []  # Set before the first decision.
        reads = _reads(files.rules, files.limits, supplying)
        self._agent_reads = reads["agent"]
        supplied = Reads.of(*(each.root for each in supplying))["agent"]
        # The claims that tell an upstream whose call it is. Of those read as a whole, most differ with each token.
        self.supplied_claims = {
            *supplied["claims"].fields,
            *(["sub"] if supplied.uses or supplied["claims"].uses else []),
        }
        self.reads_run, self.reads_call = "run" in reads.fields, "call" in reads.fields
        self.reads_agent_labels = reads["agent"].may_read("labels")
        self.as_seen = lru_cache(_MAX_AGENTS * 16)(self._as_seen)
        self._compiled = lru_cache(_MAX_COMPILED)(self._compile)
        self._callable: Callable[[Agent], dict[Tool, bool]] = lru_cache(_MAX_AGENTS)(lambda _: {})

    def compile(self, agent: Agent, tool: Tool, *, granted: bool = False) -> CompiledPolicy:
        """`granted` is for a call that an operator wrote, which needs no allow. All else still binds it."""
        return self._compiled(self.as_seen(agent), tool, granted)

    def could_call(self, agent: Agent, tool: Tool) -> bool:
        """Keeps only the answer, so that listing thousands of tools pushes out nothing that calls need."""
        known = self._callable(agent := self.as_seen(agent))
        if tool not in known:
            live, _, facts = self._rules_on(agent, tool)
            known[tool] = decide(live, facts, partial=True).verdict != "deny"
        return known[tool]

    def _as_seen(self, agent: Agent) -> Agent:
        """Without the claims that no expression reads, so that each new token of an agent is not a new key."""
        read = self._agent_reads["claims"]
        if self._agent_reads.uses or read.uses:  # As a whole.
            return Agent(agent.name, agent.roles, agent.claims_json)
        claims = {name: value for name, value in msgspec.json.decode(agent.claims_json).items() if name in read.fields}
        return Agent(agent.name, agent.roles, msgspec.json.encode(claims))

    def _rules_on(self, agent: Agent, tool: Tool, granted: bool = False) -> tuple[list[Rule], list[Rule], Facts]:
        """Those that decide, all of them, and what is known before any call."""
        rules = self.rules.select(agent, tool)
        if granted:
            rules = [_TOOL_FILE, *(rule for rule in rules if rule.decision != "allow")]
        live = [rule for rule in rules if not rule.shadow]
        if tool.name == WAIT and any(self.could_call(agent, each) for each in self.background_tools):
            live.append(_WITH_BACKGROUND)
        facts: Facts = {"agent": agent_facts(agent), "tool": tool_facts(tool)}
        if tool.name == GATE_PLAN.name:
            facts[_PLANNING] = True
        if tool.originals:
            facts[_ORIGINALS] = [tool_facts(tool) | {"name": name} for name in tool.originals]
        return live, rules, facts

    def _compile(self, agent: Agent, tool: Tool, granted: bool = False) -> CompiledPolicy:
        live, rules, facts = self._rules_on(agent, tool, granted)
        limits = self.limits.select(agent, tool)
        if isinstance(tool, Offering):  # `sum` and `by` read tools' arguments, unless their limit says otherwise.
            limits = [each for each in limits if each.names_offerings or not (each.by and each.by.reads("args"))]
            limits = [each if each.names_offerings else each.model_copy(update={"sum": None}) for each in limits]
        reads = _reads(rules, limits)
        best = decide(live, facts, partial=True)
        return CompiledPolicy(
            live,
            [rule for rule in rules if rule.shadow],
            limits,
            facts,
            reads_run="run" in reads.fields,
            reads_call="call" in reads.fields,
            reads_agent_labels=reads["agent"].may_read("labels"),
            outline=reads["args"].outline(),
            undeclared=frozenset(reads["args"].fields.keys() - tool.schema.properties.keys()),
            always_denied=best if best.verdict == "deny" else None,
        )


def _reads(rules: list[Rule], limits: list[Limit], others: Iterable[Expression] = ()) -> Reads:
    expressions = [rule.when for rule in rules if rule.when] + [each for limit in limits for each in limit.expressions]
    return Reads.of(*(expression.root for expression in (*expressions, *others)))
