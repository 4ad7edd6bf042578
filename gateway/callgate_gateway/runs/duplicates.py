"""The records that keep a side effect from happening twice.

A call leaves one before it is sent, and completes or removes it when it ends. One that is never completed, as after a
crash, stands for an unknown outcome.

    key:          a call with an idempotency key
    done:         an irreversible call, within its run's family; and again under its key, if it had one
    rekeyed:      an idempotency key whose call was undone
    unanswered:   the writes, a line each, whose callers have had no definite answer
"""

from typing import Any, Self

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call, id_prefix, new_id
from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.run import Run
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.runs import answers
from callgate_gateway.runs.journal import deadline
from callgate_gateway.store.protocol import Transaction
from callgate_registry.definition import Effect
from callgate_registry.tool import Tool

KEY_SECONDS = 86_400
DONE_SECONDS = 90 * 86_400
_IMPLICIT_SECONDS = 60


class Repeat(Error):
    """The refusal of a repeat, where the answer of the call in `detail` can be fetched."""


class IdempotencyRecord(msgspec.Struct, omit_defaults=True):
    call_id: str
    fingerprint: str
    running_until: float  # Zero once it has ended.
    outcome: str = "interrupted"
    executed: Executed = Executed.UNKNOWN
    said: Any = None
    spellings: tuple[str, ...] = ()
    missed: bool = False  # Its caller was not there for the answer.
    # Of an unanswered write.
    key_digest: str | None = None
    upstream_key: str | None = None
    key_expires: float = 0  # When the service may have forgotten `upstream_key`.
    ended: str = ""  # An id, since ids sort by time.

    @property
    def happened(self) -> bool:
        return self.executed is Executed.YES and self.outcome != Code.TOOL_ERROR

    def is_continued_by(self, call: Call) -> bool:
        """Whether that call brings the answers for which this one ended."""
        round_trip = call.caller.round_trip
        return round_trip is not None and round_trip.follows == self.call_id

    @classmethod
    def running(cls, call: Call, tool: Tool, now: float) -> Self:
        return cls(call.id, call.fingerprint, deadline(tool, now), spellings=call.spellings[1:])

    @classmethod
    def of(cls, call: Call, outcome: Outcome, *, said: bool = True) -> Self:
        if outcome.needs_input:
            return cls(call.id, call.fingerprint, 0, "input_required", spellings=call.spellings[1:])
        label = outcome.error.code if outcome.error else "success"
        words = outcome.result.words() if said and outcome.result else None
        if said and words is None and outcome.result and (location := outcome.result.headers.get("location")):
            words = {"location": location}  # All that a bodiless 201 says.
        # A repeat must not be told to treat it as done.
        executed = Executed.UNKNOWN if outcome.verified and outcome.is_refuted else outcome.executed
        missed = call.caller.misses_answer
        return cls(call.id, call.fingerprint, 0, label, executed, words, call.spellings[1:], missed)


_decoder = msgspec.json.Decoder(IdempotencyRecord)
_encoder = msgspec.json.Encoder()


def did_nothing(outcome: Outcome, tool: Tool) -> bool:
    """A tool can act and then ask for input. Where that cannot be undone, it is taken to have."""
    return outcome.executed is Executed.NO or (outcome.needs_input and tool.effect is not Effect.IRREVERSIBLE)


def load(txn: Transaction, key: str) -> IdempotencyRecord | None:
    return _decoder.decode(stored) if (stored := txn.get(key)) else None


def save(txn: Transaction, key: str, record: IdempotencyRecord, keep_seconds: float) -> None:
    txn.put(key, _encoder.encode(record), keep_seconds + max(0, record.running_until - txn.now))


def restore(txn: Transaction, key: str, call: Call, before: IdempotencyRecord | None, keep_seconds: float) -> None:
    """Takes back the record that this call left, unless another call has left one since."""
    if (current := load(txn, key)) is None or current.call_id == call.id:
        txn.put(key, _encoder.encode(before) if before else None, keep_seconds)


def unanswered_keys(call: Call, root: Run) -> list[str]:
    family = "" if root.id == IMPLICIT_RUN else f"{root.family}\t"
    return [f"unanswered:{family}{fingerprint}" for fingerprint in call.spellings]


def unanswered_seconds(call: Call) -> float:
    return _IMPLICIT_SECONDS if call.run_id == IMPLICIT_RUN else DONE_SECONDS


def unanswered(txn: Transaction, keys: list[str]) -> list[IdempotencyRecord]:
    return list({each.call_id: each for key in keys for each in _decoder.decode_lines(txn.get(key) or b"")}.values())


def change_unanswered(
    txn: Transaction, keys: list[str], dropped: set[str], added: list[IdempotencyRecord], keep_seconds: float
) -> None:
    for key in keys:
        kept = [each for each in _decoder.decode_lines(txn.get(key) or b"") if each.call_id not in dropped] + added
        running_until = max([txn.now, *(each.running_until for each in kept)])
        txn.put(key, _encoder.encode_lines(kept) or None, keep_seconds + running_until - txn.now)


def forget(txn: Transaction, root: Run, call_id: str, spellings: tuple[str, ...], key_digest: str | None) -> None:
    """Removes all the records of a call that has been undone."""
    keys = [f"done:{root.family}\t{fingerprint}" for fingerprint in spellings]
    if key_digest:
        keys += [*(f"{key}\t{key_digest}" for key in keys), f"key:{key_digest}"]
        txn.put(f"rekeyed:{key_digest}", call_id.encode(), KEY_SECONDS)
    for key in keys:
        if (record := load(txn, key)) and record.call_id == call_id:
            txn.delete(key)
    for key in (f"unanswered:{root.family}\t{fingerprint}" for fingerprint in spellings):
        if txn.get(key):
            change_unanswered(txn, [key], {call_id}, [], DONE_SECONDS)


def key_after_undo(txn: Transaction, key_digest: str) -> str | None:
    """A service would answer the key of an undone call with its old success, and do nothing, so it gets another."""
    return f"{undone.decode()}-again" if (undone := txn.get(f"rekeyed:{key_digest}")) else None


def has_new_key(call: Call, earlier: list[IdempotencyRecord]) -> bool:
    return call.key_digest is not None and all(each.key_digest != call.key_digest for each in earlier)


def note_write(txn: Transaction, root: Run, tool: Tool, *, renew: bool = False) -> None:
    if renew or txn.get(f"wrote:{root.id}\t{tool.upstream}") is None:
        txn.put(f"wrote:{root.id}\t{tool.upstream}", b"1", DONE_SECONDS)


def note_read(txn: Transaction, call: Call, root: Run, tool: Tool) -> None:
    """Most runs have not written there, and are spared the entry. Losing it would only ask for another read."""
    if txn.get(f"wrote:{root.id}\t{tool.upstream}"):
        txn.put(f"read:{call.run_id}\t{tool.upstream}", call.id.encode(), DONE_SECONDS, lazy=True)


def note_clearing(txn: Transaction, run_id: str) -> None:
    txn.put(f"read:{run_id}\t", new_id(txn.now).encode(), DONE_SECONDS)


def last_check(txn: Transaction, lineage: list[Run], tool: Tool) -> str:
    """The id of the run's last read of that upstream, or of an operator's clearing of it or a parent."""
    keys = [f"read:{lineage[0].id}\t{tool.upstream}", *(f"read:{run.id}\t" for run in lineage)]
    return max((txn.get(key) or b"").decode() for key in keys)


def in_progress(tool: Tool, call_id: str) -> Error:
    message = f"{tool.name} was not called again: the same call is still running."
    advice = "Wait, then send it again to learn how it ended."
    return Repeat(Code.IN_PROGRESS, message, advice, retryable=True, retry_after=1, detail={"call_id": call_id})


def duplicate_call(call: Call, tool: Tool, earlier: IdempotencyRecord, *, until_read: bool = False) -> Error:
    what = "was already made" if earlier.happened else "was already sent, and its outcome is not known"
    message = f"{tool.name} was not called: an identical call {what}."
    detail = {"call_id": earlier.call_id, "outcome": earlier.outcome, "executed": earlier.executed}
    is_kept = earlier.missed and earlier.call_id > id_prefix(call.started - answers.KEEP_SECONDS)
    kind = Repeat if is_kept else Error
    if call.run_id == IMPLICIT_RUN:
        # Its result is left out: another task's receipt would pass for this one's.
        message += " It named no run, so it may be another task's call and not yours."
        advice = (
            "If you sent it, do not repeat it before you have checked with a tool that reads. If you did not, yours is "
            "not done: send it with a run id of its own, such as X-Run-Id, or with a new idempotency key."
        )
        if until_read:
            advice += " It also goes after a minute."
        return kind(Code.DUPLICATE_CALL, message, advice, detail=detail)
    advice = "Treat it as done, and use its result." if earlier.happened else CHECK_FIRST
    if until_read:
        advice += f" To do it again on purpose, first read from {tool.upstream}, or use a new idempotency key."
    else:
        advice += " To do it again on purpose takes a new idempotency key."
    return kind(Code.DUPLICATE_CALL, message, advice, detail={**detail, "result": earlier.said})
