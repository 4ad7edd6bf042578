"""Whether a call may go, decided in one transaction with everything that it takes from the store."""

import os
from dataclasses import dataclass, field

from gateway import refusals
from gateway.audit.redaction import Redaction
from gateway.call import Call
from gateway.errors import Error, Refused
from gateway.guards import approvals, duplicates, limits, runs
from gateway.guards.approvals import Approval
from gateway.guards.fingerprints import Fingerprints
from gateway.guards.limits import Meter
from gateway.policy.decision import Decision, Facts, Standing, decide
from gateway.snapshot import Snapshot
from gateway.store.protocol import Spend, Transaction
from tool_registry.tool import Tool


@dataclass(slots=True)
class Admission:
    """What one run of the plan came to. A call that ends with `executed: no` gives back all that it holds."""

    refusal: Error | None = None
    awaited: Approval | None = None
    notes: list[str] = field(default_factory=list)
    # What the call holds.
    approval: Approval | None = None
    marks: list[str] = field(default_factory=list)
    reserved: list[tuple[Meter, Spend]] = field(default_factory=list)


@dataclass(slots=True)
class Applicant:
    call: Call
    tool: Tool
    standing: Standing
    snapshot: Snapshot
    fingerprints: Fingerprints
    obstacle: Error | None  # Why it cannot be sent now, even if it is allowed.
    now: float

    def plan(self, txn: Transaction) -> Admission:
        admission = Admission()
        try:
            self._admit(txn, admission)
        except Refused as refused:
            admission.refusal = refused.error
        return admission

    def _admit(self, txn: Transaction, admission: Admission) -> None:
        call, tool, standing, now = self.call, self.tool, self.standing, self.now
        lineage = self._enter_run(txn)
        facts = standing.facts_for(tool, call.arguments, now)
        if standing.reads_run:
            facts["run"] = runs.facts(txn, lineage, now)
        decision = self._decide(facts)
        marks = duplicates.check(txn, call, tool)
        if self.obstacle:
            raise Refused(self.obstacle)
        admission.notes += limits.check_age(standing.limits, lineage, now)
        meters = limits.meters(standing.limits, list(call.lineage))
        reserved = [(meter, limits.reserve(meter, facts, now)) for meter in meters]
        if decision.verdict == "require_approval":
            self._use_approval(txn, decision, admission)

        # Nothing below refuses, so a refusal never leaves anything held.
        admission.marks, admission.reserved = marks, reserved
        duplicates.mark(txn, marks, call, tool)
        txn.spends.update((spend.key, spend) for _, spend in reserved)
        if tool.labels:
            runs.add_labels(txn, lineage[-1].id, tool.labels, now)

    def _enter_run(self, txn: Transaction) -> list[runs.Run]:
        lineage, renewed = runs.enter(txn, self.call.run_id, self.now)
        self.call.lineage = tuple(run.id for run in lineage)
        if renewed:
            for meter in limits.meters(self.snapshot.deployment.policy.limits, renewed):
                if meter.run_id and not meter.window:
                    txn.spends[meter.key] = meter.add(0, self.now)
        return lineage

    def _decide(self, facts: Facts) -> Decision:
        decision = decide(self.standing.rules, facts)
        self.call.rule, self.call.verdict = decision.rule_id, decision.verdict
        if self.standing.shadow_rules:
            self.call.shadow = list(self.standing.shadows(facts))
        if decision.verdict == "deny":
            raise Refused(refusals.denied(self.tool, decision, barred=False))
        return decision

    def _use_approval(self, txn: Transaction, decision: Decision, admission: Admission) -> None:
        call, now = self.call, self.now
        binding = self.fingerprints.of(call.run_id, self.tool.digest, call.fingerprint)
        approval = approvals.load(txn, binding, now)
        if approval is None:
            shown = Redaction(self.snapshot.redactor).value(call.arguments, self.tool.schema)
            expires = now + self.snapshot.deployment.settings.approvals.pending_for
            about = call.agent.name, call.run_id, self.tool.name, shown, decision.rule_id, call.id
            approval = Approval(f"ap_{os.urandom(6).hex()}", binding, *about, now, expires)
            approvals.save(txn, approval, now)
        call.approval_id = approval.id
        if approval.status != "approved":
            admission.awaited = approval if approval.status == "pending" else None
            raise Refused(approvals.refusal(approval, decision.rule.message if decision.rule else None))
        approvals.remove(txn, approval)
        admission.approval = approval
