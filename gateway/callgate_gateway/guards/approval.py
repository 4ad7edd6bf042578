"""Holding a call until a person approves it: one that a rule names, or the repeat of an irreversible one."""

import os
from typing import Self

from msgspec.structs import replace

from callgate_gateway.audit.records import HeldValue
from callgate_gateway.audit.redaction import ForApprover, Redactor
from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard, Services
from callgate_gateway.runs import approvals, duplicates
from callgate_gateway.runs.approvals import Approval
from callgate_gateway.runs.provenance import describe
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

_POLL_SECONDS = 30
_CONTINUES = "continues"
_TELL = "Do not repeat it. Tell the user."


class HumanApproval(Guard):
    tool: Tool
    pending_for: float
    redactor: Redactor
    services: Services

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool, rules = context.tool, context.policy.rules
        if tool.effect.repeatable and all(rule.decision != "require_approval" for rule in rules):
            return None
        return cls(tool, context.deployment.settings.approvals.pending_for, context.redactor, context.services)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> Approval | bool | None:
        if not admission.repeats and admission.verdict != "require_approval":
            return None
        if call.purpose is Purpose.VERIFY:  # By the time that a person decided, its write would have been answered.
            message = f"{self.tool.name} was not called: it needs a person's approval, for which a check cannot wait."
            raise Refused(Error(Code.APPROVAL_REQUIRED, message, "Tell an operator.", rule=admission.rule))
        approval = approvals.find(txn, self._bindings(call, admission))
        if approval is None or approval.status == "pending":
            txn.dry_run = True  # Earlier guards still get to judge it.
            return False
        admission.approval_id = approval.id
        if approval.status == "rejected":
            raise Refused(_refusal(approval, admission))
        approvals.use(txn, approval)
        admission.approved_by = approval.decided_by
        return approval

    def confirm(self, call: Call, approval: Approval | bool, txn: Transaction, admission: Admission) -> None:
        if not approval:
            admission.needs_approval = True
            message = f"{self.tool.name} was not called: it needs a person's approval, and nobody could be asked yet."
            unasked = Error(Code.APPROVAL_REQUIRED, message, "Send it again.", retryable=True, retry_after=1)
            raise Refused(admission.duplicate or unasked)  # Unless `after` asks one.

    def settle(self, call: Call, approval: Approval, outcome: Outcome, txn: Transaction) -> None:
        if duplicates.did_nothing(outcome, self.tool):
            approvals.save(txn, approval)
        elif outcome.needs_input:  # It may have acted, so the approval is good only for the round with its answers.
            approvals.save(txn, replace(approval, binding=self._bound(call, _CONTINUES, call.id)[0]))

    async def after(self, call: Call, outcome: Outcome) -> None:
        admission = outcome.admission
        if not admission.needs_approval:
            return
        whole = await offload(call.size_bytes, ForApprover(self.redactor).value, call.shown_arguments, self.tool.schema)
        rule = admission.rule if admission.verdict == "require_approval" else None
        bindings, times = self._bindings(call, admission), (call.started, call.started + self.pending_for)
        about = call.agent.name, call.run_id, self.tool.name, admission.arguments, whole, rule, call.id, *times
        request = Approval(f"ap_{os.urandom(6).hex()}", bindings[0], *about, repeats=admission.repeats, user=call.user)
        request.digest = self.tool.digest
        request.undoes = call.parent_id if call.purpose is Purpose.UNDO else None
        request.untrusted_targets = [HeldValue(each.value, each.call_id) for each in admission.shown_targets]
        try:
            request, is_new = await self.services.inbox.ask(request, bindings)
        except Refused as refusal:
            outcome.error = admission.duplicate or refusal.error
            return
        outcome.error, admission.approval_id = _refusal(request, admission), request.id
        if is_new:
            await self.services.events.record("approval_requested", None, request.to_json())

    def _bindings(self, call: Call, admission: Admission) -> list[str]:
        # An approval of a call is not one of its repeat, nor is that of one repeat good for the next.
        if admission.repeats:
            return self._bound(call, admission.repeats.call_id)
        follows = call.caller.round_trip and call.caller.round_trip.follows
        is_continued = follows and self.tool.effect is Effect.IRREVERSIBLE
        return self._bound(call, _CONTINUES, follows) if is_continued else self._bound(call)

    def _bound(self, call: Call, *after: object) -> list[str]:
        return [self.services.fingerprints.of(call.run_id, self.tool.digest, each, *after) for each in call.approvable]


def _refusal(approval: Approval, admission: Admission) -> Error:
    rejected, duplicate = approval.status == "rejected", admission.duplicate
    reason = f" Their reason: {approval.reason}" if approval.reason else ""
    if duplicate and rejected:
        error = replace(duplicate, message=f"{duplicate.message} A person rejected a repeat.{reason}", next_step=_TELL)
    elif duplicate:
        advice = f" Or tell the user: once a person approves request {approval.id}, the same call is sent."
        error = replace(duplicate, next_step=duplicate.next_step + advice)
    elif rejected:
        message = f"{approval.tool} was not called: a person rejected this call.{reason}"
        error = Error(Code.DENIED, message, _TELL, rule=approval.rule)
    else:
        message = f"{approval.tool} was not called: a person must first approve request {approval.id}."
        error = Error(
            Code.APPROVAL_REQUIRED,
            " ".join(filter(None, (message, admission.rule_message, describe(admission.shown_targets)))),
            "Tell the user, and carry on with other work. Once it is approved, send exactly the same call again.",
            retryable=True,
            retry_after=_POLL_SECONDS,
            rule=approval.rule,
        )
    error.approval_id = approval.id
    return error
