"""Keeping a write whose outcome the agent does not know from being sent again blindly.

A write leaves a record before it is sent, and removes it once its caller has a definite answer. While one stands, the
same call in that run's family goes under the first one's key if the tool takes keys. Otherwise it is refused, until the
run has read from that upstream, the agent sends a new key, or an operator clears the run.
"""

from collections.abc import Mapping
from typing import Self

import msgspec
from msgspec.structs import replace

from callgate_gateway.core.call import IMPLICIT_RUN, Call, Caller, id_prefix, new_id, process_of
from callgate_gateway.core.errors import Code, Executed, Refused, Wait
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.runs import duplicates, journal
from callgate_gateway.runs.duplicates import KEY_SECONDS, IdempotencyRecord
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

# A service gives these before it looks up the key, or while it is still at work on the first request with it.
_SILENT_ON_THE_FIRST = (401, 403, 407, 409, 423, 425)


class _Write(msgspec.Struct):
    keys: list[str]
    keep_seconds: float
    record: IdempotencyRecord
    is_resend: bool = False
    replaces: set[str] = set()  # Calls whose records go once this one is sent.


class UnknownWrites(Guard):
    tool: Tool
    callers: Mapping[str, Caller]
    shared: bool

    @classmethod
    def build(cls, context: Context) -> Self | None:
        applies = context.tool.effect is Effect.WRITE and context.tool.route
        return cls(context.tool, context.services.callers, context.services.store.shared) if applies else None

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> _Write:
        root, named = admission.lineage[-1], call.run_id != IMPLICIT_RUN
        own = IdempotencyRecord.running(call, self.tool, txn.now)
        own.key_digest, own.key_expires = call.key_digest, call.started + KEY_SECONDS
        if self.tool.idempotency_header:
            own.upstream_key = admission.upstream_key or call.key_digest or call.id
        write = _Write(duplicates.unanswered_keys(call, root), duplicates.unanswered_seconds(call), own)
        standing = duplicates.unanswered(txn, write.keys)
        has_new_key = duplicates.has_new_key(call, standing)
        for earlier in standing:
            if journal.still_running(earlier, txn.now, shared=self.shared, open_here=self.callers):
                if not has_new_key:
                    self._check_running(call, earlier)
            elif has_new_key or _has_expired(earlier, txn.now - write.keep_seconds):
                write.replaces.add(earlier.call_id)
            elif own.upstream_key and earlier.upstream_key and txn.now < earlier.key_expires:
                if not write.is_resend:
                    own.upstream_key, own.key_expires, write.is_resend = earlier.upstream_key, earlier.key_expires, True
                if earlier.upstream_key == own.upstream_key:
                    write.replaces.add(earlier.call_id)
            elif named and self._was_checked(earlier, duplicates.last_check(txn, admission.lineage, self.tool)):
                write.replaces.add(earlier.call_id)
            else:
                raise Refused(duplicates.duplicate_call(call, self.tool, earlier, until_read=True))
        if named:
            duplicates.note_write(txn, root, self.tool)
        admission.upstream_key, admission.is_resend = own.upstream_key, write.is_resend
        duplicates.change_unanswered(txn, write.keys, set(), [own], write.keep_seconds)
        return write

    def settle(self, call: Call, write: _Write, outcome: Outcome, txn: Transaction) -> None:
        dropped, left, own = {call.id}, [], write.record
        if not outcome.unused:
            dropped |= write.replaces
            if _leaves_doubt(call, write, outcome):
                keys = {name: getattr(own, name) for name in ("key_digest", "upstream_key", "key_expires")}
                left.append(replace(IdempotencyRecord.of(call, outcome), ended=new_id(txn.now), **keys))
                if call.run_id != IMPLICIT_RUN:
                    duplicates.note_write(txn, outcome.admission.lineage[-1], self.tool, renew=True)
        duplicates.change_unanswered(txn, write.keys, dropped, left, write.keep_seconds)

    def _check_running(self, call: Call, earlier: IdempotencyRecord) -> None:
        if call.api.resends:
            raise Refused(duplicates.duplicate_call(call, self.tool, earlier, until_read=True))
        if (caller := self.callers.get(earlier.call_id)) is None:
            # It is on another replica: about to end, or dead.
            raise Wait(duplicates.in_progress(self.tool, earlier.call_id))
        # While the first one's caller still waits, this is no retry of it, but a second piece of work.
        if caller.misses_answer:
            raise Refused(duplicates.in_progress(self.tool, earlier.call_id))

    def _was_checked(self, earlier: IdempotencyRecord, check_id: str) -> bool:
        """Whether that check began after the write had ended. Ids sort by time."""
        if earlier.ended:
            return check_id > earlier.ended
        # It died with its process: by its deadline, or on an embedded store before any other process began.
        if self.shared or process_of(check_id) == process_of(earlier.call_id):
            return check_id > id_prefix(earlier.running_until)
        return check_id > earlier.call_id


def _leaves_doubt(call: Call, write: _Write, outcome: Outcome) -> bool:
    if outcome.executed is Executed.UNKNOWN:
        return True
    if outcome.error is None or outcome.error.code is not Code.TOOL_ERROR:
        return call.caller.misses_answer
    return write.is_resend and outcome.result is not None and outcome.result.status in _SILENT_ON_THE_FIRST


def _has_expired(earlier: IdempotencyRecord, before: float) -> bool:
    return earlier.running_until < before if earlier.running_until else "" < earlier.ended < id_prefix(before)
