"""What a run's own state lets a call do."""

from typing import Self

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.core.outcome import Admission
from callgate_gateway.core.run import ENDED, Run
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.files import Limit
from callgate_gateway.runs import inheritance, record
from callgate_gateway.store.protocol import Transaction
from callgate_registry.builtin import ABOUT_THE_RUN
from callgate_registry.tool import Tool


class RunScope(Guard):
    tool: Tool
    limits: list[Limit]

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.deployment.policy.limits)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> None:
        name, lineage = self.tool.name, admission.lineage
        for run in lineage:
            # A stopped run can still say where it got to, and go back.
            if run.status in ENDED and name not in ("gate_status", "gate_wait", "gate_rollback"):
                message = f"{name} was not called: {_which(run, lineage)} is {run.status}."
                raise Refused(Error(Code.HALTED, message, "Stop. More work needs a new run."))
            if run.paused and name not in ABOUT_THE_RUN:
                message = f"{name} was not called: {_which(run, lineage)} is paused for a person, after {run.paused}."
                advice = "Stop and tell the user. Only an operator can resume it."
                raise Refused(Error(Code.HALTED, message, advice, retryable=True))
        for run in lineage:
            if run.scope and not inheritance.in_scope(run.scope, self.tool):
                message = f"{name} was not called: it is not among the tools of this run."
                raise Refused(Error(Code.DENIED, message, "Use only the tools that this run was given."))
        record.keep_alive(txn, lineage, self.limits)


def _which(run: Run, lineage: list[Run]) -> str:
    return "this run" if run is lineage[0] else f'its parent run "{shorten(run.id)}"'
