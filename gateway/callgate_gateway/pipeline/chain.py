"""The guards that apply to one agent and tool, with all that does not depend on the call already found."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from callgate_gateway.audit.recorder import Recorder, Recording
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused, Unavailable, Wait, unavailable
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Admission, Outcome, Replay
from callgate_gateway.guards.access import UNKNOWN_TOOL
from callgate_gateway.guards.arguments import Arguments
from callgate_gateway.guards.fingerprint import Fingerprint
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.guards.loops.history import LOG_PREFIX
from callgate_gateway.guards.masks import Masks
from callgate_gateway.masking.masker import COST
from callgate_gateway.resilience.bulkhead import Pools
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.runs import record
from callgate_gateway.store.protocol import RecordIntent, Ticket, Transaction
from callgate_registry.definition import Effect

log = logging.getLogger("callgate")

NO_STORE = "the gateway cannot reach its store or its audit log"
_CRASHED = "the gateway failed while checking it"
_WAITS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)

_Check = Callable[[Call], Call]
_Hooks = list[tuple[int, Any, bool]]  # Each with its guard's place, which keys its hold, and whether it needs one.


class Chain:
    def __init__(self, guards: Iterable[type[Guard]], context: Context, bulkhead: Pools) -> None:
        try:
            built, self.is_broken = [guard for each in guards if (guard := each.build(context)) is not None], False
        except Exception:
            log.exception("The guards of %s could not be built", context.tool.name)
            built, self.is_broken = [], True

        def having(hook: str) -> _Hooks:
            return [
                (place, getattr(guard, hook), type(guard).admit is not Guard.admit)
                for place, guard in enumerate(built)
                if getattr(type(guard), hook) is not getattr(Guard, hook)
            ]

        self.context, self.bulkhead, self._store = context, bulkhead, context.services.store
        self.tool = None if context.tool is UNKNOWN_TOOL else context.tool
        self.circuits = context.services.circuits.of(context.tool)
        self.send = context.upstream.sender_for(context.tool) if context.upstream else None
        self.credentials = context.upstream.credentials if context.upstream else None
        self.recording = Recording.of(self.tool, context.deployment, context.redactor)
        secrets, upstream = context.deployment.secrets, context.tool.upstream
        self.scrubbers = {failed: secrets.for_reply(upstream, failed=failed) for failed in (False, True)}
        self.masks = next((guard.masks for guard in built if isinstance(guard, Masks)), None)
        self._writes = context.tool.effect is not Effect.READ
        tool = context.tool
        self.has_steps = self._writes and bool(tool.before or tool.verify or tool.undo)
        self._admit, self._confirm = having("admit"), having("confirm")
        self._on_result, self._settle = having("on_result"), having("settle")
        self.before_send = [hook for _, hook, _ in having("before_send")]
        self.after = [hook for _, hook, _ in having("after")]
        # The `on_request` hooks that come before validation. A full bulkhead must not hide their refusals.
        self.screens: list[_Check] = [_refuse] if self.is_broken else []
        self._checks: list[_Check] = []
        derived: list[_Check] = []
        for place, hook, _ in having("on_request"):
            if isinstance(built[place], Arguments | Fingerprint):
                derived.append(hook)
            elif derived:
                hook = partial(_derive_again_if_rewritten, hook, derived[:])
            (self._checks if derived else self.screens).append(hook)

    def check(self, call: Call) -> Call:
        for hook in self._checks:
            call = hook(call)
        return call

    async def begin(self, call: Call, outcome: Outcome, recorder: Recorder, otherwise: Refused | None = None) -> Ticket:
        """Admits the call and records its intent: a crash after sending must leave evidence.

        With `otherwise` it is refused in any case: so, unless a guard refuses or replays it. No approver is asked.
        """
        services, arguments, waits = self.context.services, recorder.arguments(call), iter(_WAITS_SECONDS)

        def admit(txn: Transaction) -> Admission:
            admission = _look_up_run(call, arguments, txn)
            try:
                for place, hook, _ in self._admit:
                    if (hold := hook(call, txn, admission)) is not None:
                        admission.holds[place] = hold
                if otherwise:
                    raise otherwise
            except (Refused, Replay) as refusal:
                admission.refusal, txn.dry_run = refusal.with_traceback(None), True
            txn.undo = partial(self._undo, call, admission)
            return admission

        def confirm(txn: Transaction, admission: Admission) -> RecordIntent:
            outcome.admission, holds = admission, admission.holds
            if admission.refusal:
                raise admission.refusal
            for place, hook, needs_hold in self._confirm:
                if place in holds or not needs_hold:
                    hook(call, holds.get(place), txn, admission)
            if txn.dry_run or txn.overspent:
                raise RuntimeError("A guard kept the admission from being written, and did not refuse the call")
            return partial(services.audit.begin, recorder.intent(call, admission), synced=self._writes)

        while True:
            try:
                ticket = await self._store.begin(call.agent.name, admit, confirm, sync=self._writes)
            except Wait:
                if (seconds := next(waits, None)) is None:
                    raise
                await services.clock.sleep(seconds)
            else:
                outcome.admission.admitted = True
                outcome.notes += outcome.admission.notes
                return ticket

    async def finish(self, ticket: Ticket | None, call: Call, outcome: Outcome, recorder: Recorder) -> None:
        """Checks the outcome and settles the call. A refusal is a step of its run too, and may be a loop."""
        agent, settle = call.agent.name, partial(_settle, self._settle, call, outcome)
        if not outcome.admission.lineage:  # It was refused before admission.
            outcome.admission = await self._store.transact(agent, partial(_look_up_run, call, recorder.arguments(call)))
        elif ticket is None:  # The store gives back what it held, perhaps later, and needs the holds until then.
            outcome.admission = replace(outcome.admission, holds={})
        size_bytes = call.size_bytes + (len(outcome.result.data) if outcome.result else 0)
        await offload(size_bytes if self.masks is None else size_bytes * COST, self._check_outcome, call, outcome)
        outcome.abandoned = call.caller.has_left
        try:
            await (self._store.transact(agent, settle) if ticket is None else self._store.finish(ticket, settle))
        except Unavailable:
            if outcome.replay_of:  # Its labels are not on this run.
                outcome.replay_of, outcome.result, outcome.notes = None, None, []
                outcome.error = unavailable(NO_STORE)
            raise

    def _check_outcome(self, call: Call, outcome: Outcome) -> None:
        for place, hook, _ in self._on_result:
            try:
                if (hold := hook(call, outcome)) is not None:
                    outcome.admission.holds[place] = hold
            except Exception:
                crashed(call, outcome)

    def _undo(self, call: Call, admission: Admission, txn: Transaction) -> None:
        holding = [each for each in self._settle if each[0] in admission.holds]
        _settle(holding, call, Outcome(call.id, call.run_id, self.tool, admission), txn)


def _derive_again_if_rewritten(hook: _Check, derived: list[_Check], call: Call) -> Call:
    """Or the upstream would be sent other arguments than policy and the log had seen."""
    before = msgspec.json.encode(call.arguments)
    call = hook(call)
    for again in derived if msgspec.json.encode(call.arguments) != before else ():
        call = again(call)
    return call


def _look_up_run(call: Call, arguments: Any, txn: Transaction) -> Admission:
    txn.logs[LOG_PREFIX + call.run_id] = b""
    return Admission(arguments, record.lineage_of(txn, call.run_id), txn.logs)


def _settle(hooks: _Hooks, call: Call, outcome: Outcome, txn: Transaction) -> None:
    holds = outcome.admission.holds
    for place, hook, needs_hold in hooks:
        try:
            if place in holds or not needs_hold:
                hook(call, holds.get(place), outcome, txn)
        except Unavailable:
            raise
        except Exception:
            crashed(call, outcome)


def _refuse(_: Call) -> Call:
    raise Refused(unavailable(_CRASHED))


def crashed(call: Call, outcome: Outcome) -> None:
    log.exception("Call %s crashed", call.id)
    outcome.result = None
    if outcome.executed is Executed.NO:
        outcome.error = unavailable(_CRASHED)
    else:
        message = "The gateway failed while making the call."
        outcome.error = Error(Code.GATEWAY_UNAVAILABLE, message, CHECK_FIRST, outcome.executed)
