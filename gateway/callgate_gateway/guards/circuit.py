"""Refusing a call to a tool whose circuit is open, before it takes anything."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.outcome import Admission
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.resilience.breaker import ToolCircuits
from callgate_gateway.resilience.error_messages import circuit_open
from callgate_gateway.store.protocol import Transaction
from callgate_registry.tool import Tool


class OpenCircuit(Guard):
    tool: Tool
    circuits: ToolCircuits

    @classmethod
    def build(cls, context: Context) -> Self | None:
        return cls(context.tool, context.services.circuits.of(context.tool)) if context.tool.route else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> float | None:
        if self.circuits.all_healthy or not (wait_seconds := self.circuits.wait_seconds(call.agent.name, call)):
            return None
        txn.dry_run = True  # Earlier guards still get to judge it.
        return wait_seconds

    def confirm(self, call: Call, wait_seconds: float, txn: Transaction, admission: Admission) -> None:
        raise Refused(circuit_open(self.tool, wait_seconds))
