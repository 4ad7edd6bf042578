"""Keeping a write whose outcome the agent does not know from being sent again blindly.

A write leaves a mark before it is sent, and removes it once its caller has a definite answer. While a mark stands, the
same call in that run's family goes under the first one's key if the tool takes keys. Otherwise it is refused, until the
run has read from that upstream, the agent sends a new key, or an operator clears the run.

Identical writes may be in flight together, so an entry holds a mark for each, a line apiece.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN, Call, id_prefix, new_id, process_of
from callgate_gateway.core.errors import Code, Executed, Refused
from callgate_gateway.core.result import HttpReply
from callgate_gateway.guards.duplicates import DONE_SECONDS, KEY_SECONDS, IdempotencyRecord, duplicate_call, in_progress
from callgate_gateway.runs.journal import still_running
from callgate_gateway.runs.record import Run
from callgate_gateway.store.protocol import Transaction
from callgate_registry.tool import Tool

IMPLICIT_SECONDS = 60
_EVERY_UPSTREAM = ""
# A service gives these before it looks up the key, or while it is still at work on the first request with it.
_SILENT_ON_THE_FIRST = (401, 403, 407, 409, 423, 425)

_decode_marks = msgspec.json.Decoder(IdempotencyRecord).decode_lines
_encode_marks = msgspec.json.Encoder().encode_lines


class RunningElsewhere(Refused):
    """Another replica has the same write in flight. It may be about to end, or that replica may have died."""


@dataclass(slots=True)
class PendingWrite:
    keys: list[str]
    keep_seconds: float
    upstream_key: str | None  # For the tool's `idempotency_header`.
    key_expires: float
    is_resend: bool = False
    replaces: set[str] = field(default_factory=set)  # Calls whose marks go once this one is sent.


def check(
    txn: Transaction, call: Call, tool: Tool, lineage: list[Run], now: float, ours: Mapping[str, Call], *, shared: bool
) -> PendingWrite:
    """Raises Refused. `ours` has the calls that this process has in flight."""
    root, named = lineage[-1], call.run_id != IMPLICIT_RUN
    write = PendingWrite(
        _keys(call, root),
        DONE_SECONDS if named else IMPLICIT_SECONDS,
        (call.key_digest or call.id) if tool.idempotency_header else None,
        call.started + KEY_SECONDS,
    )
    if named and txn.get(wrote := f"wrote:{root.id}\t{tool.upstream}") is None:
        txn.put(wrote, b"1", DONE_SECONDS)
    marks = _marks(txn, write.keys)
    has_new_key = _has_new_key(call, marks)
    for mark in marks:
        if still_running(mark.call_id, mark.running_until, now, shared=shared):
            if not has_new_key:
                _check_running(call, tool, mark, ours.get(mark.call_id))
        elif has_new_key or _has_expired(mark, now - write.keep_seconds):
            write.replaces.add(mark.call_id)
        elif write.upstream_key and mark.upstream_key and now < mark.key_expires:
            if not write.is_resend:
                write.upstream_key, write.key_expires, write.is_resend = mark.upstream_key, mark.key_expires, True
            if mark.upstream_key == write.upstream_key:
                write.replaces.add(mark.call_id)
        elif named and _was_checked(txn, mark, tool, lineage, shared=shared):
            write.replaces.add(mark.call_id)
        else:
            raise Refused(duplicate_call(call, tool, mark, pending_write=True))
    return write


def repeated_by(
    txn: Transaction, call: Call, tool: Tool, root: Run, now: float, *, shared: bool
) -> IdempotencyRecord | None:
    """The write that an irreversible call repeats, from before its tool was given that effect. Raises Refused."""
    marks = _marks(txn, _keys(call, root))
    if not marks or _has_new_key(call, marks):
        return None
    if any(still_running(mark.call_id, mark.running_until, now, shared=shared) for mark in marks):
        raise Refused(in_progress(tool))
    return marks[-1]


def mark(txn: Transaction, write: PendingWrite, call: Call, running_until: float, now: float) -> None:
    running = _with_keys(IdempotencyRecord(call.id, call.fingerprint, running_until), write, call)
    for key in write.keys:
        _save(txn, key, [*_load(txn, key), running], write.keep_seconds, now)


def settle(txn: Transaction, write: PendingWrite, call: Call, now: float, *, unused: bool) -> None:
    dropped = {call.id} if unused else {call.id, *write.replaces}
    left = []
    if not unused and _leaves_doubt(write, call):
        ended = IdempotencyRecord.of(call, call.result.words() if call.result else None)
        ended.ended = new_id(now)
        left.append(_with_keys(ended, write, call))
    for key in write.keys:
        kept = [mark for mark in _load(txn, key) if mark.call_id not in dropped]
        _save(txn, key, kept + left, write.keep_seconds, now)


def note_read(txn: Transaction, call: Call, tool: Tool) -> None:
    """Most runs have not written there, and are spared the entry."""
    if txn.get(f"wrote:{call.lineage[-1]}\t{tool.upstream}"):
        txn.put(_read_key(call.run_id, tool.upstream), call.id.encode(), DONE_SECONDS)


def clear(txn: Transaction, run_id: str, now: float) -> None:
    txn.put(_read_key(run_id, _EVERY_UPSTREAM), new_id(now).encode(), DONE_SECONDS)


def _with_keys(mark: IdempotencyRecord, write: PendingWrite, call: Call) -> IdempotencyRecord:
    mark.key_digest, mark.upstream_key, mark.key_expires = call.key_digest, write.upstream_key, write.key_expires
    return mark


def _check_running(call: Call, tool: Tool, mark: IdempotencyRecord, first: Call | None) -> None:
    if call.door == "proxy":  # SDKs resend on their own, whether or not the first request is still open.
        raise Refused(duplicate_call(call, tool, mark, pending_write=True))
    if first is None:
        raise RunningElsewhere(in_progress(tool))
    # While the first one's caller still waits, this is no retry of it, but a second piece of work.
    if first.abandoned:
        raise Refused(in_progress(tool))


def _leaves_doubt(write: PendingWrite, call: Call) -> bool:
    if call.executed is Executed.UNKNOWN:
        return True
    if call.error is None or call.error.code is not Code.TOOL_ERROR:
        return call.abandoned
    reply = call.result and call.result.reply
    return write.is_resend and isinstance(reply, HttpReply) and reply.status in _SILENT_ON_THE_FIRST


def _has_expired(mark: IdempotencyRecord, before: float) -> bool:
    return mark.running_until < before if mark.running_until else "" < mark.ended < id_prefix(before)


def _was_checked(txn: Transaction, mark: IdempotencyRecord, tool: Tool, lineage: list[Run], *, shared: bool) -> bool:
    """Whether a read began, or an operator cleared the run, after the write had ended. Ids sort by time."""
    keys = [_read_key(lineage[0].id, tool.upstream), *(_read_key(run.id, _EVERY_UPSTREAM) for run in lineage)]
    latest = max((txn.get(key) or b"").decode() for key in keys)
    if mark.ended:
        return latest > mark.ended
    # It died with its process: by its deadline, or on an embedded store before any other process began.
    if shared or process_of(latest) == process_of(mark.call_id):
        return latest > id_prefix(mark.running_until)
    return latest > mark.call_id


def _has_new_key(call: Call, marks: list[IdempotencyRecord]) -> bool:
    return call.key_digest is not None and all(mark.key_digest != call.key_digest for mark in marks)


def _keys(call: Call, root: Run) -> list[str]:
    run = "" if root.id == IMPLICIT_RUN else f"{root.id}\t{root.created}\t"
    return [f"unanswered:{run}{fingerprint}" for fingerprint in call.spellings]


def _marks(txn: Transaction, keys: list[str]) -> list[IdempotencyRecord]:
    return list({mark.call_id: mark for key in keys for mark in _load(txn, key)}.values())


def _read_key(run_id: str, upstream: str) -> str:
    return f"read:{run_id}\t{upstream}"


def _load(txn: Transaction, key: str) -> list[IdempotencyRecord]:
    return _decode_marks(txn.get(key) or b"")


def _save(txn: Transaction, key: str, marks: list[IdempotencyRecord], keep_seconds: float, now: float) -> None:
    if marks:
        txn.put(key, _encode_marks(marks), keep_seconds + max(0, *(mark.running_until - now for mark in marks)))
    else:
        txn.delete(key)
