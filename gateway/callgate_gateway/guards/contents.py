"""Keeping a read of a folder from returning the denied resources that are in it."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.decision import Policy, applies, with_agent_labels, with_past
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.runs import agent_labels, record
from callgate_gateway.store.protocol import Transaction


class Contents(Guard):
    """A part needs no grant of its own, since a server may answer under another URI than it was asked for."""

    upstream: str
    policies: Policy
    grants: Grants

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool.upstream, context.policies, context.grants)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        if self.grants.reads_run and "run" not in admission.facts:  # A part may come under rules that the whole is not.
            admission.facts["run"] = record.facts(txn, admission.lineage)
        if self.policies.reads_agent_labels:
            admission.facts = with_agent_labels(admission.facts, agent_labels.read(txn))

    def on_result(self, call: Call, outcome: Outcome) -> None:
        if outcome.result is None or outcome.error or outcome.needs_input:
            return
        value = outcome.result.value
        kept = [each for each in value["contents"] if not self._is_restricted(call, each["uri"], outcome)]
        if len(kept) < len(value["contents"]):
            outcome.result = outcome.result.with_value(value | {"contents": kept})
            outcome.notes.append("Parts of this were left out, since policy does not permit you to read them.")

    def _is_restricted(self, call: Call, uri: str, outcome: Outcome) -> bool:
        if uri == call.arguments["uri"]:
            return False
        entry = self.grants.resource(self.upstream, self.grants.naming_uri(uri))
        compiled, admission = self.policies.compile(call.agent, entry), outcome.admission
        facts = with_past(compiled.facts_for(entry, {"uri": uri}, call.started), admission.facts)
        approved = admission.rule if admission.approved_by else None
        return any(not rule.grants and rule.id != approved and applies(rule, facts)[0] for rule in compiled.rules)
