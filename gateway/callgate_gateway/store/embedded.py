"""The store of a single process: SQLite, with what is in use kept in memory.

A transaction runs without yielding to the event loop, and one process holds the folder's lock, so each is atomic.
"""

import asyncio
import os
from collections import deque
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
from callgate_gateway.store.protocol import GLOBAL, Body, Bucket, Confirm, Puts, T, Ticket, Transaction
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
_CACHE_BYTES = 8 << 20
_OVERHEAD_BYTES = 200  # What Python spends on an entry beside its content.
_LAZY_SECONDS = 0.2
_SWEEP_SECONDS = 1
_SWEEP_ROWS = 500

_Entry = tuple[bytes | None, float]  # A value and its expiry.
_ABSENT: _Entry = None, inf

_decode_buckets = msgspec.json.Decoder(list[Bucket]).decode


class _Log(msgspec.Struct):
    lines: deque[bytes]
    written: int
    expires: float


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
        self._entries: dict[str, _Entry] = {}
        self._logs: dict[str, _Log] = {}
        self._cached_bytes = 0  # At most: what is replaced is not taken off.
        self._new_entries: dict[str, _Entry] = {}
        self._new_lines: list[tuple[str, int, int, bytes, float]] = []
        self._lazy: asyncio.TimerHandle | None = None
        self._lines_are_due = False
        self._swept_to = {"entries": "", "lines": ""}
        self._swept_at = 0.0

    async def begin(self, scope: str, admit: Body[T], confirm: Confirm[T], *, sync: bool) -> Ticket:
        txn, admitted = self._run(scope, admit)
        record_intent = confirm(txn, admitted)  # Before anything is written, so a refusal has nothing to undo.
        undo = partial(self.transact, scope, txn.undo) if txn.undo else None
        stored = self._commits.commit(synced=sync, undo=undo) if self._apply(scope, txn) else None
        recorded = record_intent()
        try:
            if stored:
                await stored
        except Unavailable:
            await asyncio.gather(recorded, return_exceptions=True)
            raise
        try:
            await recorded
        except Unavailable:
            if undo:
                await undo()
            raise
        return Ticket(scope)

    async def transact(self, scope: str, body: Body[T], *, sync: bool = False) -> T:
        txn, outcome = self._run(scope, body)
        if self._apply(scope, txn):
            await self._commits.commit(synced=sync)
        return outcome

    finish = transact

    async def problem(self) -> str | None:
        if self._commits.problem:
            with suppress(Unavailable):
                await self.transact("", lambda txn: txn.put("probe", os.urandom(8), 1))
        return self._commits.problem

    async def partial_outage(self) -> None:
        return None

    async def close(self) -> None:
        if self._lazy:
            self._lazy.cancel()
        self._lines_are_due = True
        await self._commits.close()
        os.close(self._lock)

    def _run(self, scope: str, body: Body[T]) -> tuple[Transaction, T]:
        now, prefix = self._clock.now(), scope + "\n"
        puts: Puts = {}
        txn = Transaction(now, puts, partial(self._read, prefix, now, puts))
        outcome = body(txn)
        for key in txn.logs:
            log = self._logs.get(prefix + key) or self._load_log(prefix + key, now)
            txn.logs[key] = b"".join(log.lines) if log.expires > now else b""
        for append in txn.appends:
            if prefix + append.key not in self._logs:
                self._load_log(prefix + append.key, now)
        for key, spend in txn.spends.items():
            buckets, total = txn.counters.setdefault(key, []), spend.amount
            for bucket in _decode_buckets(txn.get(key) or b"[]"):
                if bucket.expires > now:
                    buckets.append(bucket)
                    total += bucket.amount
            txn.overspent |= spend.most is not None and total > spend.most
        if txn.shared:
            found, _ = self._run(GLOBAL, lambda shared: shared.spends.update(txn.shared))
            txn.counters |= found.counters
            txn.overspent |= found.overspent
        return txn, outcome

    def _apply(self, scope: str, txn: Transaction) -> bool:
        """Whether it needs a commit now."""
        if txn.overspent or txn.dry_run:
            return False
        now, prefix, urgent = txn.now, scope + "\n", txn.urgent
        if txn.shared:
            urgent |= self._apply(GLOBAL, Transaction(now, {}, txn.get, spends=txn.shared, counters=txn.counters))
        for key, spend in txn.spends.items():
            if spend.amount or (spend.expires and txn.counters[key]):
                kept, amount, expires, last = [], spend.amount, spend.expires, spend.expires
                for bucket in txn.counters[key]:
                    last = max(last, bucket.expires)
                    if bucket.number == spend.bucket:
                        amount, expires = amount + bucket.amount, max(expires, bucket.expires)
                    else:
                        kept.append(bucket)
                kept.append(Bucket(spend.bucket, max(0, amount), expires))
                self._new_entries[prefix + key] = msgspec.json.encode(kept), last
                urgent |= spend.amount != 0
        for key, (value, ttl_seconds) in txn.puts.items():
            self._new_entries[prefix + key] = value, now + ttl_seconds if ttl_seconds else inf
        for append in txn.appends:
            log = self._logs[key := prefix + append.key]
            if log.expires <= now:
                log.lines.clear()
            elif len(log.lines) >= append.keep_lines:
                log.lines.popleft()
            log.lines.append(append.line + b"\n")
            log.expires = now + append.ttl_seconds
            self._new_lines.append((key, log.written % append.keep_lines, log.written, append.line, log.expires))
            log.written += 1
        if self._lazy is None and (txn.appends or (self._new_entries and not urgent)):
            self._lazy = asyncio.get_running_loop().call_later(_LAZY_SECONDS, self._commit_the_rest)
        return urgent

    def _commit_the_rest(self) -> None:
        self._lazy, self._lines_are_due = None, True
        self._commits.commit().cancel()  # Nobody waits for it.

    def _read(self, prefix: str, now: float, puts: Puts, key: str) -> bytes | None:
        if key in puts:
            return puts[key][0]
        key = prefix + key
        entry = self._new_entries.get(key) or self._entries.get(key)
        if entry is None:
            rows = self._select("SELECT value, expires FROM entries WHERE key = ?", key)
            entry = self._entries[key] = rows[0] if rows else _ABSENT
            self._cached_bytes += len(entry[0] or b"") + _OVERHEAD_BYTES
            if self._cached_bytes > _CACHE_BYTES and self._lazy is None:
                self._lazy = asyncio.get_running_loop().call_later(0, self._commit_the_rest)
        return entry[0] if entry[1] > now else None

    def _load_log(self, key: str, now: float) -> _Log:
        rows = self._select("SELECT number, line, expires FROM lines WHERE key = ? ORDER BY number", key)
        lines = deque(line + b"\n" for _, line, expires in rows if expires > now)
        log = self._logs[key] = _Log(lines, rows[-1][0] + 1, rows[-1][2]) if rows else _Log(lines, 0, inf)
        self._cached_bytes += sum(map(len, lines)) + _OVERHEAD_BYTES * (5 + len(lines))
        return log

    def _select(self, query: str, key: str) -> list[Any]:
        try:
            return self._db.execute(query, (key,)).fetchall()
        except apsw.Error as error:
            raise Unavailable(f"state.db cannot be read: {error}") from error

    def _write(self) -> None:
        puts, deletes = [], []
        for key, (value, expires) in self._new_entries.items():
            if value is None:
                deletes.append((key,))
            else:
                puts.append((key, value, expires))
        self._db.executemany(_PUT, puts)
        if deletes:
            self._db.executemany("DELETE FROM entries WHERE key = ?", deletes)
        if self._lines_are_due:
            self._db.executemany("REPLACE INTO lines VALUES (?, ?, ?, ?, ?)", self._new_lines)
        now = self._clock.now()
        if abs(now - self._swept_at) > _SWEEP_SECONDS:
            self._swept_at = now
            self._sweep(now)

    def _ended(self, committed: bool) -> None:
        if committed:
            self._entries |= self._new_entries
            for value, _ in self._new_entries.values():
                self._cached_bytes += len(value or b"") + _OVERHEAD_BYTES
        self._new_entries = {}
        if self._lines_are_due:
            self._cached_bytes += _OVERHEAD_BYTES * len(self._new_lines)
            self._new_lines, self._lines_are_due = [], False
        # Reading back what is in use costs less than keeping track of it. Until they are written, lines must stay.
        if self._cached_bytes > _CACHE_BYTES:
            unwritten = {line[0] for line in self._new_lines}
            self._entries, self._logs, self._cached_bytes = {}, {key: self._logs[key] for key in unwritten}, 0

    def _sweep(self, now: float) -> None:
        """Deletes what has expired in the next stretch of keys. An index on expiry would slow every write."""
        for table, start in self._swept_to.items():
            query = f"SELECT key FROM {table} WHERE key > ? ORDER BY key LIMIT 1 OFFSET {_SWEEP_ROWS}"
            end = self._db.execute(query, (start,)).fetchone()
            query = f"DELETE FROM {table} WHERE key > ? AND key <= ? AND expires <= ?"
            self._db.execute(query, (start, end[0] if end else "\U0010ffff", now))
            self._swept_to[table] = end[0] if end else ""
