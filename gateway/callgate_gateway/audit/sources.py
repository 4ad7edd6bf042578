"""Where a log is read from: a replica's own file, or the fleet's database. Both take the same SQL."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import apsw
import apsw.ext
import msgspec

from callgate_gateway.audit.log import FILE_NAME, lock_path
from callgate_gateway.audit.records import FORMAT, PRUNED_COPY
from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_gateway.core.locks import folder_locked, is_locked
from callgate_gateway.store.sqlite import check_format, connect

if TYPE_CHECKING:
    from callgate_gateway.audit.postgres import Database

_INDEX_FILE = "index-{}.db"
_BUSY_SECONDS = 30


class Source(Protocol):
    dialect: str  # "sqlite" or "postgres".
    patience: float  # How many seconds a reader waits for an index to catch up.
    pruned_alone: str  # The action of a prune that leaves the other kind of source as it is.

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]: ...

    def bulk(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        """As `query`, for many rows of text and numbers, without competing with calls for the GIL at each row."""

    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        """In one statement, for the same reason."""

    def create(self, schema: str) -> None: ...

    def has_table(self, name: str) -> bool: ...

    def transaction(self) -> AbstractContextManager[None]: ...

    def snapshot(self) -> AbstractContextManager[None]:
        """The reads inside it see one moment."""

    def has_index(self, name: str) -> bool:
        """Whether it may have been begun. Unlike `with_index`, this makes nothing."""

    def with_index(self, name: str) -> "Source":
        """Sees the log and that index's tables. It is closed with this one."""

    def index_turn(self, name: str) -> AbstractContextManager[bool]:
        """On what `with_index` gave: a transaction, and whether it is the one that may now write that index."""

    def is_written(self, chain: str, slot: int) -> bool:
        """Whether a living process is writing that chain."""

    def close(self) -> None: ...


class LocalFile:
    dialect = "sqlite"
    patience = inf
    pruned_alone = PRUNED_COPY

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        path = folder / FILE_NAME
        if not path.exists():
            raise Unavailable(f"there is no audit log in {folder}; it is made when the gateway first starts")
        self._folder = folder
        self._indexes: dict[str, Source] = {}
        self._db = connect(path, busy_seconds=_BUSY_SECONDS, writable=writable)
        self._db.pragma("secure_delete", "ON")
        self._db.pragma("synchronous", "NORMAL")  # The gateway would wait for a sync, and a lost prune is only redone.
        check_format(self._db, path, FORMAT)

    def query(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        try:
            return self._db.execute(sql, values).fetchall()
        except UnicodeDecodeError:
            raise apsw.CorruptError("a record in the audit log is not UTF-8") from None

    def bulk(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        columns = ", ".join(f"c{n}" for n in range(len(apsw.ext.query_info(self._db, sql, values).description)))
        packed = f"WITH found ({columns}) AS ({sql}) SELECT json_group_array(json_array({columns})) FROM found"
        return msgspec.json.decode(self.query(packed, *values)[0][0], type=list[tuple[Any, ...]])

    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        if rows:
            columns = ", ".join(f"value ->> {n}" for n in range(len(rows[0])))
            query = f"INSERT INTO {table} SELECT {columns} FROM jsonb_each(?) WHERE true {on_conflict}"
            self.query(query, msgspec.json.encode(rows).decode())

    def create(self, schema: str) -> None:
        self.query(schema)

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM sqlite_schema WHERE name = ?", name))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            yield

    snapshot = transaction

    def has_index(self, name: str) -> bool:
        return (self._folder / _INDEX_FILE.format(name)).exists()

    def with_index(self, name: str) -> Source:
        if name not in self._indexes:
            self._indexes[name] = _IndexFile(self._folder, name)
        return self._indexes[name]

    @contextmanager
    def index_turn(self, name: str) -> Iterator[bool]:
        self._db.set_busy_timeout(0)
        try:
            self._db.execute("BEGIN IMMEDIATE")
        except apsw.BusyError:
            ours = False
        else:
            ours = True
        self._db.set_busy_timeout(_BUSY_SECONDS * 1000)
        try:
            yield ours
            if ours:
                self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")

    def is_written(self, chain: str, slot: int) -> bool:
        return is_locked(lock_path(self._folder, slot))

    def close(self) -> None:
        for index in self._indexes.values():
            index.close()
        self._db.close()


class _IndexFile(LocalFile):
    """A file of its own, to which the log is attached read-only: writing an index never locks out a call."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self._indexes = folder, {}
        path = folder / _INDEX_FILE.format(name)
        # Someone who may only read the folder, or whose files its gateway could not open, gets a temporary index.
        kept = os.access(folder, os.W_OK) and (path.exists() or (folder / FILE_NAME).stat().st_uid == os.geteuid())
        with folder_locked(folder):  # Two processes that turn on WAL at once fail.
            try:
                self._open(path if kept else None)
            except (apsw.NotADBError, apsw.CorruptError):
                self._db.close()
                delete_indexes(folder, name)
                self._open(path)
        self._db.pragma("secure_delete", "ON")
        self._db.pragma("synchronous", "NORMAL")
        self._db.execute("ATTACH ? AS log", (f"{(folder / FILE_NAME).absolute().as_uri()}?mode=ro",))

    def _open(self, path: Path | None) -> None:
        if path and not path.exists():
            path.touch(mode=0o600)
        self._db = apsw.Connection(str(path or ""), apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI)
        self._db.set_busy_timeout(_BUSY_SECONDS * 1000)
        self._db.pragma("journal_mode", "WAL")


def delete_indexes(folder: Path, name: str = "*") -> None:
    for path in folder.glob(f"{_INDEX_FILE.format(name)}*"):
        path.unlink()


def database_class() -> "type[Database]":
    try:
        from callgate_gateway.audit.postgres import Database
    except ImportError as error:
        raise CannotStart(f"audit.database needs the extra callgate[postgres]: {error}") from None
    return Database


def open_source(folder: Path, database: str | None, *, writable: bool = False) -> Source:
    """Raises Unavailable or CannotStart."""
    return database_class()(database, writable=writable) if database else LocalFile(folder, writable=writable)
