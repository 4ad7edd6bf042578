"""Putting a tool's labels on the run that is let call it, or is given its result again."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs import record
from callgate_gateway.store.protocol import Transaction


class Labels(Guard):
    labels: frozenset[str]

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context.tool.labels) if context.tool.labels else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        record.add_labels(txn, admission.lineage[-1].id, self.labels)

    def on_result(self, call: Call, outcome: Outcome) -> bool | None:
        # Keys belong to the agent, so a replay may be the first that this run sees of the result.
        return True if outcome.replay_of or (outcome.error and outcome.error.code is Code.CIRCUIT_OPEN) else None

    def settle(self, call: Call, hold: bool, outcome: Outcome, txn: Transaction) -> None:
        record.add_labels(txn, outcome.admission.lineage[-1].id, self.labels)
