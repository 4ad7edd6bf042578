"""Transactions turned into the arguments of transact.lua, and its reply turned back.

An entry is stored as a tag of 16 hex digits that is new at each write, its expiry as a double, and its value.
The script checks a read by the tag alone, so that a long value is not sent back.
"""

import asyncio
import random
import struct
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from math import ceil, inf
from typing import Any, NamedTuple

import msgspec

from callgate_gateway.store.cache import Cache
from callgate_gateway.store.protocol import Bucket, Puts, Spend, T, Transaction

MAX_TRANSACTIONS = 64
MAX_BYTES = 1 << 20  # A batch is closed once it has this much, and a longer entry is not cached.

_HEADER = struct.Struct("!16sd")
_LIMB = 10**9


class CommitStatus(IntEnum):
    CONFLICT = 0
    COMMITTED = 1
    OVERSPENT = 2


_decode_statuses = msgspec.msgpack.Decoder(list[tuple[CommitStatus, list[list[tuple[int, int, int, float]]]]]).decode


class Entry(NamedTuple):
    tag: str
    expires: float
    value: bytes | None


ABSENT = Entry("", inf, None)


class RedisTransaction(Transaction):
    """With how far its shared spends have got. See shared.py."""

    on_trial: bool = False  # It was made a dry run, since they must be reserved first.
    is_reserved: bool = False
    forwarded: "Answer[None] | None" = None


Answer = asyncio.Future[tuple[T, RedisTransaction]]


@dataclass(slots=True)
class Attempt:
    """What one run of a transaction came to. It stands only if the script finds its reads current."""

    txn: RedisTransaction
    outcome: Any = None
    raised: Exception | None = None
    written: dict[str, Entry] | None = None
    status: CommitStatus = CommitStatus.CONFLICT


class Batch:
    def __init__(
        self, prefix: str, process: str, serial: int, cache: Cache[Entry], now: float, previous: "Batch | None"
    ) -> None:
        self._prefix = prefix
        self._id = process, serial
        self._cache = cache
        self._now = now
        # What the last reply corrected, and what this batch's earlier transactions write, so that none conflict.
        self._known: dict[str, Entry] = previous._corrected if previous else {}
        self._corrected: dict[str, Entry] = {}
        self._totals: dict[str, int] = previous._totals if previous else {}  # Of counters that have just refused.
        self.must_wait = False  # Another process has the turn.
        self._places = {f"@receipt:{process}": 1, "@turn": 2}
        self._values: list[bytes] = []
        self._bytes = 0
        self._transactions: list[object] = []
        self.attempts: list[Attempt] = []

    @property
    def full(self) -> bool:
        return len(self.attempts) >= MAX_TRANSACTIONS or self._bytes >= MAX_BYTES

    def add(self, transaction: Callable[[Transaction], Any]) -> None:
        reads: dict[int, str] = {}
        puts: Puts = {}

        def read(key: str) -> bytes | None:
            if key in puts:
                return puts[key][0]
            entry = self._known.get(key) or self._cache.get(self._prefix + key) or ABSENT
            reads[self._place(key)] = entry.tag
            return entry.value if entry.expires > self._now else None

        attempt = Attempt(txn := RedisTransaction(self._now, puts, read))
        try:
            attempt.outcome = transaction(txn)
        except Exception as error:
            attempt.raised, attempt.txn = error, (txn := RedisTransaction(self._now, {}, read))
        self.attempts.append(attempt)
        if txn.shared and not txn.dry_run and any(spend.most is not None for spend in txn.shared.values()):
            txn.on_trial = txn.dry_run = True
        if txn.dry_run:
            txn.puts, txn.appends = {}, []
        spends = [self._spend(_check_only(spend) if txn.dry_run else spend) for spend in txn.spends.values()]
        appends = [
            (self._place(each.key), self._value(each.line + b"\n"), each.keep_lines, _milliseconds(each.ttl_seconds))
            for each in txn.appends
        ]
        logs = [self._place(key) for key in txn.logs]
        self._transactions.append((list(reads.items()), spends, self._puts(attempt) if txn.puts else (), appends, logs))

    def keys(self) -> list[str]:
        return [self._prefix + key for key in self._places]

    def arguments(self, deadline_ms: int, repeated: bool, waiting_since_ms: int | None) -> list[bytes]:
        header = *self._id, deadline_ms, self._now, repeated, waiting_since_ms or False, self._transactions
        return [msgspec.msgpack.encode(header), *self._values]

    def take_reply(self, statuses: bytes, logs: list[list[bytes]], current: list[list[Any]], must_wait: int) -> None:
        totals: dict[str, int] = {}
        for attempt, (status, counters), texts in zip(self.attempts, _decode_statuses(statuses), logs, strict=True):
            attempt.status, txn = status, attempt.txn
            if status is CommitStatus.CONFLICT:
                continue
            self._totals = totals
            txn.overspent = status is CommitStatus.OVERSPENT
            txn.logs.update(zip(list(txn.logs), texts, strict=True))
            for key, buckets in zip(txn.spends, counters, strict=True):
                txn.counters[key] = [Bucket(n, high * _LIMB + low, expires) for n, high, low, expires in buckets]
                if txn.overspent:
                    totals[key] = sum(bucket.amount for bucket in txn.counters[key])
            if attempt.written and not txn.overspent:
                self._remember(attempt.written)
        keys = list(self._places) if current else []
        self._corrected = {keys[place - 1]: _read_entry(stored) for place, stored in current}
        self._remember(self._corrected)
        self.must_wait = bool(must_wait)

    def _would_overspend(self, spend: Spend) -> bool:
        return spend.most is not None and self._totals.get(spend.key, 0) + spend.amount > spend.most

    def _spend(self, spend: Spend) -> object:
        added = spend.bucket, *divmod(spend.amount, _LIMB), spend.expires
        return self._place(spend.key), added, spend.most is not None and divmod(spend.most, _LIMB)

    def _puts(self, attempt: Attempt) -> list[object]:
        puts: list[object] = []
        attempt.written = {}
        for key, (value, ttl_seconds) in attempt.txn.puts.items():
            entry, place = ABSENT, 0
            if value is not None:
                entry = Entry(f"{random.getrandbits(64):016x}", self._now + ttl_seconds if ttl_seconds else inf, value)
                place = self._value(_HEADER.pack(entry.tag.encode(), entry.expires) + value)
            attempt.written[key] = entry
            puts.append((self._place(key), place, _milliseconds(ttl_seconds)))
        # Whatever builds on a refused transaction conflicts, so a spent budget would refuse only one in each batch.
        if not (self._totals and any(map(self._would_overspend, attempt.txn.spends.values()))):
            self._known.update(attempt.written)
        return puts

    def _remember(self, entries: dict[str, Entry]) -> None:
        for key, entry in entries.items():
            if entry.value is None or len(entry.value) > MAX_BYTES:
                self._cache.drop(self._prefix + key)
            else:
                self._cache.set(self._prefix + key, entry, len(entry.value))

    def _place(self, key: str) -> int:
        return self._places.setdefault(key, len(self._places) + 1)

    def _value(self, value: bytes) -> int:
        self._values.append(value)
        self._bytes += len(value)
        return len(self._values) + 1


def _check_only(spend: Spend) -> Spend:
    return Spend(spend.key, spend.bucket, 0, 0, None if spend.most is None else spend.most - spend.amount)


def _read_entry(stored: bytes) -> Entry:
    if not stored:
        return ABSENT
    tag, expires = _HEADER.unpack_from(stored)
    return Entry(tag.decode(), expires, stored[_HEADER.size :])


def _milliseconds(seconds: float) -> int:
    return ceil(min(seconds, 1e11) * 1000)  # Redis refuses an expiry that overflows its clock.
