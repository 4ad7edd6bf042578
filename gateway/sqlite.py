"""A SQLite file whose writes are committed in groups: one commit for each turn of the event loop."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from gateway.errors import CannotStart, Unavailable
from gateway.locks import folder_locked

_PAGE_BYTES = 2048  # A commit writes whole pages, and changes only a little in each.
_FULL_GROUP = 32
_CHECKPOINT_COMMITS = 1000
_CHECKPOINT_BYTES = 32 << 20  # Past this, SQLite checkpoints by itself, on the event loop.


class NewerFormat(CannotStart):
    pass


def open_database(path: Path, schema: str, version: int) -> sqlite3.Connection:
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its other files the same mode.
    connection = sqlite3.connect(path, isolation_level=None, timeout=5)
    with folder_locked(path.parent):  # Two processes that turn on WAL at once fail, whatever their timeout.
        if check_format(connection, path, version) == 0:
            connection.execute(f"PRAGMA page_size = {_PAGE_BYTES}")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
    # A commit now survives the process. `GroupCommit` syncs, off the event loop, when it must survive the machine.
    connection.execute("PRAGMA synchronous = NORMAL")
    connection.execute("PRAGMA busy_timeout = 500")
    connection.execute(f"PRAGMA wal_autocheckpoint = {_CHECKPOINT_BYTES // _PAGE_BYTES}")
    return connection


def check_format(connection: sqlite3.Connection, path: Path, version: int) -> int:
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > version:
        raise NewerFormat(f"{path} has format {found}, from a later Callgate; this one reads format {version}")
    return found


class GroupCommit:
    def __init__(
        self, connection: sqlite3.Connection, path: Path, write: Callable[[], None], ended: Callable[[bool], None]
    ):
        """`write` runs inside each transaction, and `ended` is told whether it was committed."""
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._path = path
        self._write = write
        self._ended = ended
        self._waiting: list[tuple[asyncio.Future[None], bool]] = []
        self._unsynced: list[asyncio.Future[None]] = []
        self._syncer: asyncio.Task[None] | None = None
        self._commits = 0
        self._checkpointer: asyncio.Task[None] | None = None
        self.problem: str | None = None

    def commit(self, *, synced: bool = False) -> asyncio.Future[None]:
        """Resolves when all that is pending is written, or raises Unavailable."""
        if not self._waiting:
            self._loop.call_soon(self._gather, 1)
        future = self._loop.create_future()
        self._waiting.append((future, synced))
        return future

    async def close(self) -> None:
        with suppress(Unavailable):
            await self.commit(synced=True)
        if self._checkpointer:
            await self._checkpointer
        self._connection.close()

    def _gather(self, known: int) -> None:
        """A commit costs little more for many than for one, so it waits for as long as each turn brings others."""
        if known < len(self._waiting) < _FULL_GROUP:
            self._loop.call_soon(self._gather, len(self._waiting))
        else:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            self._connection.execute("BEGIN IMMEDIATE")
            self._write()
            self._connection.execute("COMMIT")
        except Exception as error:
            self.problem = f"{self._path.name} cannot be written: {error}"
            self._ended(False)
            _resolve([future for future, _ in waiting], self.problem)
            self._connection.rollback()
            return
        self.problem = None
        self._ended(True)
        _resolve([future for future, synced in waiting if not synced])
        self._unsynced += [future for future, synced in waiting if synced]
        if self._unsynced and self._syncer is None:
            self._syncer = asyncio.create_task(self._sync())
        self._commits += 1
        if self._commits >= _CHECKPOINT_COMMITS and self._checkpointer is None:
            self._checkpointer = asyncio.create_task(self._checkpoint())

    async def _checkpoint(self) -> None:
        """Threads do most of it while commits go on. The journal starts again only once the rest is done here."""
        with suppress(sqlite3.Error):  # Nothing is lost, and a commit will report the cause.
            for _ in range(2):
                await asyncio.to_thread(_checkpoint_apart, self._path)
            self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        self._commits, self._checkpointer = 0, None

    async def _sync(self) -> None:
        while self._unsynced:
            group, self._unsynced = self._unsynced, []
            try:
                await asyncio.to_thread(sync_file, f"{self._path}-wal")
            except OSError as error:
                self.problem = f"{self._path.name} cannot be synced: {error.strerror}"
                _resolve(group, self.problem)
            else:
                _resolve(group)
        self._syncer = None


def _checkpoint_apart(path: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")


def sync_file(path: str) -> None:
    # SQLite holds no lock on its write-ahead log, so closing it here cannot release one.
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _resolve(futures: list[asyncio.Future[None]], problem: str | None = None) -> None:
    for future in futures:
        if future.done():
            continue
        if problem:
            future.set_exception(Unavailable(problem))
        else:
            future.set_result(None)
