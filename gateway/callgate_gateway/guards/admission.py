"""Whether a call may go, decided in one transaction with everything that it takes from the store."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call, Shadow
from callgate_gateway.core.errors import Error, Refused
from callgate_gateway.guards import approvals, duplicates, limits, pending_writes
from callgate_gateway.guards.approvals import Approval, Earlier
from callgate_gateway.guards.duplicates import Claim, IdempotencyRecord, Replay
from callgate_gateway.guards.limits import Meter
from callgate_gateway.guards.pending_writes import PendingWrite
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy import refusals
from callgate_gateway.policy.decision import CompiledPolicy, Decision, Facts, decide
from callgate_gateway.runs import access, journal, record
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.record import Run
from callgate_gateway.store.protocol import Spend, Transaction
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_SETTLING_SECONDS = 5  # Allowed on top of a tool's deadline before its call is taken to have died with its process.


@dataclass(slots=True)
class Admission:
    """What one run of the plan came to. A call that ends with `executed: no` gives back all that it holds."""

    lineage: list[Run]
    ending: Refused | Replay | None = None
    decision: Decision | None = None
    shadow: list[Shadow] = field(default_factory=list)
    request: Approval | None = None  # For a person's approval, whatever became of it.
    notes: list[str] = field(default_factory=list)
    duplicate: Error | None = None  # The answer to a repeat, whatever else would refuse it.
    # What the call holds.
    write: PendingWrite | None = None
    approval: Approval | None = None
    claims: list[Claim] = field(default_factory=list)
    reserved: list[tuple[Meter, Spend]] = field(default_factory=list)
    in_doubt: bool = False


@dataclass(slots=True)
class Applicant:
    call: Call
    tool: Tool
    compiled: CompiledPolicy
    snapshot: Snapshot
    fingerprints: Fingerprints
    shown_arguments: tuple[Any, Any]  # Redacted for the log, and for an approver.
    in_flight: Mapping[str, Call]  # In this process.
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
        facts = self.compiled.facts_for(tool, call.arguments, now)
        if self.compiled.reads_run:
            facts["run"] = record.facts(txn, lineage, now)
        decision = self._decide(facts, admission)
        claims, repeated = duplicates.check(txn, call, tool, lineage[-1], now, shared=self.shared_store)
        if tool.effect is Effect.IRREVERSIBLE and not repeated:
            repeated = pending_writes.repeated_by(txn, call, tool, lineage[-1], now, shared=self.shared_store)
        if repeated:
            admission.duplicate = duplicates.duplicate_call(call, tool, repeated)
        write = None
        if tool.effect is Effect.WRITE and tool.route:
            write = pending_writes.check(txn, call, tool, lineage, now, self.in_flight, shared=self.shared_store)
        admission.reserved = self._reserve(facts, admission)
        if repeated or decision.verdict == "require_approval":
            self._use_approval(txn, decision, repeated, admission)

        # Nothing below refuses, so a refusal never leaves anything held.
        admission.claims, admission.write = claims, write
        running_until = now + tool.settings.timeout + _SETTLING_SECONDS
        duplicates.mark(txn, claims, call, running_until, now)
        if write:
            pending_writes.mark(txn, write, call, running_until, now)
        for _, spend in admission.reserved:
            txn.spends[spend.key] = spend
        if tool.labels:
            record.add_labels(txn, lineage[-1].id, tool.labels, now)
        if tool.effect is not Effect.READ and tool.route and call.run_id != IMPLICIT_RUN:
            admission.in_doubt = True
            journal.open_doubt(txn, call, self.shown_arguments[0], running_until)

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
        decision = admission.decision = decide(self.compiled.rules, facts)
        if self.compiled.shadow_rules:
            admission.shadow = list(self.compiled.shadows(facts))
        if decision.verdict == "deny":
            raise Refused(refusals.denied(self.tool, decision, always_denied=False))
        return decision

    def _reserve(self, facts: Facts, admission: Admission) -> list[tuple[Meter, Spend]]:
        applying, lineage = self.compiled.limits, admission.lineage
        # A run that has used everything up must still be able to save its progress.
        budgets = self.tool.name not in ABOUT_THE_RUN
        if not budgets:
            applying = [limit for limit in applying if limit.per == "agent" or self.tool.name in (limit.tools or ())]
        admission.notes += limits.check_deadlines(limits.deadlines(applying, lineage, budgets=budgets), self.now)
        meters = [*limits.meters(applying, lineage), *(limits.budget_meters(lineage) if budgets else ())]
        return [(meter, limits.reserve(meter, facts, self.now)) for meter in meters]

    def _use_approval(
        self, txn: Transaction, decision: Decision, repeated: IdempotencyRecord | None, admission: Admission
    ) -> None:
        call, now = self.call, self.now
        # An approval of a call is not one of its repeat, nor is that of one repeat good for the next.
        after = (repeated.call_id,) if repeated else ()
        bindings = [self.fingerprints.of(call.run_id, self.tool.digest, each, *after) for each in call.approvable]
        approval = next(filter(None, (approvals.load(txn, binding, now) for binding in bindings)), None)
        if approval is None:
            expires = now + self.snapshot.deployment.settings.approvals.pending_for
            rule = decision.rule_id if decision.verdict == "require_approval" else None
            about = call.agent.name, call.run_id, self.tool.name, *self.shown_arguments, rule, call.id
            approval = Approval(f"ap_{os.urandom(6).hex()}", bindings[0], *about, now, expires)
            approval.repeats = Earlier(repeated.call_id, repeated.outcome, repeated.executed) if repeated else None
            approvals.save(txn, approval, now)
        admission.request = approval
        if approval.status == "approved":
            approvals.remove(txn, approval)
            admission.approval = approval
            return
        if approval.status == "pending":
            for _, spend in admission.reserved:
                # Spends nothing, but fails the transaction where the call would, so that nobody decides for nothing.
                assert spend.most is not None
                txn.spends[spend.key] = msgspec.structs.replace(spend, amount=0, most=spend.most - spend.amount)
        raise Refused(approvals.refusal(approval, decision.rule.message if decision.rule else None))
