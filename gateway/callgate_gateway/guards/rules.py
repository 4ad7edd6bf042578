"""Deciding a call by the policy's rules."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.outcome import Admission
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy import refusals
from callgate_gateway.policy.decision import CompiledPolicy, call_facts, decide, with_agent_labels
from callgate_gateway.runs import agent_labels, record
from callgate_gateway.store.protocol import Transaction
from callgate_registry.tool import Tool


class PolicyRules(Guard):
    tool: Tool
    policy: CompiledPolicy

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.policy)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        policy = self.policy
        facts = admission.facts = policy.facts_for(self.tool, call.arguments, txn.now)
        if policy.reads_run:
            facts["run"] = record.facts(txn, admission.lineage)
        if policy.reads_call:
            facts["call"] = call_facts(target.value for target in admission.untrusted_targets)
        if policy.reads_agent_labels:
            facts = admission.facts = with_agent_labels(facts, agent_labels.read(txn))
        decision = decide(policy.rules, facts)
        admission.verdict, admission.allowed_by = decision.verdict, decision.allowed_by
        if decision.rule:
            admission.rule, admission.rule_message = decision.rule.id, decision.rule.message
        if policy.shadow_rules:
            admission.shadow = policy.shadows(facts)
        if decision.verdict == "deny":
            raise Refused(refusals.denied(self.tool, decision, always_denied=False))
