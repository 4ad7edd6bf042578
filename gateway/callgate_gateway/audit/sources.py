"""Where a log is read from: a replica's own file, or the fleet's database. Both take the same SQL."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import apsw

from callgate_gateway.audit.log import FILE_NAME, lock_path
from callgate_gateway.audit.records import FORMAT, PRUNED_COPY
from callgate_gateway.core.errors import CannotStart, Unavailable
from callgate_gateway.core.locks import is_locked
from callgate_gateway.store.sqlite import check_format, connect

if TYPE_CHECKING:
    from callgate_gateway.audit.postgres import Database


class Source(Protocol):
    pruned_alone: str  # The action of a prune that leaves the other kind of source as it is.

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]: ...

    def transaction(self) -> AbstractContextManager[None]: ...

    def is_written(self, chain: str, slot: int) -> bool:
        """Whether a living process is writing that chain."""

    def close(self) -> None: ...


class LocalFile:
    pruned_alone = PRUNED_COPY

    def __init__(self, folder: Path, *, writable: bool = False) -> None:
        path = folder / FILE_NAME
        if not path.exists():
            raise Unavailable(f"there is no audit log in {folder}; it is made when the gateway first starts")
        self._folder = folder
        self._db = connect(path, busy_seconds=30, writable=writable)
        self._db.pragma("secure_delete", "ON")
        self._db.pragma("synchronous", "NORMAL")  # The gateway would wait for a sync, and a lost prune is only redone.
        check_format(self._db, path, FORMAT)

    def query(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        try:
            return self._db.execute(sql, values).fetchall()
        except UnicodeDecodeError:
            raise apsw.CorruptError("a record in the audit log is not UTF-8") from None

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with self._db:
            yield

    def is_written(self, chain: str, slot: int) -> bool:
        return is_locked(lock_path(self._folder, slot))

    def close(self) -> None:
        self._db.close()


def database_class() -> "type[Database]":
    try:
        from callgate_gateway.audit.postgres import Database
    except ImportError as error:
        raise CannotStart(f"audit.database needs the extra callgate[postgres]: {error}") from None
    return Database


def open_source(folder: Path, database: str | None, *, writable: bool = False) -> Source:
    """Raises Unavailable or CannotStart."""
    return database_class()(database, writable=writable) if database else LocalFile(folder, writable=writable)
