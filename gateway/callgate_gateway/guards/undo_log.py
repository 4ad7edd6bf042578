"""Entering each write of a named run in its undo log, with what reverses it, before it is sent."""

from typing import Self

from msgspec import UNSET
from msgspec.structs import replace

from callgate_gateway.core.call import IMPLICIT_RUN, Call
from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.policy.tool_steps import Known, reads
from callgate_gateway.resilience.error_messages import may_have_happened
from callgate_gateway.runs import duplicates, journal, record, undo_log
from callgate_gateway.runs.undo_keys import UndoKeys
from callgate_gateway.runs.undo_log import Entry, State, Values
from callgate_gateway.store.protocol import Store, Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool


class UndoLog(Guard):
    tool: Tool
    store: Store

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool = context.tool
        applies = tool.effect is not Effect.READ and tool.route and not tool.undo
        return cls(tool, context.services.store) if applies else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> Entry | None:
        if call.run_id == IMPLICIT_RUN:  # Many tasks may share it, so it cannot be rolled back.
            return None
        root, runs = admission.lineage[-1], [run.id for run in admission.lineage]
        head = undo_log.head_of(txn, root)
        if (lease := head.lease) and lease.run_id in runs:
            if journal.still_running(lease, txn.now, shared=self.store.shared):
                message = f"{self.tool.name} was not called: its run is being rolled back."
                advice = "Wait, then check where the task stands before you write again."
                raise Refused(Error(Code.IN_PROGRESS, message, advice, retryable=True, retry_after=1))
            head.lease = None  # If its rollback has only stalled, it must not go on beneath this write.
        head.length += 1
        # One with an `undo` is not sent until its values are stored.
        state, until = State.ADMITTED if self.tool.undo else State.SENT, journal.deadline(self.tool, txn.now)
        entry = Entry(head.length, call.id, txn.now, self.tool.name, runs, state, until, user=call.user)
        if self.tool.undo:
            entry.has_undo, entry.spellings, entry.key_digest = True, call.spellings, call.key_digest
            entry.first_of = [name for name in self.tool.names if not record.has_succeeded(txn, call.run_id, name)]
        if admission.upstream_key:
            entry.resends = int(txn.get(name := _sent_under(root, admission)) or 0)
            txn.put(name, b"%d" % (entry.resends or entry.number), duplicates.KEY_SECONDS)
        undo_log.save_head(txn, root, head)
        undo_log.save(txn, root, entry)
        return entry

    def settle(self, call: Call, hold: Entry, outcome: Outcome, txn: Transaction) -> None:
        root = outcome.admission.lineage[-1]
        entry = undo_log.load(txn, root, hold.number)
        if entry is None or entry.state not in (State.ADMITTED, State.SENT):
            return  # It outlasted its deadline, and a rollback has dealt with it.
        entry.running_until, entry.ended, entry.verified = 0, txn.now, outcome.verified
        entry.state = self._state_after(outcome)
        first = undo_log.load(txn, root, entry.resends) if entry.resends else None
        first = first if first and first.state is State.SENT else None
        if first and entry.state is State.SENT:
            entry.state = State.VOID  # The two are one write, and one doubt.
        if entry.state is State.DONE:
            self._complete(call, entry, first, outcome, txn)
            if first:
                undo_log.save(txn, root, replace(first, state=State.VOID))
        is_settled = entry.state is State.DONE or (entry.state is State.VOID and first is None)
        if outcome.admission.upstream_key and is_settled:
            txn.delete(_sent_under(root, outcome.admission))
        undo_log.save(txn, root, entry)

    def _state_after(self, outcome: Outcome) -> State:
        error = outcome.error
        if duplicates.did_nothing(outcome, self.tool):
            return State.VOID
        if outcome.needs_input or may_have_happened(outcome, error):
            return State.SENT
        return State.VOID if outcome.rejected or (error and error.code is Code.TOOL_ERROR) else State.DONE

    def _complete(self, call: Call, entry: Entry, first: Entry | None, outcome: Outcome, txn: Transaction) -> None:
        """There is nothing to keep of a write that cannot be undone."""


class UndoValues(UndoLog):
    """In place of `UndoLog`, for a tool that has an `undo`."""

    keys: UndoKeys
    keeps_written: bool

    @classmethod
    def build(cls, context: Context) -> Self | None:
        tool, services = context.tool, context.services
        if tool.undo is None:
            return None
        keys = UndoKeys(context.deployment, context.agent.name, services.local_key, shared=services.store.shared)
        return cls(tool, services.store, keys, reads(tool.undo, "written") or reads(tool.verify, "written"))

    async def before_send(self, call: Call, outcome: Outcome) -> None:
        if call.run_id == IMPLICIT_RUN:
            return
        root = outcome.admission.lineage[-1]
        number = next(hold.number for hold in outcome.admission.holds.values() if isinstance(hold, Entry))

        def body(txn: Transaction) -> None:
            entry = undo_log.load(txn, root, number)
            if entry is None or entry.state is not State.ADMITTED:
                message = f"{self.tool.name} was not called: its run was rolled back meanwhile."
                raise Refused(Error(Code.HALTED, message, "Check where the task stands before you write again."))
            entry.held_before = outcome.held_before is not False
            entry.state, entry.running_until = State.SENT, journal.deadline(self.tool, txn.now)
            undo_log.save(txn, root, entry)
            undo_log.save_values(txn, root, entry, self._values(call, outcome), self.keys)

        await self.store.transact(call.agent.name, body, sync=True)

    def _complete(self, call: Call, entry: Entry, first: Entry | None, outcome: Outcome, txn: Transaction) -> None:
        if not (first or self.keeps_written):
            return
        root, values = outcome.admission.lineage[-1], self._values(call, outcome)
        values.written = outcome.written if self.keeps_written else UNSET
        # Unless its check shows that this one made the change, its snapshot may already hold the first one's.
        if first and outcome.verified != "passed" and (old := undo_log.load_values(txn, root, first.number, self.keys)):
            values.before = old.before
        undo_log.save_values(txn, root, entry, values, self.keys)

    def _values(self, call: Call, outcome: Outcome) -> Values:
        known = Known.of(self.tool, call, outcome)
        return Values(known.args, call.agent.roles, call.agent.claims_json, known.before)


def _sent_under(root: Run, admission: Admission) -> str:
    return f"undo:{root.family}\tkey\t{admission.upstream_key}"
