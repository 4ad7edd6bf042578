"""Deciding a completion, and leaving out the values that would lead to what the agent may not have."""

from typing import Self
from urllib.parse import quote

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals, uris
from callgate_gateway.policy.decision import CompiledPolicy, Policy, applies, decide, with_agent_labels, with_past
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.runs import agent_labels, record
from callgate_gateway.store.protocol import Transaction
from callgate_registry.offering import COMPLETE, Offering

_MAX_VALUES = 100  # The protocol's limit.


class Completions(Guard):
    tool: Offering
    policy: CompiledPolicy
    policies: Policy
    grants: Grants

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool = context.tool
        if isinstance(tool, Offering) and tool.method == COMPLETE:
            return cls(tool, context.policy, context.policies, context.grants)
        return None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        facts = admission.facts = self.policy.facts_for(self.tool, {}, txn.now)
        facts["run"] = record.facts(txn, admission.lineage)
        if self.policies.reads_agent_labels:
            facts = admission.facts = with_agent_labels(facts, agent_labels.read(txn))
        decision = self.policy.decide_completion(facts)
        admission.verdict, admission.rule = decision.verdict, decision.rule_id
        if decision.verdict == "deny":
            raise Refused(refusals.denied(self.tool, decision, always_denied=True))

    def on_result(self, call: Call, outcome: Outcome) -> None:
        if outcome.error or outcome.result is None:
            return
        shows = self._shows_in_uri if self.tool.kind == "resources" else self._shows_in_prompt
        completion = outcome.result.value["completion"]
        values = [each for each in completion["values"][:_MAX_VALUES] if shows(call, each, outcome.admission)]
        # A count would tell how many were left out.
        if values != completion["values"] or not self._grants_all(call):
            outcome.result = outcome.result.with_value({"completion": {"values": values}})

    def _grants_all(self, call: Call) -> bool:
        if self.tool.kind == "resources":
            named_by = self.grants.naming_template(call.arguments["ref"]["uri"], every=True)
            entry = self.grants.resource(self.tool.upstream, named_by)
        else:
            entry = self._prompt
        compiled = self.policies.compile(call.agent, entry)
        return decide(compiled.rules, compiled.facts).verdict == "allow"

    @property
    def _prompt(self) -> Offering:
        return self.grants.prompt(self.tool.upstream, self.tool.mcp_fields["name"])

    def _shows_in_prompt(self, call: Call, value: str, admission: Admission) -> bool:
        prompt, (name, known) = self._prompt, _filled_in(call, value)
        compiled, declared = self.policies.compile(call.agent, prompt), list(prompt.schema.properties)
        facts = with_past(compiled.facts_for(prompt, known, call.started), admission.facts)
        # A condition on a later argument waits for it. One on an earlier argument that was left unsaid hides the value.
        later = set(declared[declared.index(name) + 1 :] if name in declared else ()) - known.keys()
        verdicts = {
            rule.decision
            for rule in compiled.rules
            if applies(rule, facts, partial=bool(rule.when and later & rule.when.arguments.keys()))[0]
        }
        return "allow" in verdicts and "deny" not in verdicts

    def _shows_in_uri(self, call: Call, value: str, admission: Admission) -> bool:
        template, (name, known) = call.arguments["ref"]["uri"], _filled_in(call, value)
        variables = [each for found in uris.EXPRESSION.finditer(template) for each in _variables(found[2])]
        uri = uris.EXPRESSION.sub(lambda found: _expanded(found[1], _variables(found[2]), known), template)
        is_whole = not uris.EXPRESSION.search(uri)
        if uris.fault_in(uri) or not (is_whole or len(uri) <= uris.MAX_TEMPLATE_CHARS):
            return False
        # With an earlier variable unsaid, the value may belong under any of that one's values.
        earlier = variables[: variables.index(name)] if name in variables else variables
        every = any(each not in known for each in earlier)
        named_by = self.grants.naming_uri(uri) if is_whole else self.grants.naming_template(uri, every=every)
        entry = self.grants.resource(self.tool.upstream, named_by)
        compiled = self.policies.compile(call.agent, entry)
        facts = with_past(compiled.facts_for(entry, {"uri": uri}, call.started), admission.facts)
        if not is_whole:
            del facts["args"]
        return decide(compiled.rules, facts, partial=not (is_whole or every)).verdict != "deny"


def _filled_in(call: Call, value: str) -> tuple[str, dict[str, str]]:
    """The argument that is being completed, and all that would be known if it had this value."""
    name = call.arguments["argument"]["name"]
    return name, {**call.arguments.get("context", {}).get("arguments", {}), name: value}


def _variables(expression: str) -> list[str]:
    return [each.rstrip("*").partition(":")[0] for each in expression.split(",")]


def _expanded(operator: str, variables: list[str], known: dict[str, str]) -> str:
    """RFC 6570, but for an expression with a variable that is not known, which stays as it is."""
    if operator in ("?", "&", ";"):
        pairs = [f"{each}={quote(known[each], safe='')}" for each in variables if each in known]
        return operator + (";" if operator == ";" else "&").join(pairs) if pairs else ""
    if not all(each in known for each in variables):
        return f"{{{operator}{','.join(variables)}}}"
    values = (quote(known[each], safe="%:/?#[]@!$&'()*+,;=" if operator in ("+", "#") else "") for each in variables)
    return operator.strip("+") + (operator if operator in ("/", ".") else ",").join(values)
