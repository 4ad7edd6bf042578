"""Listing a run's writes from before they are sent until their outcome is known, which after a crash is never."""

from typing import Self

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.resilience.error_messages import may_have_happened
from callgate_gateway.runs import journal
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool


class WriteJournal(Guard):
    tool: Tool

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context.tool) if context.tool.effect is not Effect.READ and context.tool.route else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> bool | None:
        if call.run_id == IMPLICIT_RUN:
            return None
        journal.open_write(txn, call, self.tool, admission.arguments, journal.deadline(self.tool, txn.now))
        return True

    def settle(self, call: Call, hold: bool, outcome: Outcome, txn: Transaction) -> None:
        journal.close_write(txn, call, resolved=not may_have_happened(outcome, outcome.error))
