"""The store of a single process: SQLite, with what is in use kept in memory.

A plan runs without yielding to the event loop, and one process holds the folder's lock, so each is atomic.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from pathlib import Path
from typing import Any

import apsw
import msgspec

from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_gateway.core.locks import try_lock
from callgate_gateway.store.cache import Cache
from callgate_gateway.store.protocol import Append, Bucket, Spend, T, Transaction
from callgate_gateway.store.sqlite import GroupCommit, open_database

FORMAT = 1

# A log is a ring of rows, so that an append writes one line however long the log is.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, value BLOB NOT NULL, expires REAL NOT NULL);
CREATE TABLE IF NOT EXISTS lines (
    key TEXT, slot INTEGER, number INTEGER NOT NULL, line BLOB NOT NULL, expires REAL NOT NULL, PRIMARY KEY (key, slot)
) WITHOUT ROWID
"""
# An update leaves the index of keys alone, which REPLACE would not.
_PUT = "INSERT INTO entries VALUES (?1, ?2, ?3) ON CONFLICT (key) DO UPDATE SET value = ?2, expires = ?3"
_CACHE_BYTES = 4 << 20
_SWEEP_SECONDS = 1
_SWEEP_ROWS = 500

_decode_buckets = msgspec.json.Decoder(list[Bucket]).decode


class _Entry(msgspec.Struct, frozen=True, gc=False):
    value: bytes | None
    expires: float


class _Log(msgspec.Struct, frozen=True, gc=False):
    text: bytes
    written: int
    expires: float


_ABSENT = _Entry(None, inf)


class EmbeddedStore:
    shared = False

    def __init__(self, folder: Path, clock: Clock) -> None:
        lock = try_lock(folder / "state.lock")
        if lock is None:
            raise CannotStart(f"another gateway is using {folder}; to run several, set `store` to a Redis")
        self._lock = lock
        self._clock = clock
        self._db = open_database(folder / "state.db", _SCHEMA, FORMAT)
        self._commits = GroupCommit(self._db, folder / "state.db", self._write, self._ended)
        self._entries: Cache[_Entry] = Cache(_CACHE_BYTES)
        self._logs: Cache[_Log] = Cache(_CACHE_BYTES)
        self._new_entries: dict[str, _Entry] = {}
        self._new_logs: dict[str, _Log] = {}
        self._new_lines: list[tuple[str, int, int, bytes, float]] = []
        self._swept_to = {"entries": "", "lines": ""}
        self._swept_at = 0.0

    async def transact(
        self,
        scope: str,
        plan: Callable[[Transaction], T],
        *,
        durable: bool = False,
        wait: bool = True,
        insist: bool = False,
        undo: Callable[[Transaction, T], None] | None = None,
    ) -> tuple[T, Transaction]:
        now, prefix = self._clock.now(), scope + "\n"
        txn = Transaction(lambda key: self._entry(prefix + key, now).value)
        try:
            outcome = plan(txn)
            for key in txn.logs:
                txn.logs[key] = self._log(prefix + key, now).text
            logs = [self._log(prefix + append.key, now) for append in txn.appends]
            for spend in txn.spends.values():
                buckets = txn.counters[spend.key] = self._buckets(prefix + spend.key, now)
                if spend.most is not None and sum(bucket.amount for bucket in buckets) + spend.amount > spend.most:
                    txn.overspent = True
        except apsw.Error as error:
            raise Unavailable(f"state.db cannot be read: {error}") from error
        if txn.overspent:
            return outcome, txn
        spends = [spend for key, spend in txn.spends.items() if spend.amount or (spend.expires and txn.counters[key])]
        for spend in spends:
            self._new_entries[prefix + spend.key] = _after_spending(txn.counters[spend.key], spend)
        for key, (value, ttl_seconds) in txn.puts.items():
            self._new_entries[prefix + key] = _Entry(value, now + ttl_seconds if ttl_seconds else inf)
        for log, append in zip(logs, txn.appends, strict=True):
            self._append(prefix + append.key, log, append, now)
        if txn.puts or txn.appends or spends:
            undoing = partial(self._undo, scope, undo, outcome) if durable and undo else None
            txn.storing = self._commits.commit(synced=durable, undo=undoing)
            if wait:
                await txn.storing
        return outcome, txn

    async def problem(self) -> str | None:
        if self._commits.problem:
            with suppress(Unavailable):
                await self.transact("", lambda txn: txn.put("probe", os.urandom(8), 1))
        return self._commits.problem

    async def close(self) -> None:
        await self._commits.close()
        os.close(self._lock)

    async def _undo(self, scope: str, undo: Callable[[Transaction, T], None], outcome: T) -> None:
        await self.transact(scope, lambda txn: undo(txn, outcome))

    def _entry(self, key: str, now: float) -> _Entry:
        entry = self._new_entries.get(key) or self._entries.get(key)
        if entry is None:
            row = self._db.execute("SELECT value, expires FROM entries WHERE key = ?", (key,)).fetchone()
            entry = _Entry(*row) if row else _ABSENT
            self._entries.set(key, entry, len(entry.value or b""))
        return entry if entry.expires > now else _ABSENT

    def _buckets(self, key: str, now: float) -> list[Bucket]:
        stored = self._entry(key, now).value
        return [bucket for bucket in _decode_buckets(stored) if bucket.expires > now] if stored else []

    def _log(self, key: str, now: float) -> _Log:
        log = self._new_logs.get(key) or self._logs.get(key)
        if log is None:
            query = "SELECT number, line, expires FROM lines WHERE key = ? ORDER BY number"
            rows: list[Any] = self._db.execute(query, (key,)).fetchall()
            text = b"".join(line + b"\n" for _, line, expires in rows if expires > now)
            log = _Log(text, rows[-1][0] + 1, rows[-1][2]) if rows else _Log(b"", 0, inf)
            self._logs.set(key, log, len(text))
        return log if log.expires > now else _Log(b"", log.written, inf)

    def _append(self, key: str, log: _Log, append: Append, now: float) -> None:
        log = self._new_logs.get(key, log)
        text = log.text
        if log.written >= append.keep_lines and text.count(b"\n") >= append.keep_lines:
            text = text[text.index(b"\n") + 1 :]
        expires = now + append.ttl_seconds
        self._new_logs[key] = _Log(text + append.line + b"\n", log.written + 1, expires)
        self._new_lines.append((key, log.written % append.keep_lines, log.written, append.line, expires))

    def _write(self) -> None:
        for key, entry in self._new_entries.items():
            if entry.value is None:
                self._db.execute("DELETE FROM entries WHERE key = ?", (key,))
            else:
                self._db.execute(_PUT, (key, entry.value, entry.expires))
        if self._new_lines:
            self._db.executemany("REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", self._new_lines)
        now = self._clock.now()
        if abs(now - self._swept_at) > _SWEEP_SECONDS:
            self._swept_at = now
            self._sweep(now)

    def _ended(self, committed: bool) -> None:
        if committed:
            for key, entry in self._new_entries.items():
                self._entries.set(key, entry, len(entry.value or b""))
            for key, log in self._new_logs.items():
                self._logs.set(key, log, len(log.text))
        self._new_entries, self._new_logs, self._new_lines = {}, {}, []

    def _sweep(self, now: float) -> None:
        """Deletes what has expired in the next stretch of keys. An index on expiry would slow every write."""
        for table, start in self._swept_to.items():
            query = f"SELECT key FROM {table} WHERE key > ? ORDER BY key LIMIT 1 OFFSET {_SWEEP_ROWS}"
            end = self._db.execute(query, (start,)).fetchone()
            query = f"DELETE FROM {table} WHERE key > ? AND key <= ? AND expires <= ?"
            self._db.execute(query, (start, end[0] if end else "\U0010ffff", now))
            self._swept_to[table] = end[0] if end else ""


def _after_spending(buckets: list[Bucket], spend: Spend) -> _Entry:
    kept, amount, expires, last = [], spend.amount, spend.expires, spend.expires
    for bucket in buckets:
        last = max(last, bucket.expires)
        if bucket.number == spend.bucket:
            amount, expires = amount + bucket.amount, max(expires, bucket.expires)
        else:
            kept.append(bucket)
    return _Entry(msgspec.json.encode([*kept, Bucket(spend.bucket, max(0, amount), expires)]), last)
