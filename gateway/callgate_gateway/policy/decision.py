"""The one decision function, which serves calling, listing, suggesting and testing."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Agent, Shadow
from callgate_gateway.policy.activation import cel_view, with_budget
from callgate_gateway.policy.conditions import BUDGET, Failure, outline_of_arguments
from callgate_gateway.policy.files import Limit, PolicyFiles, Rule, Verdict
from callgate_gateway.policy.matching import Index
from callgate_registry.schemas import Violation, pointer
from callgate_registry.tool import Tool

Facts = dict[str, Any]

_MAX_COMPILED = 20_000


@dataclass(frozen=True, slots=True)
class Decision:
    verdict: Verdict
    rule: Rule | None = None  # The rule that decided; for a default deny, an allow whose condition was not met.
    failure: Failure | None = None
    allowed_by: str | None = None  # For a call that is held, the rule that would let it go.

    @property
    def rule_id(self) -> str | None:
        return self.rule.id if self.rule else None


_DEFAULT_DENY = Decision("deny")


@dataclass(frozen=True, slots=True)
class CompiledPolicy:
    """What policy says of an agent and a tool before any call is made."""

    rules: list[Rule]
    shadow_rules: list[Rule]
    limits: list[Limit]
    facts: Facts
    reads_run: bool
    outline: dict[str, Any]  # The fields of the arguments that policy reads.
    undeclared: frozenset[str]  # Arguments that policy reads, and the schema says nothing of.
    always_denied: Decision | None  # Set when no arguments, at no time and in no run, could be allowed.

    def facts_for(self, tool: Tool, arguments: dict[str, Any], now: float) -> Facts:
        """All but `run`, which needs the store."""
        budget = with_budget(tool.schema, arguments, self.outline)
        return {**self.facts, "args": budget.args, "now": datetime.fromtimestamp(now, UTC), BUDGET: budget}

    def disguised(self, arguments: dict[str, Any], *, in_query: bool) -> Iterator[Violation]:
        """Ways to make policy see one value and the tool another, where no schema rules them out."""
        watched = {name.casefold(): name for name in self.undeclared}
        for given, value in arguments.items():
            name = watched.get(given.casefold())
            if name and given not in self.undeclared:
                yield Violation(pointer((given,)), f'Write it as "{name}".')
            elif name and in_query and isinstance(value, list):
                yield Violation(pointer((given,)), "Must be a single value, not a list.")

    def shadows(self, facts: Facts) -> Iterator[Shadow]:
        facts = facts | {BUDGET: facts[BUDGET].copy()}  # What they spend must not change a live decision.
        for rule in self.shadow_rules:
            if applies(rule, facts)[0]:
                yield Shadow(rule.id, rule.decision, decide([*self.rules, rule], facts).verdict)


def run_facts(run_id: str, succeeded: Iterable[str], labels: Iterable[str]) -> Facts:
    """The implicit run may be many tasks, so what succeeded in it proves nothing about this one."""
    facts = {"id": run_id, "labels": sorted(labels)}
    return facts if run_id == IMPLICIT_RUN else {**facts, "succeeded": sorted(succeeded)}


def applies(rule: Rule, facts: Facts, *, partial: bool = False) -> tuple[bool, Failure | None]:
    """A condition that cannot be evaluated counts against the call, or with `partial` for it."""
    outcome = True if rule.when is None else rule.when.test(facts)
    if isinstance(outcome, Failure):
        return (rule.decision == "allow") == partial, outcome
    return outcome, None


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
        return replace(held, allowed_by=allowed.rule_id)
    return allowed or nearest


class Policy:
    def __init__(self, files: PolicyFiles) -> None:
        self.rules = Index(files.rules)
        self.limits = Index(files.limits)
        self._compiled: dict[tuple[Agent, Tool], CompiledPolicy] = {}

    def compile(self, agent: Agent, tool: Tool) -> CompiledPolicy:
        compiled = self._compiled.get((agent, tool))
        if compiled is None:
            if len(self._compiled) >= _MAX_COMPILED:
                self._compiled.clear()
            compiled = self._compiled[agent, tool] = self._work_out(agent, tool)
        return compiled

    def could_call(self, agent: Agent, tool: Tool) -> bool:
        return self.compile(agent, tool).always_denied is None

    def _work_out(self, agent: Agent, tool: Tool) -> CompiledPolicy:
        rules, limits = self.rules.select(agent, tool), self.limits.select(agent, tool)
        live = [rule for rule in rules if not rule.shadow]
        claims = cel_view(msgspec.json.decode(agent.claims_json))
        facts = {
            "agent": {"name": agent.name, "roles": list(agent.roles), "claims": claims},
            "tool": {
                "name": tool.name,
                "effect": tool.effect.value,
                "upstream": tool.upstream,
                "labels": sorted(tool.labels),
            },
        }
        expressions = [rule.when for rule in rules if rule.when] + [limit.sum.of for limit in limits if limit.sum]
        named = {name for expression in expressions for name in expression.arguments}
        best = decide(live, facts, partial=True)
        return CompiledPolicy(
            live,
            [rule for rule in rules if rule.shadow],
            limits,
            facts,
            reads_run=any(expression.reads("run") for expression in expressions),
            outline=outline_of_arguments(*expressions),
            undeclared=frozenset(named - tool.schema.properties.keys()),
            always_denied=best if best.verdict == "deny" else None,
        )
