"""A SQLite file whose writes are committed in groups: one commit for each turn of the event loop.

The library is apsw's own. A system's may be older than 3.51.3, and corrupt a database whose checkpoint races a commit.
Never open these files with `sqlite3` as well: two libraries in one process release each other's locks.
"""

import asyncio
import errno
import os
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

import apsw

from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_gateway.core.locks import folder_locked

_PAGE_BYTES = 2048  # A commit writes whole pages, and changes only a little in each.
_FULL_GROUP = 32
_CHECKPOINT_COMMITS = 1000
_CHECKPOINT_BYTES = 32 << 20  # Past this, SQLite checkpoints by itself, on the event loop.
_OPENING_SECONDS = 5
_BUSY_SECONDS = 0.5
_RETRY_SECONDS = 1

_Waiter = tuple[asyncio.Future[None], bool, Callable[[], Awaitable[None]] | None]


class NewerFormat(CannotStart):
    pass


def connect(path: Path, *, busy_seconds: float, writable: bool = True) -> apsw.Connection:
    """To a file that exists."""
    connection = apsw.Connection(str(path), apsw.SQLITE_OPEN_READWRITE if writable else apsw.SQLITE_OPEN_READONLY)
    connection.set_busy_timeout(round(busy_seconds * 1000))
    return connection


def open_database(path: Path, schema: str, version: int) -> apsw.Connection:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with folder_locked(path.parent):  # Two processes that turn on WAL at once fail, whatever their timeout.
        if not path.exists():
            path.touch(mode=0o600)  # SQLite gives its other files the same mode.
        # Closing the only connection empties the write-ahead log, which a process that died may have failed to sync.
        with closing(connect(path, busy_seconds=_OPENING_SECONDS)) as first:
            if check_format(first, path, version) == 0:
                _sync_folders_above(path.parent)
                first.pragma("page_size", _PAGE_BYTES)
                first.pragma("journal_mode", "WAL")
                first.execute(f"BEGIN IMMEDIATE; {schema}; PRAGMA user_version = {version}; COMMIT")
        connection = connect(path, busy_seconds=_OPENING_SECONDS)
        check_format(connection, path, version)  # From its first read on, the log exists and stays the same file.
    # A commit now survives the process. `GroupCommit` syncs, off the event loop, when it must survive the machine.
    connection.pragma("synchronous", "NORMAL")
    connection.set_busy_timeout(round(_BUSY_SECONDS * 1000))
    connection.wal_autocheckpoint(_CHECKPOINT_BYTES // _PAGE_BYTES)
    return connection


def check_format(connection: apsw.Connection, path: Path, version: int) -> int:
    found: int = connection.pragma("user_version")
    if found > version:
        raise NewerFormat(f"{path} has format {found}, from a later Callgate; this one reads format {version}")
    return found


class GroupCommit:
    def __init__(
        self, connection: apsw.Connection, path: Path, write: Callable[[], None], ended: Callable[[bool], None]
    ):
        """`write` runs inside each transaction, and `ended` is told whether it was committed."""
        self._loop = asyncio.get_running_loop()
        self._connection = connection
        self._path = path
        self._write = write
        self._ended = ended
        self._waiting: list[_Waiter] = []
        self._unsynced: list[_Waiter] = []
        self._syncer: asyncio.Task[None] | None = None
        # Kept open, since Linux reports a failed write-back to the descriptors that were open at the time.
        self._log_descriptor = os.open(f"{path}-wal", os.O_RDONLY)
        self._sync_problem: str | None = None
        self._sync_retry: asyncio.TimerHandle | None = None
        self._commits = 0
        self._closed = False
        self._checkpointer: asyncio.Task[None] | None = None
        self.problem: str | None = None

    def commit(
        self, *, synced: bool = False, undo: Callable[[], Awaitable[None]] | None = None
    ) -> asyncio.Future[None]:
        """Resolves when all that is pending is written, or raises Unavailable.

        `undo` runs first if it was committed but could not be synced.
        """
        if not self._waiting:
            self._loop.call_soon(self._gather, 1)
        future = self._loop.create_future()
        self._waiting.append((future, synced, undo))
        return future

    async def close(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.commit(synced=True)
            for task in (self._syncer, self._checkpointer):
                if task:
                    await task
            if not (self._waiting or self._syncer or self._checkpointer):  # Others may have committed meanwhile.
                break
        self._closed = True
        if self._sync_retry:
            self._sync_retry.cancel()
        self._connection.close()
        os.close(self._log_descriptor)

    def _gather(self, known: int) -> None:
        """A commit costs little more for many than for one, so it waits for as long as each turn brings others."""
        if known < len(self._waiting) < _FULL_GROUP:
            self._loop.call_soon(self._gather, len(self._waiting))
        else:
            self._flush()

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        if self._closed:
            _resolve(waiting, f"{self._path.name} is closed")
            return
        try:
            self._connection.execute("BEGIN IMMEDIATE")
            self._write()
            self._connection.execute("COMMIT")
        except Exception as error:
            self.problem = f"{self._path.name} cannot be written: {error}"
            self._ended(False)
            _resolve(waiting, self.problem)
            if self._connection.in_transaction:
                self._connection.execute("ROLLBACK")
            return
        self.problem = self._sync_problem
        self._ended(True)
        for waiter in waiting:
            if waiter[1]:
                self._unsynced.append(waiter)
            elif not waiter[0].done():
                waiter[0].set_result(None)
        if self._unsynced and self._syncer is None:
            self._syncer = asyncio.create_task(self._sync())
        self._commits += 1
        if self._commits >= _CHECKPOINT_COMMITS and self._checkpointer is None:
            self._checkpointer = asyncio.create_task(self._checkpoint())

    async def _checkpoint(self) -> None:
        """Threads do most of it while commits go on. The journal starts again only once the rest is done here."""
        with suppress(apsw.Error):  # Nothing is lost, and a commit will report the cause.
            for _ in range(2):
                await asyncio.to_thread(_checkpoint_apart, self._path, apsw.SQLITE_CHECKPOINT_PASSIVE)
            self._connection.wal_checkpoint()
        self._commits, self._checkpointer = 0, None

    async def _sync(self) -> None:
        while True:
            group, self._unsynced = self._unsynced, []
            try:
                if self._sync_problem:
                    # A failed sync may leave a hole that no later one fills, and recovery stops at the first hole.
                    await asyncio.to_thread(_checkpoint_apart, self._path, apsw.SQLITE_CHECKPOINT_TRUNCATE)
                await asyncio.to_thread(os.fsync, self._log_descriptor)
            except (OSError, apsw.Error) as error:
                self.problem = self._sync_problem = f"{self._path.name} cannot be synced: {error}"
                # Unready, it may get no more calls that would try again.
                self._sync_retry = self._sync_retry or self._loop.call_later(_RETRY_SECONDS, self._sync_again)
                await asyncio.gather(*(undo() for _, _, undo in group if undo), return_exceptions=True)
            else:
                if self.problem == self._sync_problem:
                    self.problem = None
                self._sync_problem = None
            _resolve(group, self._sync_problem)
            if not self._unsynced:
                break
        self._syncer = None

    def _sync_again(self) -> None:
        self._sync_retry = None
        self._syncer = self._syncer or asyncio.create_task(self._sync())


def _checkpoint_apart(path: Path, mode: int) -> None:
    with closing(connect(path, busy_seconds=_BUSY_SECONDS)) as connection:
        connection.pragma("user_version")  # Until it has read, it does not know that there is a log.
        connection.wal_checkpoint(mode=mode)


def _sync_folders_above(folder: Path) -> None:
    """Any may be as new as the folder, and a name is not on disk until the folder that holds it is synced."""
    for parent in folder.resolve().parents:
        try:
            if os.access(parent, os.R_OK | os.W_OK):  # The gateway made nothing in the others.
                sync_file(parent)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems have no such operation.
                raise


def sync_file(path: Path) -> None:
    """Not for a database itself, whose locks closing it would release. SQLite holds none on its write-ahead log."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _resolve(waiters: list[_Waiter], problem: str | None = None) -> None:
    for future, _, _ in waiters:
        if future.done():
            continue
        if problem:
            future.set_exception(Unavailable(problem))
        else:
            future.set_result(None)
