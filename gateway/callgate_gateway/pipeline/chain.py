"""The guards that apply to one agent and tool, with all that does not depend on the call already found."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any, Self

from callgate_gateway.audit.recorder import Recording
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, unavailable
from callgate_gateway.core.outcome import Admission, Outcome, Replay
from callgate_gateway.guards.access import UNKNOWN_TOOL
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.resilience.bulkhead import Pools
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.runs import record
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect

log = logging.getLogger("callgate")


class Chain:
    def __init__(self, guards: Iterable[type[Guard]], context: Context, pools: Pools) -> None:
        built = [guard for each in guards if (guard := each.build(context)) is not None]

        def having(hook: str) -> list[tuple[int, Any, bool]]:
            """Each with its place, which keys its hold, and whether it needs one."""
            return [
                (place, getattr(guard, hook), type(guard).admit is not Guard.admit)
                for place, guard in enumerate(built)
                if getattr(type(guard), hook) is not getattr(Guard, hook)
            ]

        self.context, self.pools = context, pools
        self.tool = None if context.tool is UNKNOWN_TOOL else context.tool
        self.writes = context.tool.effect is not Effect.READ
        self.circuits = context.services.circuits.of(context.tool)
        self.recording = Recording.of(self.tool, context.deployment, context.redactor)
        secrets, upstream = context.deployment.secrets, context.tool.upstream
        self.scrubbers = {failed: secrets.for_reply(upstream, failed=failed) for failed in (False, True)}
        self._on_request, self._admit, self._confirm = having("on_request"), having("admit"), having("confirm")
        self._on_result, self._settle = having("on_result"), having("settle")
        self.after = [hook for _, hook, _ in having("after")]

    def on_request(self, call: Call) -> Call:
        for _, hook, _ in self._on_request:
            call = hook(call)
        return call

    def admit(self, call: Call, outcome: Outcome, txn: Transaction) -> Admission:
        """A call that has been refused already only looks up its run."""
        admission = Admission(outcome.admission.arguments, record.lineage_of(txn, call.run_id), txn.logs)
        txn.logs[f"loops:{call.run_id}"] = b""
        try:
            for place, hook, _ in () if outcome.error else self._admit:
                if (hold := hook(call, txn, admission)) is not None:
                    admission.holds[place] = hold
        except (Refused, Replay) as refusal:
            admission.refusal, txn.dry_run = refusal.with_traceback(None), True
        txn.undo = partial(self._undo, call, admission)
        return admission

    def confirm(self, call: Call, outcome: Outcome, txn: Transaction, admission: Admission) -> None:
        outcome.admission, holds = admission, admission.holds
        if admission.refusal:
            raise admission.refusal
        for place, hook, needs_hold in self._confirm:
            if place in holds or not needs_hold:
                hook(call, holds.get(place), txn, admission)

    def on_result(self, call: Call, outcome: Outcome) -> None:
        for place, hook, _ in self._on_result:
            try:
                if (hold := hook(call, outcome)) is not None:
                    outcome.admission.holds[place] = hold
            except Exception:
                crashed(call, outcome)

    def settle(self, call: Call, outcome: Outcome, txn: Transaction) -> None:
        holds = outcome.admission.holds
        for place, hook, needs_hold in self._settle:
            if place in holds or not needs_hold:
                hook(call, holds.get(place), outcome, txn)

    def _undo(self, call: Call, admission: Admission, txn: Transaction) -> None:
        unsent = Outcome(call.id, call.run_id, self.tool, admission)
        for place, hook, needs_hold in self._settle:
            if place in admission.holds and needs_hold:
                hook(call, admission.holds[place], unsent, txn)


class Unchecked(Guard):
    """Stands in for guards that could not be built."""

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls()

    def on_request(self, call: Call) -> Call:
        raise Refused(unavailable("the gateway failed while checking it"))


def crashed(call: Call, outcome: Outcome) -> None:
    log.exception("Call %s crashed", call.id)
    outcome.result = None
    if outcome.executed is Executed.NO:
        outcome.error = unavailable("the gateway failed while checking it")
    else:
        message = "The gateway failed while making the call."
        outcome.error = Error(Code.GATEWAY_UNAVAILABLE, message, CHECK_FIRST, outcome.executed)
