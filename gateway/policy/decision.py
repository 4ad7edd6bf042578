"""The one decision function, which serves calling, listing and suggesting."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from gateway.identity import Agent
from gateway.policy.conditions import Failure, cel_view
from gateway.policy.files import PolicyFiles, Rule
from gateway.policy.matching import Index
from tool_registry.tool import Tool

_MAX_STANDINGS = 50_000


@dataclass(frozen=True, slots=True)
class Decision:
    verdict: Literal["allow", "deny"]
    rule: Rule | None = None  # The rule that decided; for a default deny, an allow whose condition was not met.
    failure: Failure | None = None

    @property
    def rule_id(self) -> str | None:
        return self.rule.id if self.rule else None


@dataclass(frozen=True, slots=True)
class Standing:
    """What policy says of an agent and a tool before any call is made."""

    rules: list[Rule]
    facts: dict[str, Any]
    barred: Decision | None  # Set when no arguments, at no time, could be allowed.

    def facts_for(self, tool: Tool, arguments: dict[str, Any], now: float) -> dict[str, Any]:
        args = cel_view(tool.schema.with_defaults(arguments))
        return {**self.facts, "args": args, "now": datetime.fromtimestamp(now, UTC)}


def decide(rules: Iterable[Rule], facts: dict[str, Any], *, hopeful: bool = False) -> Decision:
    """A condition that fails to evaluate counts against the call.

    With `hopeful` it counts for it, which asks whether any call could be allowed, given only some of the facts.
    """
    allowed: Rule | None = None
    nearest = Decision("deny")
    for rule in rules:
        granting = rule.decision == "allow"
        if granting and allowed:
            continue
        outcome = True if rule.when is None else rule.when.test(facts)
        failure = outcome if isinstance(outcome, Failure) else None
        if outcome is True or (failure and granting == hopeful):
            if not granting:
                return Decision("deny", rule, failure)
            allowed = rule
        elif granting and (nearest.rule is None or (rule.message and not nearest.rule.message)):
            nearest = Decision("deny", rule, failure)
    return Decision("allow", allowed) if allowed else nearest


class Policy:
    def __init__(self, files: PolicyFiles) -> None:
        self.rules = Index(files.rules)
        self._standings: dict[tuple[Agent, Tool], Standing] = {}

    def standing(self, agent: Agent, tool: Tool) -> Standing:
        standing = self._standings.get((agent, tool))
        if standing is None:
            if len(self._standings) >= _MAX_STANDINGS:
                self._standings.clear()
            rules = self.rules.select(agent, tool)
            facts = {
                "agent": {"name": agent.name, "roles": list(agent.roles), "claims": {}},
                "tool": {
                    "name": tool.name,
                    "effect": tool.effect.value,
                    "upstream": tool.upstream,
                    "labels": sorted(tool.labels),
                },
            }
            best = decide(rules, facts, hopeful=True)
            standing = self._standings[agent, tool] = Standing(rules, facts, best if best.verdict == "deny" else None)
        return standing

    def could_call(self, agent: Agent, tool: Tool) -> bool:
        return self.standing(agent, tool).barred is None
