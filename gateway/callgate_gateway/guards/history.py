"""Keeping what a run has done: its latest steps, the tools that have worked, and its reads."""

from typing import Self

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import duplicates, journal, record
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool


class RunHistory(Guard):
    tool: Tool
    limits: list[Limit]

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.deployment.policy.limits)

    def settle(self, call: Call, hold: None, outcome: Outcome, txn: Transaction) -> None:
        admission, error, tool = outcome.admission, outcome.error, self.tool
        if call.run_id == IMPLICIT_RUN:
            return
        journal.add_step(txn, call, outcome)
        if not admission.admitted:
            if call.fingerprint:  # It got as far as admission, where a refusal writes nothing, so the run is at work.
                record.keep_alive(txn, record.lineage_of(txn, call.run_id), self.limits)
        elif not (error or outcome.needs_input):
            if call.method is None:
                for name in tool.names:
                    record.add_success(txn, call.run_id, name)
            if tool.effect is Effect.READ and tool.route and not (call.stands_in_for or outcome.abandoned):
                duplicates.note_read(txn, call, admission.lineage[-1], tool)
