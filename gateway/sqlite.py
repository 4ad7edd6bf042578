"""A SQLite file whose writes are committed in groups: one commit for each turn of the event loop."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from pathlib import Path

from gateway.errors import CannotStart, Unavailable

_PAGE_BYTES = 2048  # A commit writes whole pages, and changes only a little in each.
_CHECKPOINT_BYTES = 16 << 20  # A checkpoint syncs twice, on the event loop, so it should be rare.


class NewerFormat(CannotStart):
    pass


def open_database(path: Path, schema: str, version: int, *, exclusive: bool = False) -> sqlite3.Connection:
    """With `exclusive` no other process can even read it, and a commit takes no locks."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    if not path.exists():
        path.touch(mode=0o600)  # SQLite gives its other files the same mode.
    connection = sqlite3.connect(path, isolation_level=None, timeout=5)
    connection.execute(f"PRAGMA locking_mode = {'EXCLUSIVE' if exclusive else 'NORMAL'}")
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
        self._connection = connection
        self._journal = f"{path}-wal"
        self._name = path.name
        self._write = write
        self._ended = ended
        self._waiting: list[tuple[asyncio.Future[None], bool]] = []
        self._unsynced: list[asyncio.Future[None]] = []
        self._syncer: asyncio.Task[None] | None = None
        self.problem: str | None = None

    def commit(self, *, synced: bool = False) -> asyncio.Future[None]:
        """Resolves when all that is pending is written, or raises Unavailable."""
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._flush)
        future = loop.create_future()
        self._waiting.append((future, synced))
        return future

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        try:
            self._connection.execute("BEGIN IMMEDIATE")
            self._write()
            self._connection.execute("COMMIT")
        except Exception as error:
            self.problem = f"{self._name} cannot be written: {error}"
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

    async def _sync(self) -> None:
        while self._unsynced:
            group, self._unsynced = self._unsynced, []
            try:
                await asyncio.to_thread(sync_file, self._journal)
            except OSError as error:
                self.problem = f"{self._name} cannot be synced: {error.strerror}"
                _resolve(group, self.problem)
            else:
                _resolve(group)
        self._syncer = None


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
