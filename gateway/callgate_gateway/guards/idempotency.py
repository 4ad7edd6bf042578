"""Giving the repeat of an idempotency key its first answer."""

from collections.abc import Container
from typing import Self

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, Refused
from callgate_gateway.core.outcome import Admission, Outcome, Replay
from callgate_gateway.core.result import Reply, Result
from callgate_gateway.guards.guard import Context, Guard
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.runs import duplicates, journal
from callgate_gateway.runs.duplicates import KEY_SECONDS, IdempotencyRecord
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.tool import Tool

_REPLAYED = "This is the first answer for this idempotency key. The tool was not called again."


class _FirstAnswer(msgspec.Struct):
    call_id: str
    reply: Reply | None
    error: Error | None
    notes: list[str]


_Hold = tuple[str, IdempotencyRecord | None]  # The key, and the record of the round that this call continues.


class IdempotencyKey(Guard):
    tool: Tool
    shared: bool
    open_here: Container[str]

    @classmethod
    def build(cls, context: Context) -> Self:
        return cls(context.tool, context.services.store.shared, context.services.callers)

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> _Hold | None:
        if call.key_digest is None:
            return None
        earlier = duplicates.load(txn, key := f"key:{call.key_digest}")
        asked = earlier if earlier and earlier.is_continued_by(call) else None
        if earlier and not asked:
            if {earlier.fingerprint, *earlier.spellings}.isdisjoint(call.spellings):
                message = f"{self.tool.name} was not called: its idempotency key was already used for a different call."
                raise Refused(Error(Code.IDEMPOTENCY_CONFLICT, message, "Use a new key for each new call."))
            if journal.still_running(earlier, txn.now, shared=self.shared, open_here=self.open_here):
                raise Refused(duplicates.in_progress(self.tool, earlier.call_id))
            if earlier.outcome == "input_required":
                raise Refused(duplicates.duplicate_call(call, self.tool, earlier))
            if first := self._first_answer(txn, key, earlier):
                result = Result.of(first.reply) if first.reply else None
                raise Replay(first.call_id, result, first.error, [*first.notes, _REPLAYED])
        if self.tool.idempotency_header:
            admission.upstream_key = duplicates.key_after_undo(txn, call.key_digest)
        duplicates.save(txn, key, IdempotencyRecord.running(call, self.tool, txn.now), KEY_SECONDS)
        return key, asked

    def settle(self, call: Call, hold: _Hold, outcome: Outcome, txn: Transaction) -> None:
        (key, asked), failed_read = hold, self.tool.effect is Effect.READ and outcome.executed is not Executed.YES
        if failed_read or duplicates.did_nothing(outcome, self.tool):
            duplicates.restore(txn, key, call, asked, KEY_SECONDS)
            return
        duplicates.save(txn, key, IdempotencyRecord.of(call, outcome, said=False), KEY_SECONDS)
        first = _FirstAnswer(call.id, outcome.result.reply if outcome.result else None, outcome.error, outcome.notes)
        txn.put(f"answer:{key}", msgspec.json.encode(first), KEY_SECONDS)

    def _first_answer(self, txn: Transaction, key: str, earlier: IdempotencyRecord) -> _FirstAnswer | None:
        if stored := None if earlier.running_until else txn.get(f"answer:{key}"):
            first = msgspec.json.decode(stored, type=_FirstAnswer)
            if first.error and first.error.retryable:
                first.error.retryable, first.error.retry_after = False, None
                first.error.next_step = "This key will always get this answer. To try again, use a new one."
            return first
        if self.tool.effect is Effect.READ:
            return None
        message = (
            f"{self.tool.name} was sent earlier with this idempotency key, and the gateway stopped before it answered."
        )
        if self.shared and isinstance(self.tool.route, McpRoute):  # Only the replica that asked knows that it waits.
            message += " Or another replica still holds it open, while a person answers its question."
        error = Error(Code.UPSTREAM_FAILED, message, CHECK_FIRST, Executed.UNKNOWN)
        return _FirstAnswer(earlier.call_id, None, error, [])
