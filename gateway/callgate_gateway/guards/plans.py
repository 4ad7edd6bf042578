"""Keeping a run's writes to the open steps of its plan."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.plan import OUTSIDE_PLAN
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.matching import selects_agent
from callgate_gateway.resilience.error_messages import may_have_happened
from callgate_gateway.runs import journal, plan_writes, plans
from callgate_gateway.runs.planner import Planner
from callgate_gateway.runs.store import Opening
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect


class OpenSteps(Guard):
    context: Context

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context) if context.tool.route and context.tool.effect is not Effect.READ else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        if call.stands_in_for:  # The operator's fallback, for a call that the plan has let through.
            return
        for run in admission.lineage:
            if run.planned:
                if (step := plans.step_for(txn, run, self.context.tool.name)) is None:
                    raise Refused(self._refusal(call, txn, run))
                admission.step = admission.step or step

    def _refusal(self, call: Call, txn: Transaction, run: Run) -> Error:
        whose = "this run" if run.id == call.run_id else f'the parent run "{shorten(run.id)}"'
        message = f"{call.tool_name} was not called: no open step in the plan of {whose} has it."
        summary = plans.summary_of(txn, run)
        if summary is None or summary.is_hidden_from(call.user):
            return Error(Code.DENIED, f"{message} {plans.OTHER_USER}", "Use a run of your own.", rule=OUTSIDE_PLAN)
        advice = "Work on an open step, with its tools." if summary.open else "Tell the user the result."
        if summary.open and self._may_call("gate_finish_step"):
            advice += " When it is done, call gate_finish_step with its id, which opens the next."
        if summary.set_by == "model" and run.id == call.run_id and self._may_call("gate_plan"):
            advice += " If the plan is wrong, send a new one with gate_plan."
        return Error(Code.DENIED, f"{message} {summary.in_words()}", advice, rule=OUTSIDE_PLAN)

    def _may_call(self, name: str) -> bool:
        return self.context.policies.could_call(self.context.agent, self.context.tools[name])


class PlannedWrites(Guard):
    context: Context

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context) if OpenSteps.build(context) else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> list[str] | None:
        tool, run_ids = self.context.tool, [run.id for run in admission.lineage if run.planned]
        for run_id in run_ids:
            name = plan_writes.ANY_TOOL if call.stands_in_for else tool.name
            plan_writes.begin(
                txn, run_id, name, plan_writes.Write(call.id, call.fingerprint, journal.deadline(tool, txn.now))
            )
        return run_ids or None

    def settle(self, call: Call, hold: list[str], outcome: Outcome, txn: Transaction) -> None:
        in_doubt, succeeded = may_have_happened(outcome, outcome.error), not (outcome.error or outcome.needs_input)
        for run_id in hold:
            plan_writes.end(txn, run_id, call.id, in_doubt=in_doubt, succeeded=succeeded)


class EarlyReview(Guard):
    """Reviews a plan that will not reach its tool.

    So nobody approves one that would be refused, and one of the wrong shape is told its other faults too.
    """

    context: Context

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context) if context.tool.name == "gate_plan" else None

    async def after(self, call: Call, outcome: Outcome) -> None:
        is_held = outcome.admission.needs_approval
        is_invalid = outcome.error and outcome.error.code is Code.INVALID_ARGUMENTS
        if not (is_held or (is_invalid and isinstance(call.arguments, dict))):
            return
        context = self.context
        limits = [limit for limit in context.deployment.policy.limits if selects_agent(limit, call.agent)]
        planner = Planner(
            context.services.store, context.tools, context.policies, limits, call.agent, call.user, "model"
        )
        try:
            if is_held:
                await planner.review(Opening(call.run_id), call.arguments["plan"])
            else:
                await planner.shaped(Opening(call.run_id), call.arguments)
        except Refused as refusal:
            if is_held:
                outcome.error, outcome.admission.needs_approval = refusal.error, False
            elif outcome.error and refusal.error.violations:  # It keeps its example.
                outcome.error.message, outcome.error.violations = refusal.error.message, refusal.error.violations
