"""What a deployment's files would decide for one call. It runs a real call's validation and decision."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.hidden import hidden_at, hidden_reads, holds_hidden, split_rules
from callgate_gateway.analysis.policy.offerings import locate, require_prompt
from callgate_gateway.core.call import Agent, Api, Call
from callgate_gateway.core.errors import Code, Refused
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.guards.arguments import Arguments
from callgate_gateway.guards.set_arguments import SetArguments
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import supplying
from callgate_gateway.policy.decision import CompiledPolicy, Facts, agent_facts, call_facts, decide, with_agent_labels
from callgate_gateway.policy.files import Rule
from callgate_gateway.policy.inputs import cel_view
from callgate_gateway.runs.provenance import Trail
from callgate_registry.nearest import did_you_mean
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, method_of
from callgate_registry.schemas import Violation, pointer_steps
from callgate_registry.tool import Tool

UNKNOWN = "unknown"

_API = Api("dry run")


class NoSuchAgent(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Unknown:
    why: str


FindTargets = Callable[[Tool, dict[str, Any]], list[str] | Unknown]  # Given the arguments that would be sent.


def stated(targets: Iterable[str]) -> FindTargets:
    return lambda *_: list(targets)


def worked_out(snapshot: Snapshot, succeeded: Iterable[str], trail: Trail | None = None) -> FindTargets:
    """A tool that has only `succeeded` vouches for nothing, and a marked one is an untrusted read all the same."""
    past = trail or Trail()
    if any(tool.untrusted for name in succeeded if (tool := snapshot.tools.get(name))):
        past.note_untrusted_read()
    return lambda tool, arguments: [each.value for each in past.untrusted_targets(tool, arguments)]


@dataclass(frozen=True, slots=True)
class Case:
    agent: Agent
    tool_name: str
    arguments: Any  # The agent's own, without those from `set`.
    run: Facts
    now: float
    from_log: bool = False  # So its arguments may be redacted or cut.
    claims_hidden: bool = False  # Its record is older than the keeping of claims.
    agent_labels: frozenset[str] = frozenset()
    targets: FindTargets | None = None
    granted: bool = False  # It is a tool's `before`, `verify` or `undo`, which needs no allow.


@dataclass(frozen=True, slots=True)
class Ruling:
    outcome: str  # A verdict, UNKNOWN, or the code of the error that would come before any verdict.
    rule: str | None = None
    reason: str | None = None
    compiled: CompiledPolicy | None = None
    facts: Facts | None = None
    rules: list[Rule] = field(default_factory=list)  # The live and shadow rules, as `split_rules` gives them.
    blind: dict[str, list[str]] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)  # All of them as a condition sees them, if there are facts.
    targets: list[str] | Unknown | None = None  # Untrusted ones, if policy asks.
    tool: Tool | None = None  # Where `compiled` is set.

    def if_live(self, shadow: Rule) -> str:
        """The outcome, were this shadow rule live."""
        assert self.facts
        live = [rule for rule in self.rules if not rule.shadow or rule.id == shadow.id]
        return _decide(live, self.blind, self.facts)[0]


def find_agent(snapshot: Snapshot, name: str, roles: tuple[str, ...] | None, claims: dict[str, Any] | None) -> Agent:
    """An agent in the settings or, given roles or claims, one that signs in with a token."""
    agents = snapshot.deployment.keyring.agents
    if roles is not None or claims is not None:
        own_roles = agents[name].roles if name in agents else ()
        return Agent(name, own_roles if roles is None else roles, msgspec.json.encode(claims or {}))
    if name not in agents:
        hint = did_you_mean(name, agents) or " For one that signs in with a token, give its roles or claims."
        raise NoSuchAgent(f'no agent is named "{name}".{hint}')
    return agents[name]


def call_of(tool: str | None, resource: str | None, prompt: str | None, arguments: Any) -> tuple[str, Any]:
    """The name and arguments of a case, from whichever of the three is given."""
    if resource is not None:
        return READ, {"uri": resource}
    return tool if tool is not None else f"{GET_PROMPT}:{prompt}", arguments


def try_case(snapshot: Snapshot, case: Case) -> Ruling:
    name = case.tool_name
    if method_of(name):
        return _try_offering(snapshot, case)
    tool = snapshot.tools.get(name)
    if tool is None and snapshot.may_have("tool", name):
        return Ruling(UNKNOWN, reason=f"the upstream that may have {name} did not list its tools")
    if tool is None:
        return Ruling(Code.UNKNOWN_TOOL.value, reason=f'no tool is named "{name}".{did_you_mean(name, snapshot.tools)}')
    return replace(_try_tool(snapshot, tool, case), tool=tool)


def _try_offering(snapshot: Snapshot, case: Case) -> Ruling:
    method, _, target = case.tool_name.partition(":")
    arguments = case.arguments if isinstance(case.arguments, dict) else {REDACTED: REDACTED}
    naming = () if method == GET_PROMPT and target else ("uri", "name", "ref")
    if case.from_log and any(hidden_at(arguments, [key]) for key in naming):
        return Ruling(UNKNOWN, reason="what it asked for is redacted or cut in the log")
    try:
        if method == GET_PROMPT and target:
            require_prompt(snapshot, target)
        entry, arguments = locate(snapshot, case.agent, case.tool_name, arguments)
    except Refused as refused:
        return Ruling(UNKNOWN if refused.error.retryable else refused.error.code.value, reason=refused.error.message)
    if not entry.upstream:
        return Ruling("deny", reason="no MCP upstream could have it")
    if method != COMPLETE:
        return replace(_try_tool(snapshot, entry, replace(case, arguments=arguments)), tool=entry)
    compiled = snapshot.policy.compile(case.agent, entry)
    if _lacks_claims(case, compiled) and any(rule.when and rule.when.reads("agent") for rule in compiled.rules):
        return Ruling(UNKNOWN, reason="a rule reads the agent, and the log does not hold all of its claims")
    decision = compiled.decide_completion(_facts(compiled, entry, case, {}, []))
    return Ruling(decision.verdict, decision.rule_id)


def _try_tool(snapshot: Snapshot, tool: Tool, case: Case) -> Ruling:
    compiled = snapshot.policy.compile(case.agent, tool, granted=case.granted)
    always_denied = None if _lacks_claims(case, compiled) else compiled.always_denied
    arguments = case.arguments if isinstance(case.arguments, dict) else {REDACTED: REDACTED}
    unsupplied = _hidden_supplies(tool, case)
    if not always_denied:
        supplied = _with_supplied(tool, case, arguments, unsupplied)
        if isinstance(supplied, Ruling):
            return replace(supplied, compiled=compiled)
        arguments, violations = _validated(snapshot, tool, compiled, case, supplied)
        if violations:
            return Ruling(Code.INVALID_ARGUMENTS.value, reason=_faults(violations), compiled=compiled)

    targets = (case.targets(tool, arguments) if case.targets else []) if compiled.reads_call else None
    facts = _facts(compiled, tool, case, arguments, targets or [])
    rules = [*compiled.rules, *compiled.shadow_rules]
    rules, blind = split_rules(rules, facts) if case.from_log else (rules, {})
    outcome, rule, reason = (
        ("deny", always_denied.rule_id, "no arguments could be allowed")
        if always_denied
        else _decide([each for each in rules if not each.shadow], blind, facts)
    )
    if outcome == UNKNOWN and isinstance(targets, Unknown):
        reason = f"{reason}: {targets.why}"
    if unsupplied and outcome != "deny":  # The expression might fail.
        outcome, rule, reason = UNKNOWN, None, "; ".join(unsupplied.values())
    seen = cel_view(tool.schema.with_defaults(arguments))
    return Ruling(outcome, rule, reason, compiled, facts, rules, blind, seen, targets)


def _hidden_supplies(tool: Tool, case: Case) -> dict[str, str]:
    """Why each argument from `set` that cannot be worked out cannot be."""
    if not (case.from_log and tool.supplied):
        return {}
    identity = {"agent": agent_facts(case.agent) | ({"claims": REDACTED} if case.claims_hidden else {})}
    reads = {name: hidden_reads(each, identity) for name, each in supplying.expressions(tool).items()}
    return {name: why_blind(f"the `set` of {name}", paths) for name, paths in reads.items() if paths}


def _with_supplied(tool: Tool, case: Case, arguments: dict[str, Any], hidden: Iterable[str]) -> dict[str, Any] | Ruling:
    if (guard := SetArguments.of(tool)) is None:
        return arguments
    guard = SetArguments(tool, guard.expressions | dict.fromkeys(hidden, supplying.compiled(f'"{REDACTED}"')))
    try:
        return guard.on_request(Call(case.agent, _API, tool.name, arguments, run_id=case.run["id"])).arguments
    except Refused as refused:
        if violations := refused.error.violations:
            return Ruling(refused.error.code.value, reason=_faults(violations))
        return Ruling("deny", reason=refused.error.message)


def _faults(violations: list[Violation]) -> str:
    return " ".join(f"{each.path or '/'}: {each.message}" for each in violations)


def _facts(
    compiled: CompiledPolicy, tool: Tool, case: Case, arguments: dict[str, Any], targets: list[str] | Unknown
) -> Facts:
    facts = with_agent_labels(compiled.facts_for(tool, arguments, case.now), case.agent_labels)
    if case.claims_hidden:
        facts["agent"]["claims"] = REDACTED
    call = {"untrusted_targets": REDACTED} if isinstance(targets, Unknown) else call_facts(targets)
    return facts | {"run": case.run, "call": call}


def _lacks_claims(case: Case, compiled: CompiledPolicy) -> bool:
    return case.claims_hidden or (case.from_log and holds_hidden(compiled.facts["agent"]["claims"]))


def _validated(
    snapshot: Snapshot, tool: Tool, compiled: CompiledPolicy, case: Case, arguments: dict[str, Any]
) -> tuple[dict[str, Any], list[Violation]]:
    guard = Arguments(tool, compiled, snapshot.upstreams.get(tool.upstream))
    try:
        call = guard.on_request(Call(case.agent, _API, tool.name, arguments))
    except Refused as refused:
        # The mark that stands for a hidden value need not fit the schema.
        faults = refused.error.violations or ()
        real = [each for each in faults if not (case.from_log and hidden_at(arguments, pointer_steps(each.path)))]
        return tool.check(arguments).arguments, real
    return call.arguments, []


def _decide(rules: list[Rule], blind: dict[str, list[str]], facts: Facts) -> tuple[str, str | None, str | None]:
    """The verdict is known if it is the same when every blind rule goes against the call as when each goes for it."""
    worst = decide((rule for rule in rules if rule.id not in blind or rule.decision != "allow"), facts)
    if blind:
        best = decide((rule for rule in rules if rule.id not in blind or rule.decision == "allow"), facts)
        if best.verdict != worst.verdict:
            return UNKNOWN, None, "; ".join(why_blind(rule.id, blind[rule.id]) for rule in rules if rule.id in blind)
    if worst.failure:
        return worst.verdict, worst.rule_id, f"its condition failed: {worst.failure.reason}"
    unallowed = worst.verdict == "deny" and (worst.rule is None or worst.rule.decision == "allow")
    return worst.verdict, worst.rule_id, "no rule allows it" if unallowed else None


def why_blind(rule_id: str, reads: list[str]) -> str:
    causes = (f"{path}, {_why_hidden(path)}" for path in dict.fromkeys(reads))
    return f"{rule_id} reads {' and '.join(causes)}"


def _why_hidden(path: str) -> str:
    if path.startswith("call"):
        return "which the log does not settle"
    return "a claim that the log does not hold" if path.startswith("agent") else "which is redacted or cut in the log"
