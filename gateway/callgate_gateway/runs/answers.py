"""What became of a call, kept for a caller who did not stay for the answer.

A call is opened in the transaction that admits it, and given its answer in the one that settles it. One that is open
and whose process shows no sign of life has died with it, and its outcome is unknown.

    call:ID            the record
    call:ID:answer     the answer, apart, so that asking whether there is one costs little
    call:ID:alive      on a shared store, when its process last showed that it is at work on it
    call:ID:cancel     a request to that process
    background:RUN     the run's open calls that may go on in the background
"""

from collections.abc import Container
from typing import Any

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.result import Reply
from callgate_gateway.runs.journal import PendingWrite
from callgate_gateway.store.protocol import Transaction

KEEP_SECONDS = 86_400
# An answer that was sent can still be lost on its way, and its caller then asks soon.
DELIVERED_SECONDS = 600
DELIVERED_BYTES = 256 << 10
# Nobody has given up on a call this quick, and there may be thousands a minute.
QUICK_SECONDS, QUICK_BYTES = 1, 4 << 10
ALIVE_SECONDS = 20


class KeptCall(msgspec.Struct, omit_defaults=True):
    tool: str
    run_id: str
    started: float
    user: str = ""
    ended: float = 0
    # The entries that keep a write from being repeated until its caller has this answer, and how long they last.
    unanswered: list[str] = []
    unanswered_seconds: float = 0


class Answer(msgspec.Struct, omit_defaults=True):
    reply: Reply | None
    error: Error | None
    executed: Executed
    notes: list[str] = []
    masks: list[str] = []  # The digests of those that have been applied.
    preview: Any = None
    answered_by: str | None = None
    needs_input: bool = False


class Listed(msgspec.Struct, array_like=True):
    call_id: str
    tool: str
    started: float
    user: str
    fingerprint: str


_decode_call = msgspec.json.Decoder(KeptCall).decode
_decode_listed = msgspec.json.Decoder(list[Listed]).decode
decode_answer = msgspec.json.Decoder(Answer).decode


def load(txn: Transaction, call_id: str) -> KeptCall | None:
    return _decode_call(stored) if (stored := txn.get(f"call:{call_id}")) else None


def save(txn: Transaction, call_id: str, kept: KeptCall, seconds: float) -> None:
    txn.put(f"call:{call_id}", msgspec.json.encode(kept), seconds)


def load_answer(txn: Transaction, call_id: str) -> bytes | None:
    return txn.get(f"call:{call_id}:answer")


def save_answer(txn: Transaction, call: Call, kept: KeptCall, outcome: Outcome, masks: list[str]) -> None:
    result, is_owed = outcome.result, call.caller.misses_answer or call.caller.may_detach
    most_bytes = QUICK_BYTES if outcome.ended - call.started <= QUICK_SECONDS else DELIVERED_BYTES
    if is_owed or result is None or len(result.data) <= most_bytes:
        preview = outcome.preview and outcome.preview.value
        rest = outcome.notes, masks, preview, outcome.answered_by, outcome.needs_input
        answer = Answer(result.reply if result else None, outcome.error, outcome.executed, *rest)
    else:
        message = f"{kept.tool} ended with `{outcome.label}`. Its answer was sent then, and was too large to keep."
        error = Error(Code.INVALID_OUTPUT, message, "Do not repeat it. Check with a tool that reads.", outcome.executed)
        answer = Answer(None, error, outcome.executed)
    seconds = KEEP_SECONDS if is_owed else DELIVERED_SECONDS
    save(txn, call.id, kept, seconds)
    txn.put(f"call:{call.id}:answer", msgspec.json.encode(answer), seconds + 60)


def is_alive(txn: Transaction, call_id: str, started: float, *, shared: bool, open_here: Container[str]) -> bool:
    """With an embedded store there is one process, so a call that it does not have has died."""
    if call_id in open_here or not shared:
        return call_id in open_here
    return txn.now < _alive_until(txn, call_id, started)


def _alive_until(txn: Transaction, call_id: str, started: float) -> float:
    return float(txn.get(f"call:{call_id}:alive") or started) + ALIVE_SECONDS


def show_life(txn: Transaction, call_ids: list[str]) -> list[str]:
    """Gives those of them that another replica was asked to cancel."""
    for call_id in call_ids:
        txn.put(f"call:{call_id}:alive", b"%f" % txn.now, 3 * ALIVE_SECONDS)
    return [call_id for call_id in call_ids if txn.get(f"call:{call_id}:cancel")]


def ask_to_cancel(txn: Transaction, call_id: str) -> None:
    txn.put(f"call:{call_id}:cancel", b"1", 3 * ALIVE_SECONDS)


def listed(txn: Transaction, run_id: str) -> list[Listed]:
    return _decode_listed(txn.get(f"background:{run_id}") or b"[]")


def save_listed(txn: Transaction, run_id: str, calls: list[Listed]) -> None:
    txn.put(f"background:{run_id}", msgspec.json.encode(calls) if calls else None, KEEP_SECONDS)


def open_calls(txn: Transaction, run_id: str) -> list[PendingWrite]:
    """The run's background calls, reads too, each with the time until which its last sign of life vouches for it."""
    return [
        PendingWrite(started, call_id, tool, None, _alive_until(txn, call_id, started), user)
        for call_id, tool, started, user, _ in map(msgspec.structs.astuple, listed(txn, run_id))
    ]


def how_to_fetch(call_id: str, *, has_gate_wait: bool) -> str:
    if has_gate_wait:
        return f'Call gate_wait with {{"id": "{call_id}"}} to get its answer.'
    return f"GET /v1/calls/{call_id} gives its answer."


def still_open(tool: str, call_id: str, *, has_gate_wait: bool) -> Error:
    advice = f"Do not send it again. {how_to_fetch(call_id, has_gate_wait=has_gate_wait)}"
    return Error(Code.IN_PROGRESS, f"{tool} is still running.", advice, Executed.UNKNOWN, detail={"call_id": call_id})
