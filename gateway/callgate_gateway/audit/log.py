"""Writing the audit log.

Each process appends to a chain of its own, in which every record's hash covers the one before. An intent that cannot
be written fails its call. An outcome that cannot be written is kept and tried again, since its call has happened.
"""

import asyncio
import logging
import os
from collections.abc import Awaitable
from contextlib import suppress
from hashlib import sha256
from itertools import count
from pathlib import Path

import msgspec

from callgate_gateway.audit.records import FORMAT, SCHEMA, CallRecord, EventRecord, as_interrupted, decode_call
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.locks import try_lock
from callgate_gateway.store.sqlite import GroupCommit, open_database

log = logging.getLogger("callgate")

FILE_NAME = "audit.db"
NO_SLOT = -1  # No process takes up a chain with this slot.
UNSETTLED_INTENTS = """
SELECT body FROM records AS intent WHERE chain = ? AND seq > ? AND kind = 'intent'
AND NOT EXISTS (SELECT 1 FROM records WHERE kind = 'call' AND id = intent.id) ORDER BY seq
"""
_MAX_KEPT_REFUSALS = 1000
_RETRY_SECONDS = 1
_MARK_EVERY = 256


def lock_path(folder: Path, slot: int) -> Path:
    return folder / f"audit-{slot}.lock"


def link(previous_hash: str, body: bytes) -> str:
    return sha256(previous_hash.encode() + body).hexdigest()


class AuditLog:
    def __init__(self, folder: Path) -> None:
        self._db = open_database(folder / FILE_NAME, SCHEMA, FORMAT)
        self._commits = GroupCommit(self._db, folder / FILE_NAME, self._write, self._ended)
        slot, self._lock = next((n, lock) for n in count() if (lock := try_lock(lock_path(folder, n))) is not None)
        query = "SELECT chain, settled_through, pruned_through, pruned_hash FROM chains WHERE slot = ?"
        row = self._db.execute(query, (slot,)).fetchone()
        if row is None:
            row = (name := os.urandom(6).hex()), 0, 0, name
            self._db.execute("INSERT INTO chains VALUES (?, ?, 0, 0, ?)", (name, slot, name))
        self.chain: str = row[0]
        self._marked: int = row[1]
        query = "SELECT seq, hash FROM records WHERE chain = ? ORDER BY seq DESC LIMIT 1"
        self._head: tuple[int, str] = self._db.execute(query, (self.chain,)).fetchone() or row[2:]
        self._next_head = self._head
        # What the last process left in flight may or may not have run.
        lost = self._db.execute(UNSETTLED_INTENTS, (self.chain, self._marked))
        interrupted = [as_interrupted(decode_call(body)) for (body,) in lost]
        self._pending: list[CallRecord | EventRecord] = list(interrupted)
        self._in_flight = {record.call_id: self._marked for record in interrupted}  # To a seq before its intent's.
        self._retry: asyncio.Task[None] | None = None
        self._mark_every = _MARK_EVERY

    async def start(self) -> None:
        await self._commits.commit()

    def begin(self, record: CallRecord | EventRecord, *, synced: bool) -> Awaitable[None]:
        """For what must not happen unless it is recorded. Raises Unavailable."""
        self._pending.append(record)
        return self._commits.commit(synced=synced)

    async def end(self, record: CallRecord | EventRecord) -> None:
        self._pending.append(record)
        with suppress(Unavailable):
            await self._commits.commit()

    @property
    def problem(self) -> str | None:
        return self._commits.problem

    async def close(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._mark_every = 1
        await self._commits.close()
        os.close(self._lock)

    def _write(self) -> None:
        seq, digest = self._head
        rows = []
        for record in self._pending:
            try:
                body = msgspec.json.encode(record)
            except (ValueError, TypeError, RecursionError):
                body = _encode_in_part(record)
            seq, digest = seq + 1, link(digest, body)
            rows.append((self.chain, seq, *record.columns(), body.decode(), digest))
        self._db.executemany("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._next_head = seq, digest
        # Every intent up to this mark has its outcome, so readers look for calls in flight only after it.
        settled = next(iter(self._in_flight.values()), self._head[0])
        if settled >= self._marked + self._mark_every:
            self._db.execute("UPDATE chains SET settled_through = ? WHERE chain = ?", (settled, self.chain))
            self._marked = settled

    def _ended(self, committed: bool) -> None:
        written, self._pending = self._pending, []
        if committed:
            for record in written:
                if isinstance(record, CallRecord) and record.kind == "intent":
                    self._in_flight[record.call_id] = self._head[0]
                elif isinstance(record, CallRecord):
                    self._in_flight.pop(record.call_id, None)
            self._head = self._next_head
            return
        for record in written:
            happened = isinstance(record, EventRecord) or record.call_id in self._in_flight
            if record.kind != "intent" and (happened or len(self._pending) < _MAX_KEPT_REFUSALS):
                self._pending.append(record)
        if self._retry is None:
            log.error("Calls are being refused: %s", self.problem)
            self._retry = asyncio.create_task(self._write_when_possible())

    async def _write_when_possible(self) -> None:
        while self.problem:
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(Unavailable):
                await self._commits.commit()
        log.warning("The audit log can be written again")
        self._retry = None


def record_alone(folder: Path, event: EventRecord) -> None:
    """For a command, which has no log open. Raises Unavailable."""

    async def write() -> None:
        audit = AuditLog(folder)
        try:
            await audit.begin(event, synced=True)
        finally:
            await audit.close()

    asyncio.run(write())


def _encode_in_part(record: CallRecord | EventRecord) -> bytes:
    """One record that cannot be encoded must not stop the log, and with it every call."""
    log.exception("Part of an audit record could not be stored")
    lost = {"unstorable": True}
    if isinstance(record, EventRecord):
        return msgspec.json.encode(msgspec.structs.replace(record, detail=lost))
    return msgspec.json.encode(msgspec.structs.replace(record, arguments=lost, result=lost, error=None, notes=[]))
