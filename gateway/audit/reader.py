"""Reading the audit log, whether or not a gateway is writing it. Memory stays flat however long it is."""

import heapq
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from gateway.audit.log import FILE_NAME, UNSETTLED_INTENTS, lock_path
from gateway.audit.records import FORMAT, CallRecord, EventRecord, as_interrupted, decode_call, decode_event
from gateway.call import id_prefix
from gateway.locks import is_locked
from gateway.sqlite import check_format

_PAGE_ROWS = 200


class NoAuditLog(Exception):
    pass


class Chain(NamedTuple):
    chain: str
    slot: int
    settled_through: int
    pruned_through: int
    pruned_hash: str


class Row(NamedTuple):
    chain: str
    seq: int
    kind: str
    id: str
    agent: str | None
    run_id: str | None
    tool: str | None
    outcome: str | None
    body: str
    hash: str


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    run_id: str | None = None
    tool: str | None = None
    outcome: str | None = None
    since: float | None = None
    before: str | None = None  # A call id, for paging.

    def columns(self) -> dict[str, str]:
        """With the one that is likely to match least first."""
        order = (
            ("run_id", "tool", "agent", "outcome")
            if self.outcome == "success"
            else ("run_id", "outcome", "tool", "agent")
        )
        return {name: value for name in order if (value := getattr(self, name))}

    def admits(self, record: CallRecord) -> bool:
        in_time = id_prefix(self.since or 0) <= record.call_id < (self.before or "g")
        return in_time and all(getattr(record, name) == value for name, value in self.columns().items())


_EVERYTHING = Filter()


class AuditReader:
    def __init__(self, folder: Path) -> None:
        path = folder / FILE_NAME
        if not path.exists():
            raise NoAuditLog(f"there is no audit log in {folder}; it is made when the gateway first starts")
        self._folder = folder
        self._db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)
        check_format(self._db, path, FORMAT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()

    def calls(self, where: Filter = _EVERYTHING, *, newest_first: bool = False) -> Iterator[CallRecord]:
        """One record for each call, in the order in which they began."""
        in_flight = sorted(filter(where.admits, self._unsettled()), key=_call_id, reverse=newest_first)
        settled = map(decode_call, self._bodies("call", where, newest_first))
        previous = None
        for record in heapq.merge(settled, in_flight, key=_call_id, reverse=newest_first):
            # A call that ended while this was reading comes twice, with its outcome first.
            if record.call_id != previous:
                yield record
            previous = record.call_id

    def call(self, call_id: str) -> CallRecord | None:
        for (body,) in self._query("SELECT body FROM records WHERE kind = 'call' AND id = ?", call_id):
            return decode_call(body)
        return next((record for record in self._unsettled() if record.call_id == call_id), None)

    def events(
        self,
        since: float | None = None,
        *,
        newest_first: bool = False,
        agent: str | None = None,
        run_id: str | None = None,
    ) -> Iterator[EventRecord]:
        """What operators and the gateway did; with a run, only what was about it."""
        return map(decode_event, self._bodies("event", Filter(agent, run_id, since=since), newest_first))

    def owners(self, run_id: str) -> list[str]:
        """The agents that have a run with this id."""
        rows = self._query("SELECT DISTINCT agent FROM records WHERE kind = 'call' AND run_id = ?", run_id)
        in_flight = {record.agent for record in self._unsettled() if record.run_id == run_id and record.agent}
        return sorted({agent for (agent,) in rows} | in_flight)

    def ends(self) -> dict[str, int]:
        """Where each chain stands now, for `calls_after`."""
        query = "SELECT max(seq) FROM records WHERE chain = ?"
        return {chain.chain: self._query(query, chain.chain)[0][0] or 0 for chain in self.chains()}

    def calls_after(self, ends: dict[str, int]) -> Iterator[CallRecord]:
        """The calls that have ended since. It moves `ends` on."""
        for chain in self.chains():
            for row in self.rows(chain.chain, ends.get(chain.chain, 0)):
                ends[row.chain] = row.seq
                if row.kind == "call":
                    yield decode_call(row.body)

    def chains(self) -> list[Chain]:
        return [Chain(*row) for row in self._query(f"SELECT {', '.join(Chain._fields)} FROM chains ORDER BY chain")]

    def chain_names(self) -> list[str]:
        """Those that records name, whether or not they are listed."""
        return [name for (name,) in self._query("SELECT DISTINCT chain FROM records")]

    def rows(self, chain: str, after: int = -(2**63)) -> Iterator[Row]:
        query = (
            f"SELECT {', '.join(Row._fields)} FROM records WHERE chain = ? AND seq > ? ORDER BY seq LIMIT {_PAGE_ROWS}"
        )
        while rows := self._query(query, chain, after):
            yield from map(Row._make, rows)
            after = rows[-1][1]

    def event_bodies(self, action: str) -> Iterator[str]:
        return self._bodies("event", Filter(outcome=action), newest_first=False)

    def _bodies(self, kind: str, where: Filter, newest_first: bool) -> Iterator[str]:
        columns = where.columns()
        low, high = id_prefix(where.since or 0), where.before or "g"
        # Making an expression of every column but the first keeps the planner on that one's index.
        tests = "".join(f"AND {name}{' || ' + repr('') if index else ''} = ? " for index, name in enumerate(columns))
        query = (
            f"SELECT id, body FROM records WHERE kind = '{kind}' {tests}"
            f"AND id > ? AND id < ? ORDER BY id {'DESC' if newest_first else 'ASC'} LIMIT {_PAGE_ROWS}"
        )
        while rows := self._query(query, *columns.values(), low, high):
            yield from (body for _, body in rows)
            if len(rows) < _PAGE_ROWS:
                return
            low, high = (low, rows[-1][0]) if newest_first else (rows[-1][0], high)

    def _unsettled(self) -> Iterator[CallRecord]:
        for chain in self.chains():
            alive = is_locked(lock_path(self._folder, chain.slot))
            for (body,) in self._query(UNSETTLED_INTENTS, chain.chain, chain.settled_through):
                yield decode_call(body) if alive else as_interrupted(decode_call(body))

    def _query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        return self._db.execute(sql, values).fetchall()


def _call_id(record: CallRecord) -> str:
    return record.call_id
