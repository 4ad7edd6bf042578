"""Keeping the answer of each write and background call, and telling an agent that repeats one how to get it."""

from collections.abc import Mapping
from typing import Self

from msgspec.structs import replace

from callgate_gateway.core.call import Call, Caller
from callgate_gateway.core.errors import Code, Refused
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard, Services
from callgate_gateway.runs import answers, duplicates
from callgate_gateway.runs.answers import KeptCall, Listed
from callgate_gateway.store.protocol import Transaction
from callgate_registry.builtin import WAIT
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool


class KeptAnswers(Guard):
    tool: Tool
    services: Services
    callers: Mapping[str, Caller]
    masks: list[str]  # Their digests.
    has_gate_wait: bool

    @classmethod
    def build(cls, context: Context) -> Self | None:
        agent, tool, services, policies = context.agent, context.tool, context.services, context.policies
        if tool.route is None or (tool.effect is Effect.READ and not context.may_detach):
            return None
        masks = [mask.digest for mask in policies.masks.select(agent, tool)]
        has_gate_wait = WAIT in context.tools and policies.could_call(agent, context.tools[WAIT])
        return cls(tool, services, services.callers, masks, has_gate_wait)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> KeptCall | None:
        if call.stands_in_for:
            return None
        if call.caller.may_detach:
            self._list(call, txn)
        kept = KeptCall(self.tool.name, call.run_id, call.started, call.user)
        answers.save(txn, call.id, kept, answers.KEEP_SECONDS + self.tool.settings.timeout)
        return kept

    def confirm(self, call: Call, hold: KeptCall, txn: Transaction, admission: Admission) -> None:
        call.caller.kept = call.agent.name

    def on_result(self, call: Call, outcome: Outcome) -> None:
        if isinstance(error := outcome.error, duplicates.Repeat):
            how = answers.how_to_fetch(error.detail["call_id"], has_gate_wait=self.has_gate_wait)
            can_wait = self.has_gate_wait and error.code is Code.IN_PROGRESS
            outcome.error = replace(
                error, next_step=f"{'Do not send it again.' if can_wait else error.next_step} {how}"
            )

    def settle(self, call: Call, kept: KeptCall, outcome: Outcome, txn: Transaction) -> None:
        if call.caller.may_detach:
            others = [each for each in answers.listed(txn, call.run_id) if each.call_id != call.id]
            answers.save_listed(txn, call.run_id, others)
        if not outcome.admission.admitted:
            txn.delete(f"call:{call.id}")
            return
        if call.caller.misses_answer and self.tool.effect is Effect.WRITE:
            kept.unanswered = duplicates.unanswered_keys(call, outcome.admission.lineage[-1])
            kept.unanswered_seconds = duplicates.unanswered_seconds(call)
        kept.ended = 0 if self._may_change(outcome) else outcome.ended
        answers.save_answer(txn, call, kept, outcome, self.masks)

    async def after(self, call: Call, outcome: Outcome) -> None:
        if not (outcome.admission.admitted and call.caller.kept):
            return
        kept = next(hold for hold in outcome.admission.holds.values() if isinstance(hold, KeptCall))
        caller, is_held = call.caller, outcome.error and outcome.error.approval_id
        if is_in_time := caller.may_detach and not (caller.misses_answer or is_held):
            caller.may_detach = False  # It is about to be given the answer, which so need not be kept for a day.
        if is_in_time or not kept.ended:
            kept.ended = self.services.clock.now()
            masks = [] if outcome.answered_by else self.masks
            await self.services.store.transact(
                call.agent.name, lambda txn: answers.save_answer(txn, call, kept, outcome, masks)
            )
        is_slow = outcome.ended - call.started > answers.QUICK_SECONDS
        if caller.may_detach or caller.misses_answer or is_slow or not self.services.store.shared:
            await self.services.waiting.wakeups.signal(call.id)

    def _may_change(self, outcome: Outcome) -> bool:
        """Whether a fallback or a preview may yet take its place. If the process dies first, this answer stands."""
        if outcome.error:
            return self.tool.fallback is not None
        limit = self.tool.settings.inline_limit
        return bool(limit and outcome.result and len(outcome.result.data) > limit)

    def _list(self, call: Call, txn: Transaction) -> None:
        shared = self.services.store.shared
        living = [
            each
            for each in answers.listed(txn, call.run_id)
            if answers.is_alive(txn, each.call_id, each.started, shared=shared, open_here=self.callers)
        ]
        # Other guards refuse the repeat of a call that is unsafe to repeat. This one would only double a long job.
        for each in living if self.tool.effect.repeatable and call.key_digest is None else ():
            caller = self.callers.get(each.call_id)
            is_detached = caller.misses_answer if caller else txn.now - each.started > answers.QUICK_SECONDS
            if is_detached and (each.user, each.fingerprint) == (call.user, call.fingerprint):
                raise Refused(duplicates.in_progress(self.tool, each.call_id))
        own = Listed(call.id, self.tool.name, call.started, call.user, call.fingerprint)
        answers.save_listed(txn, call.run_id, [*living, own])
