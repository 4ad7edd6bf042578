"""The writes of a run and its children, numbered in the order in which they were admitted.

    undo:ROOT                 how many there are, and the rollback that is under way
    undo:FAMILY\tN            one write's entry, which holds none of its values
    undo:FAMILY\tN\tvalues    its arguments, snapshot and result, encrypted

An entry's state changes before each request leaves, and again when its outcome is known:

    ADMITTED -> SENT -> DONE -> UNDOING -> UNDONE
                                UNDOING -> DONE      the undo call did nothing
    ADMITTED or SENT -> VOID                         the write did nothing

So one that stays SENT or UNDOING, as after a crash, is in doubt.
"""

from enum import StrEnum
from typing import Any

import msgspec
from msgspec import UNSET, Struct, field

from callgate_gateway.core.call import id_prefix
from callgate_gateway.core.run import KEEP_SECONDS, Run
from callgate_gateway.runs import duplicates, journal, record
from callgate_gateway.runs.undo_keys import UndoKeys
from callgate_gateway.store.protocol import Transaction


class State(StrEnum):
    ADMITTED = "admitted"
    SENT = "sent"
    DONE = "done"
    VOID = "void"
    UNDOING = "undoing"
    UNDONE = "undone"


class Running(Struct):
    call_id: str = ""  # It tells which process began the work.
    running_until: float = 0  # Zero once that has ended.


class Lease(Running):
    """A rollback's hold on a family. It is renewed while the rollback runs, so that a crash frees it."""

    run_id: str = ""


class Head(Struct, omit_defaults=True):
    family: str
    length: int = 0
    lease: Lease | None = None


class Entry(Struct, omit_defaults=True):
    number: int
    call_id: str
    time: float
    tool: str
    runs: list[str]  # Its run, then that one's parent, and so on.
    state: State
    running_until: float  # Zero once it has ended.
    ended: float = 0
    user: str = ""
    has_undo: bool = False
    verified: str | None = None
    held_before: bool = False  # Its check was true before it was sent, or that is not known.
    resends: int = 0  # The entry in doubt whose key it went under, so that the service did one write for both.
    first_of: list[str] = []  # The names that it added to `run.succeeded`.
    # What would take it for a duplicate.
    spellings: tuple[str, ...] = ()
    key_digest: str | None = None
    # Of its undo.
    undo_key: str = ""
    undo_held_before: bool = False  # What would show its effect was already so when it was sent.
    undo_call: Running = field(default_factory=Running)


class Values(Struct):
    """What a write's `verify` and `undo` may read, and who made it."""

    args: dict[str, Any]
    roles: tuple[str, ...]
    claims_json: bytes
    before: Any = UNSET
    written: Any = UNSET


_decode_head = msgspec.json.Decoder(Head).decode
_decode_entry = msgspec.json.Decoder(Entry).decode


def head_of(txn: Transaction, root: Run) -> Head:
    head = _decode_head(stored) if (stored := txn.get(f"undo:{root.id}")) else None
    return head if head and head.family == root.family else Head(root.family)


def save_head(txn: Transaction, root: Run, head: Head) -> None:
    txn.put(f"undo:{root.id}", msgspec.json.encode(head), KEEP_SECONDS)


def load(txn: Transaction, root: Run, number: int) -> Entry | None:
    return _decode_entry(stored) if (stored := txn.get(_key(root, number))) else None


def save(txn: Transaction, root: Run, entry: Entry) -> None:
    txn.put(_key(root, entry.number), msgspec.json.encode(entry), _seconds_left(txn, entry))
    if entry.has_undo and entry.state in (State.VOID, State.UNDONE):
        txn.delete(_values_key(root, entry.number))


def load_values(txn: Transaction, root: Run, number: int, keys: UndoKeys) -> Values | None:
    return _unsealed(txn, _values_key(root, number), keys)


def save_values(txn: Transaction, root: Run, entry: Entry, values: Values, keys: UndoKeys) -> None:
    name = _values_key(root, entry.number)
    txn.put(name, keys.seal(msgspec.json.encode(values), name), _seconds_left(txn, entry))


def load_restored(txn: Transaction, root: Run, record: str, keys: UndoKeys) -> Values | None:
    """Of the write to that record that was last undone: its snapshot, and as `written` the result of its undo."""
    return _unsealed(txn, f"undo:{root.family}\trestored\t{record}", keys)


def save_restored(txn: Transaction, root: Run, record: str, values: Values, keys: UndoKeys) -> None:
    name = f"undo:{root.family}\trestored\t{record}"
    txn.put(name, keys.seal(msgspec.json.encode(values), name), KEEP_SECONDS)


def is_past_keeping(call_id: str, now: float) -> bool:
    return call_id < id_prefix(now - KEEP_SECONDS)


def forget(txn: Transaction, root: Run, entry: Entry) -> None:
    """Leaves its run as if the write had not been made, so that it may be made again."""
    duplicates.forget(txn, root, entry.call_id, entry.spellings, entry.key_digest)
    journal.forget_write(txn, entry.runs[0], entry.call_id)
    record.remove_successes(txn, entry.runs[0], entry.first_of)


def _unsealed(txn: Transaction, name: str, keys: UndoKeys) -> Values | None:
    plain = keys.open(sealed, name) if (sealed := txn.get(name)) else None
    return msgspec.json.decode(plain, type=Values) if plain else None


def _key(root: Run, number: int) -> str:
    return f"undo:{root.family}\t{number}"


def _values_key(root: Run, number: int) -> str:
    return f"{_key(root, number)}\tvalues"


def _seconds_left(txn: Transaction, entry: Entry) -> float:
    """Entries expire in order, however late they were changed."""
    return max(1, entry.time + KEEP_SECONDS - txn.now)
