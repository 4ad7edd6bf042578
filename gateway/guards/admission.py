"""Whether a call may go, decided in one transaction with everything that it takes from the store."""

import os
from dataclasses import dataclass, field
from typing import Any

from gateway import refusals
from gateway.audit.redaction import ForApprover
from gateway.call import IMPLICIT_RUN, Call, Shadow
from gateway.errors import Refused
from gateway.guards import approvals, duplicates, limits
from gateway.guards.approvals import Approval
from gateway.guards.duplicates import Claim, Replay
from gateway.guards.fingerprints import Fingerprints
from gateway.guards.limits import Meter
from gateway.policy.decision import Decision, Facts, Standing, decide
from gateway.runs import access, journal, record
from gateway.runs.record import Run
from gateway.snapshot import Snapshot
from gateway.store.protocol import Spend, Transaction
from tool_registry.builtin import ABOUT_THE_RUN
from tool_registry.definition import Effect
from tool_registry.tool import Tool

_SETTLING_SECONDS = 5  # Allowed on top of a tool's deadline before its call is taken to have died with its process.


@dataclass(slots=True)
class Admission:
    """What one run of the plan came to. A call that ends with `executed: no` gives back all that it holds."""

    lineage: list[Run]
    ending: Refused | Replay | None = None
    decision: Decision | None = None
    shadow: list[Shadow] = field(default_factory=list)
    approval_id: str | None = None
    awaited: Approval | None = None
    notes: list[str] = field(default_factory=list)
    # What the call holds.
    approval: Approval | None = None
    claims: list[Claim] = field(default_factory=list)
    reserved: list[tuple[Meter, Spend]] = field(default_factory=list)
    in_doubt: bool = False


@dataclass(slots=True)
class Applicant:
    call: Call
    tool: Tool
    standing: Standing
    snapshot: Snapshot
    fingerprints: Fingerprints
    shown_arguments: Any  # Redacted.
    shared_store: bool
    now: float

    def plan(self, txn: Transaction) -> Admission:
        """It may be run on a wrong guess, so it leaves the call as it is."""
        admission = Admission(self._enter_run(txn))
        try:
            self._admit(txn, admission)
        except (Refused, Replay) as ending:
            admission.ending = ending
        return admission

    def _admit(self, txn: Transaction, admission: Admission) -> None:
        call, tool, lineage, now = self.call, self.tool, admission.lineage, self.now
        access.check(lineage, tool)
        facts = self.standing.facts_for(tool, call.arguments, now)
        if self.standing.reads_run:
            facts["run"] = record.facts(txn, lineage, now)
        decision = self._decide(facts, admission)
        claims = duplicates.check(txn, call, tool, lineage[-1], now, shared=self.shared_store)
        reserved = self._reserve(facts, admission)
        if decision.verdict == "require_approval":
            self._use_approval(txn, decision, admission)

        # Nothing below refuses, so a refusal never leaves anything held.
        admission.claims, admission.reserved = claims, reserved
        running_until = now + tool.settings.timeout + _SETTLING_SECONDS
        duplicates.mark(txn, claims, call, running_until, now)
        for _, spend in reserved:
            txn.spends[spend.key] = spend
        if tool.labels:
            record.add_labels(txn, lineage[-1].id, tool.labels, now)
        if tool.effect is not Effect.READ and tool.route and call.run_id != IMPLICIT_RUN:
            admission.in_doubt = True
            journal.open_doubt(txn, call, self.shown_arguments, running_until)

    def _enter_run(self, txn: Transaction) -> list[Run]:
        lineage = record.lineage_of(txn, self.call.run_id, self.now)
        if renewed := record.keep_alive(txn, lineage, self.now):
            everything = self.snapshot.deployment.policy.limits
            for meter in (
                *limits.meters(everything, renewed),
                *limits.budget_meters(renewed),
                *limits.usage_meters(renewed),
            ):
                if meter.account and not meter.window:
                    txn.spends[meter.key] = meter.add(0, self.now)
        return lineage

    def _decide(self, facts: Facts, admission: Admission) -> Decision:
        decision = admission.decision = decide(self.standing.rules, facts)
        if self.standing.shadow_rules:
            admission.shadow = list(self.standing.shadows(facts))
        if decision.verdict == "deny":
            raise Refused(refusals.denied(self.tool, decision, barred=False))
        return decision

    def _reserve(self, facts: Facts, admission: Admission) -> list[tuple[Meter, Spend]]:
        applying, lineage = self.standing.limits, admission.lineage
        # A run that has used everything up must still be able to save its progress.
        budgets = self.tool.name not in ABOUT_THE_RUN
        if not budgets:
            applying = [limit for limit in applying if limit.per == "agent" or self.tool.name in (limit.tools or ())]
        admission.notes += limits.check_deadlines(limits.deadlines(applying, lineage, budgets=budgets), self.now)
        meters = [*limits.meters(applying, lineage), *(limits.budget_meters(lineage) if budgets else ())]
        return [(meter, limits.reserve(meter, facts, self.now)) for meter in meters]

    def _use_approval(self, txn: Transaction, decision: Decision, admission: Admission) -> None:
        call, now = self.call, self.now
        binding = self.fingerprints.of(call.run_id, self.tool.digest, call.fingerprint)
        approval = approvals.load(txn, binding, now)
        if approval is None:
            expires = now + self.snapshot.deployment.settings.approvals.pending_for
            views = self.shown_arguments, ForApprover(self.snapshot.redactor).value(call.arguments, self.tool.schema)
            about = call.agent.name, call.run_id, self.tool.name, *views, decision.rule_id, call.id
            approval = Approval(f"ap_{os.urandom(6).hex()}", binding, *about, now, expires)
            approvals.save(txn, approval, now)
        admission.approval_id = approval.id
        if approval.status != "approved":
            admission.awaited = approval if approval.status == "pending" else None
            raise Refused(approvals.refusal(approval, decision.rule.message if decision.rule else None))
        approvals.remove(txn, approval)
        admission.approval = approval
