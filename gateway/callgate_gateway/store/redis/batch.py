"""Plans turned into the arguments of transact.lua, and its reply turned back.

An entry is stored as a tag of 16 hex digits that is new at each write, its expiry as a double, and its value.
The script checks a read by the tag alone, so that a long value is not sent back.
"""

import random
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import ceil, inf
from typing import Any, NamedTuple

import msgspec

from callgate_gateway.store.cache import Cache
from callgate_gateway.store.protocol import Bucket, Spend, Transaction

MAX_TRANSACTIONS = 64
MAX_BYTES = 1 << 20  # A batch is closed once it has this much, and a longer entry is not kept as a guess.

_HEADER = struct.Struct("!16sd")
_LIMB = 10**9


class Verdict(IntEnum):
    AGAIN = 0
    DONE = 1
    OVERSPENT = 2


_decode_verdicts = msgspec.msgpack.Decoder(list[tuple[Verdict, list[list[tuple[int, int, int, float]]]]]).decode


class Entry(NamedTuple):
    tag: str
    expires: float
    value: bytes | None


ABSENT = Entry("", inf, None)


@dataclass(slots=True)
class Draft:
    """What one run of a plan came to. It stands only if the script finds its reads current."""

    txn: Transaction
    outcome: Any = None
    raised: Exception | None = None
    written: dict[str, Entry] | None = None
    verdict: Verdict = Verdict.AGAIN


class Batch:
    def __init__(self, prefix: str, process: str, guesses: Cache[Entry], learned: dict[str, Entry], now: float) -> None:
        self._prefix = prefix
        self._guesses = guesses
        self._now = now
        self._known = learned  # And what earlier plans of this batch write, so that they do not conflict.
        self._places = {f"@receipt:{process}": 1, "@turn": 2}
        self._values: list[bytes] = []
        self._bytes = 0
        self._transactions: list[object] = []
        self.drafts: list[Draft] = []

    @property
    def full(self) -> bool:
        return len(self.drafts) >= MAX_TRANSACTIONS or self._bytes >= MAX_BYTES

    def add(self, plan: Callable[[Transaction], Any]) -> None:
        reads: dict[int, str] = {}

        def read(key: str) -> bytes | None:
            entry = self._known.get(key) or self._guesses.get(self._prefix + key) or ABSENT
            reads[self._place(key)] = entry.tag
            return entry.value if entry.expires > self._now else None

        draft = Draft(txn := Transaction(read))
        try:
            draft.outcome = plan(txn)
        except Exception as error:
            draft.raised, draft.txn = error, (txn := Transaction(read))
        self.drafts.append(draft)
        spends = [self._spend(spend) for spend in txn.spends.values()]
        appends = [
            (self._place(each.key), self._value(each.line + b"\n"), each.keep_lines, _milliseconds(each.ttl_seconds))
            for each in txn.appends
        ]
        logs = [self._place(key) for key in txn.logs]
        self._transactions.append((list(reads.items()), spends, self._puts(draft) if txn.puts else (), appends, logs))

    def keys(self) -> list[str]:
        return [self._prefix + key for key in self._places]

    def arguments(self, process: str, serial: int, deadline_ms: int, repeated: bool, wants_turn: bool) -> list[bytes]:
        header = process, serial, deadline_ms, self._now, repeated, wants_turn, self._transactions
        return [msgspec.msgpack.encode(header), *self._values]

    def take_reply(self, verdicts: bytes, logs: list[list[bytes]], current: list[list[Any]]) -> dict[str, Entry]:
        """Fills in the drafts. Returns the entries that were guessed wrong, as they are now."""
        for draft, (verdict, counters), texts in zip(self.drafts, _decode_verdicts(verdicts), logs, strict=True):
            draft.verdict, txn = verdict, draft.txn
            if verdict is Verdict.AGAIN:
                continue
            txn.overspent = verdict is Verdict.OVERSPENT
            txn.logs = dict(zip(txn.logs, texts, strict=True))
            for key, buckets in zip(txn.spends, counters, strict=True):
                txn.counters[key] = [Bucket(n, high * _LIMB + low, expires) for n, high, low, expires in buckets]
            if draft.written and verdict is Verdict.DONE:
                self._remember(draft.written)
        keys = list(self._places) if current else []
        learned = {keys[place - 1]: _read_entry(stored) for place, stored in current}
        self._remember(learned)
        return learned

    def _spend(self, spend: Spend) -> object:
        added = spend.bucket, *divmod(spend.amount, _LIMB), spend.expires
        return self._place(spend.key), added, spend.most is not None and divmod(spend.most, _LIMB)

    def _puts(self, draft: Draft) -> list[object]:
        puts: list[object] = []
        draft.written = {}
        for key, (value, ttl_seconds) in draft.txn.puts.items():
            entry, place = ABSENT, 0
            if value is not None:
                entry = Entry(f"{random.getrandbits(64):016x}", self._now + ttl_seconds if ttl_seconds else inf, value)
                place = self._value(_HEADER.pack(entry.tag.encode(), entry.expires) + value)
            self._known[key] = draft.written[key] = entry
            puts.append((self._place(key), place, _milliseconds(ttl_seconds)))
        return puts

    def _remember(self, entries: dict[str, Entry]) -> None:
        for key, entry in entries.items():
            if entry.value is None or len(entry.value) > MAX_BYTES:
                self._guesses.drop(self._prefix + key)
            else:
                self._guesses.set(self._prefix + key, entry, len(entry.value))

    def _place(self, key: str) -> int:
        return self._places.setdefault(key, len(self._places) + 1)

    def _value(self, value: bytes) -> int:
        self._values.append(value)
        self._bytes += len(value)
        return len(self._values) + 1


def _read_entry(stored: bytes) -> Entry:
    if not stored:
        return ABSENT
    tag, expires = _HEADER.unpack_from(stored)
    return Entry(tag.decode(), expires, stored[_HEADER.size :])


def _milliseconds(seconds: float) -> int:
    return ceil(min(seconds, 1e11) * 1000)  # Redis refuses an expiry that overflows its clock.
