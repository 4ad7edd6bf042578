"""Putting a tool's labels on the agent and the run that are let call it, or are given its result again."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs import agent_labels, record
from callgate_gateway.store.protocol import Transaction


class Labels(Guard):
    labels: frozenset[str]

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context.tool.labels) if context.tool.labels else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        record.add_labels(txn, admission.lineage[-1].id, self.labels)
        agent_labels.add(txn, self.labels)  # Even if no rule reads them: one that is added must see the last hour.

    def on_result(self, call: Call, outcome: Outcome) -> bool | None:
        # Keys belong to the agent, so a replay may be the first that this run sees of the result.
        return True if outcome.replay_of or (outcome.error and outcome.error.code is Code.CIRCUIT_OPEN) else None

    def settle(self, call: Call, hold: bool, outcome: Outcome, txn: Transaction) -> None:
        self.admit(call, txn, outcome.admission)
