"""Tables that are derived from the log, so that a question about all of it need not read all of it.

An index holds one span of each chain, and its tables change in the same transaction as that span. So each record is
added once and removed once, whoever does it: a gateway's thread, a reader who finds it behind, or a prune. An index is
no evidence. One that does not match its log is dropped and made again.
"""

import random
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec

from callgate_gateway.audit.sources import Source
from callgate_gateway.core.errors import Unavailable

T = TypeVar("T")

IN_SPAN = "chain = ? AND seq > ? AND seq <= ?"
# With a bare `kind` and old statistics, PostgreSQL finds a span by reading an index of every call.
CALLS_IN_SPAN, EVENTS_IN_SPAN = (f"{IN_SPAN} AND kind || '' = '{kind}'" for kind in ("call", "event"))
# Whether a row of `records` is in the index whose name is the value.
INDEXED = """EXISTS (
    SELECT 1 FROM index_spans AS held
    WHERE name = ? AND held.chain = records.chain AND removed < records.seq AND records.seq <= added
)"""
SPAN_ROWS = 2000
_WAIT_SECONDS = 0.02
_TURN_SECONDS = 30

_SCHEMA = """
CREATE TABLE IF NOT EXISTS index_versions (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS index_spans (
    name TEXT, chain TEXT, removed BIGINT NOT NULL, added BIGINT NOT NULL, hash TEXT NOT NULL, PRIMARY KEY (name, chain)
)
"""
_POSITIONS = """
SELECT chains.chain, pruned_through, (SELECT max(seq) FROM records WHERE chain = chains.chain), removed, added,
    added = removed OR hash = (SELECT hash FROM records WHERE chain = chains.chain AND seq = added)
FROM (SELECT * FROM index_spans WHERE name = ?) AS spans FULL JOIN chains ON chains.chain = spans.chain
"""


class CatchingUp(Unavailable):
    pass


class Span(NamedTuple):
    """Its fields are the values for `IN_SPAN`."""

    chain: str
    after: int
    through: int

    def calls(self, db: Source, kind: type[T]) -> list[T]:
        """The calls that ended in it, with the fields that `kind` names."""
        query = f"SELECT string_agg(body, ',') FROM records WHERE {CALLS_IN_SPAN}"
        return msgspec.json.decode(f"[{db.query(query, *self)[0][0] or ''}]", type=list[kind])  # type: ignore[valid-type]


@dataclass(frozen=True, kw_only=True)
class Index:
    name: str
    version: int
    tables: tuple[str, ...]
    schema: Mapping[str, str]  # For each dialect.
    add: Callable[[Source, Span], None]
    remove: Callable[[Source, Span], None]  # The span's records can still be read.


class _Position(NamedTuple):
    held: Span
    head: int


def portable(schema: str) -> dict[str, str]:
    postgres = schema.replace(" TEXT", ' TEXT COLLATE "C"').replace(" WITHOUT ROWID", "")
    return {"sqlite": schema, "postgres": postgres}


def current(log: Source, index: Index) -> Source:
    """Where to query an index that has every record written so far. Raises CatchingUp, or another Unavailable."""
    db, deadline = log.with_index(index.name), time.monotonic() + log.patience
    heads = dict(db.query("SELECT chain, (SELECT max(seq) FROM records WHERE chain = chains.chain) FROM chains"))
    seen, moved = None, time.monotonic()
    while True:
        positions = _positions(db, index)
        if positions is not None and all(held.through >= (heads.get(held.chain) or 0) for held, _ in positions):
            return db
        if time.monotonic() > deadline:
            raise CatchingUp(f"the audit log is being indexed, and {_progress(positions or [])}% is done")
        if (spans := [held for held, _ in positions or ()]) != seen:
            seen, moved = spans, time.monotonic()
        elif time.monotonic() > moved + _TURN_SECONDS:
            raise Unavailable("the audit log's index is behind, and cannot be written from here; a gateway updates it")
        if not advance(db, index):
            time.sleep(_WAIT_SECONDS)


def advance(db: Source, index: Index) -> int:
    """Adds the next span, and returns how many records were missing before: 0 if another process has the turn."""
    if (seen := _positions(db, index)) is not None and not _next_span(seen):
        return 0
    with db.index_turn(index.name) as ours:
        if not ours or not (span := _next_span(positions := _repaired(db, index))):
            return 0
        # A span ends at a record, whose hash shows later that the log is still the same one.
        query = "SELECT seq, hash FROM records WHERE chain = ? AND seq >= ? ORDER BY seq LIMIT 1"
        through, digest = db.query(query, span.chain, span.through)[0]
        index.add(db, span._replace(through=through))
        db.query(
            "INSERT INTO index_spans VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT (name, chain) DO UPDATE SET added = excluded.added, hash = excluded.hash",
            *(index.name, span.chain, span.after, through, digest),
        )
    return sum(max(0, head - held.through) for held, head in positions)


def forget(log: Source, index: Index, chain: str, through: int) -> None:
    """Comes before the pruning of a chain's first records. Raises Unavailable."""
    db, deadline = log.with_index(index.name), time.monotonic() + _TURN_SECONDS
    while time.monotonic() < deadline:
        with db.index_turn(index.name) as ours:
            if ours:
                return _remove(db, index, chain, through)
        time.sleep(_WAIT_SECONDS)
    raise Unavailable(f"the index {index.name} of the audit log is locked")


def held_span(db: Source, index: Index, chain: str) -> Span | None:
    """None if the index would be made again before it is used."""
    return next((held for held, _ in _positions(db, index) or () if held.chain == chain), None)


def _remove(db: Source, index: Index, chain: str, through: int) -> None:
    held = next(held for held, _ in _repaired(db, index) if held.chain == chain)
    if through <= held.after:
        return
    if held.after < held.through:
        index.remove(db, held._replace(through=min(through, held.through)))
    db.query(
        "INSERT INTO index_spans VALUES (?, ?, ?, ?, '') "
        "ON CONFLICT (name, chain) DO UPDATE SET removed = excluded.removed, added = excluded.added",
        *(index.name, chain, through, max(through, held.through)),
    )


def _positions(db: Source, index: Index) -> list[_Position] | None:
    """None if the index is missing, or is not of this log as it now stands."""
    if not db.has_table("index_versions"):
        return None
    with db.snapshot():
        version = db.query("SELECT version FROM index_versions WHERE name = ?", index.name)
        rows = db.query(_POSITIONS, index.name)
    if version > [(index.version,)]:  # Two versions in one fleet would each drop what the other had made.
        raise Unavailable(f"the index {index.name} of the audit log was made by a later Callgate")
    if version != [(index.version,)]:
        return None
    positions = []
    for chain, pruned, head, removed, added, same in rows:
        if added is None:
            removed = added = pruned
        elif chain is None or not same or pruned > removed:
            return None
        positions.append(_Position(Span(chain, removed, added), head or 0))
    return positions


def _repaired(db: Source, index: Index) -> list[_Position]:
    if (positions := _positions(db, index)) is not None:
        return positions
    db.create(portable(_SCHEMA)[db.dialect])
    for table in index.tables:
        db.query(f"DROP TABLE IF EXISTS {table}")
    db.create(index.schema[db.dialect])
    db.query("DELETE FROM index_spans WHERE name = ?", index.name)
    db.query("DELETE FROM index_versions WHERE name = ?", index.name)
    db.query("INSERT INTO index_versions VALUES (?, ?)", index.name, index.version)
    return _positions(db, index) or []


def _next_span(positions: list[_Position]) -> Span | None:
    """Of any chain that is behind, so that a busy one starves no other."""
    spans = [
        Span(held.chain, held.through, min(head, held.through + SPAN_ROWS))
        for held, head in positions
        if head > held.through
    ]
    return random.choice(spans) if spans else None


def _progress(positions: list[_Position]) -> int:
    done = sum(held.through - held.after for held, _ in positions)
    return 100 * done // max(1, sum(max(head, held.through) - held.after for held, head in positions))
