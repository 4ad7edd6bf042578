"""Why each rule does or does not match one call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from callgate_gateway.analysis.policy.dry_run import Case, Ruling, try_case, why_blind
from callgate_gateway.analysis.policy.spending import within_limits
from callgate_gateway.core.call import Agent
from callgate_gateway.core.plurals import counted
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import applies
from callgate_gateway.policy.files import Limit, Mask, Rule
from callgate_gateway.policy.matching import matches
from callgate_registry.models import format_duration
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool


@dataclass(frozen=True)
class RuleAccount:
    id: str
    source: str
    decision: str
    shadow: bool
    matched: bool | None  # None where that cannot be told.
    why: str


@dataclass(frozen=True)
class LimitAccount:
    id: str
    source: str
    allows: str


@dataclass(frozen=True)
class MaskAccount:
    id: str
    source: str
    hides: str


@dataclass(frozen=True)
class Explanation:
    agent: str
    tool: str
    arguments: Any  # As conditions see them: repaired, with defaults.
    decision: str
    rule: str | None
    reason: str | None
    rules: list[RuleAccount]  # Those that matched come first.
    limits: list[LimitAccount]
    masks: list[MaskAccount]
    original: str | None  # The tool that this is another name for.
    supplied: dict[str, str]  # The expression of each argument that `set` supplies.
    untrusted_targets: list[str] | None  # None if policy does not ask, or the log does not settle them.


def explain(snapshot: Snapshot, case: Case) -> Explanation:
    ruling, files = within_limits(case, try_case(snapshot, case)), snapshot.deployment.policy
    tool, rules, limits, masks = ruling.tool, [], [], []
    if ruling.compiled and tool:
        for rule in files.rules:
            missed = "; ".join(_missed_keys(rule, case.agent, tool))
            matched, why = (False, missed) if missed else _by_condition(rule, ruling)
            rules.append(RuleAccount(rule.id, str(files.sources[rule.id]), rule.decision, rule.shadow, matched, why))
        rules.sort(key=lambda account: (not account.matched, account.matched is False))
        limits = [LimitAccount(each.id, str(files.sources[each.id]), _allows(each)) for each in ruling.compiled.limits]
        masking = snapshot.policy.masks.select(case.agent, tool)
        masks = [MaskAccount(each.id, str(files.sources[each.id]), _hides(each)) for each in masking]
    name = ruling.tool.name if ruling.tool and not case.tool_name.count(":") else case.tool_name
    arguments = ruling.arguments if ruling.facts else case.arguments
    return Explanation(
        *(case.agent.name, name, arguments, ruling.outcome, ruling.rule, ruling.reason, rules, limits, masks),
        original=tool.first_name if tool and tool.originals else None,
        supplied=dict(tool.supplied) if tool else {},
        untrusted_targets=ruling.targets if isinstance(ruling.targets, list) else None,
    )


def _missed_keys(rule: Rule, agent: Agent, tool: Tool) -> Iterator[str]:
    actual = {
        "agents": (agent.name,),
        "roles": agent.roles,
        "tools": (tool.name,) if rule.grants else tool.names,
        "effects": (tool.effect.value,),
        "upstreams": (tool.upstream,) if tool.upstream else (),
    }
    if isinstance(tool, Offering):
        del actual["tools"]
        if rule.names_offerings or rule.tools is not None or rule.grants:
            del actual["effects"]
            if (patterns := getattr(rule, tool.kind)) is None:
                yield f"it has no `{tool.kind}`"
            elif rule.id not in tool.named_by:
                yield f"{tool.kind} is [{', '.join(patterns)}], which does not match"
    elif rule.names_offerings and rule.tools is None:
        yield "it has `resources` or `prompts`, and no `tools`"
    for key, names in actual.items():
        if not matches(patterns := getattr(rule, key), *names):
            yield f"{key} is [{', '.join(patterns)}], and the call has {', '.join(names) or 'none'}"


def _by_condition(rule: Rule, ruling: Ruling) -> tuple[bool | None, str]:
    if ruling.facts is None:
        return None, "it is about this agent and tool, but the call never reaches policy"
    if rule.id in ruling.blind:
        return None, why_blind("it", ruling.blind[rule.id])
    matched, failure = applies(next(each for each in ruling.rules if each.id == rule.id), ruling.facts)
    if rule.when is None:
        why = "it is about this agent and tool, and has no condition"
    elif failure:
        why = f"{rule.when.text} failed, which counts against the call: {failure.reason}"
    else:
        why = f"{rule.when.text} is {'true' if matched else 'false'}"
    if matched and rule.shadow:
        why += f"; were it live, the decision would be {ruling.if_live(rule)}"
    return matched, why


def _allows(limit: Limit) -> str:
    measures = [counted(limit.calls, "call")] if limit.calls is not None else []
    measures += [format_duration(limit.duration)] if limit.duration else []
    measures += [f"{limit.sum.of.text} up to {limit.sum.max:.15g} in all"] if limit.sum else []
    measures += [counted(limit.tokens, "token")] if limit.tokens is not None else []
    measures += [f"a cost of {limit.cost:.15g}"] if limit.cost is not None else []
    window = f", every {format_duration(limit.window)}" if limit.window else ""
    whom = "all agents together" if limit.per == "all" else f"each {limit.per}"
    return f"{', '.join(measures)} for {whom}{f', by {limit.by.text}' if limit.by else ''}{window}"


def _hides(mask: Mask) -> str:
    parts = {"fields": mask.fields, "kinds": mask.kinds, "patterns": mask.patterns}
    return "; ".join(f"{key}: {', '.join(listed)}" for key, listed in parts.items() if listed)
