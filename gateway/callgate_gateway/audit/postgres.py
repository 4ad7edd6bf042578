"""The fleet's audit log: the tables of the local log, in a PostgreSQL schema named callgate."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from math import inf
from typing import Any, Self

import msgspec
import psycopg
from psycopg.conninfo import conninfo_to_dict

from callgate_gateway.audit.records import FORMAT, PRUNED_DATABASE, SCHEMA
from callgate_gateway.core.errors import CannotStart, Unavailable

# Ids sort by their bytes, whatever the database's language.
_SCHEMA = f"""
SELECT pg_advisory_xact_lock(hashtext('callgate'));
CREATE SCHEMA IF NOT EXISTS callgate;
{SCHEMA.replace(" TEXT", ' TEXT COLLATE "C"')};
CREATE TABLE IF NOT EXISTS writers (chain TEXT PRIMARY KEY, alive_until TIMESTAMPTZ NOT NULL);
CREATE TABLE IF NOT EXISTS format (version INTEGER PRIMARY KEY);
INSERT INTO format VALUES ({FORMAT}) ON CONFLICT DO NOTHING
"""
_COLUMNS = """
SELECT attname FROM pg_attribute
WHERE attrelid = ?::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""
# A role that may only read never has the turn, and waits for a gateway to do the indexing.
_TURN = """
SELECT CASE WHEN has_table_privilege('records', 'INSERT') AND current_setting('transaction_read_only') = 'off'
    THEN pg_try_advisory_xact_lock(hashtext(?)) ELSE false END
"""
_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
_UNLESS_SET = {"connect_timeout": 3, "tcp_user_timeout": 30_000, "keepalives_idle": 10, "application_name": "callgate"}


class Database:
    dialect = "postgres"
    patience = inf
    pruned_alone = PRUNED_DATABASE

    def __init__(self, url: str, *, writable: bool = False) -> None:
        options = self.read_url(url)
        with _as_unavailable():
            self._db = psycopg.connect(autocommit=True, **{**_UNLESS_SET, **options, "client_encoding": "UTF8"})
        try:
            self._prepare(writable)
        except BaseException:
            self.close()
            raise

    @staticmethod
    def read_url(url: str) -> dict[str, Any]:
        try:
            options = conninfo_to_dict(url)
        except psycopg.Error:
            # The library's own message would quote the password.
            raise CannotStart("audit.database is not a URL that PostgreSQL understands") from None
        # Part of the password would be looked up as a host, and shown when that failed.
        if "@" in url.partition("://")[2].partition("?")[0].partition("@")[2] or "@" in str(options.get("dbname")):
            raise CannotStart("audit.database has an @ or / in its login: write them as %40 and %2F")
        return options

    def query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        if any(isinstance(value, str) and "\0" in value for value in values):
            return []  # No row holds one, and the library would raise.
        with _as_unavailable():
            cursor = self._db.execute(sql.replace("%", "%%").replace("?", "%s") if values else sql, values or None)
            return cursor.fetchall() if cursor.description else []

    bulk = query  # The library takes every row at once.

    def insert(self, table: str, rows: Sequence[Sequence[object]], on_conflict: str = "") -> None:
        """A NUL, which PostgreSQL cannot hold, becomes U+FFFD."""
        if rows:
            names = [name for (name,) in self.query(_COLUMNS, table)]
            objects = msgspec.json.encode([dict(zip(names, row, strict=True)) for row in rows]).decode()
            query = f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, ?::json) {on_conflict}"
            self.query(query, _NUL.sub(r"\1\\ufffd", objects) if r"\u0000" in objects else objects)

    def create(self, schema: str) -> None:
        self.query(f"SELECT pg_advisory_xact_lock(hashtext('callgate')); {schema}")

    def has_table(self, name: str) -> bool:
        return bool(self.query("SELECT 1 FROM pg_tables WHERE schemaname = 'callgate' AND tablename = ?", name))

    def insert_records(self, rows: Iterable[tuple[Any, ...]]) -> None:
        with _as_unavailable(), self._db.cursor().copy("COPY records FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        with _as_unavailable(), self._db.transaction():
            yield

    @contextmanager
    def snapshot(self) -> Iterator[None]:
        outermost = self._db.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
        with self.transaction():
            if outermost:
                self.query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            yield

    def has_index(self, name: str) -> bool:
        return self.has_table("index_versions")

    def with_index(self, name: str) -> Self:
        return self

    @contextmanager
    def index_turn(self, name: str) -> Iterator[bool]:
        with self.transaction():
            yield self.query(_TURN, f"callgate index {name}")[0][0]

    def is_written(self, chain: str, slot: int) -> bool:
        return chain in self._alive

    def close(self) -> None:
        self._db.close()

    @cached_property
    def _alive(self) -> set[str]:
        return {chain for (chain,) in self.query("SELECT chain FROM writers WHERE alive_until > now()")}

    def _prepare(self, writable: bool) -> None:
        # A replica that dies in mid-transaction must not hold its chain's lock for long.
        self.query("SET search_path = callgate; SET idle_in_transaction_session_timeout = '30s'")
        encoding, made = self.query("SELECT current_setting('server_encoding'), to_regclass('format')")[0]
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise CannotStart(f"the audit database's encoding is {encoding}; it must be UTF8")
        if not made and not writable:
            raise Unavailable("the audit database is empty; it is filled when a gateway first starts")
        if not made:
            self.query(_SCHEMA)
        if (found := self.query("SELECT max(version) FROM format")[0][0]) > FORMAT:
            raise CannotStart(f"the audit database has format {found}, from a later Callgate; this one reads {FORMAT}")


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise Unavailable(f"the audit database cannot be used: {str(error).splitlines()[0]}") from error
