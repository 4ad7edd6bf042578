"""Reading the audit log, whether or not a gateway is writing it."""

import heapq
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gateway.audit.log import FILE_NAME, UNSETTLED_INTENTS, lock_path
from gateway.audit.records import FORMAT, CallRecord, EventRecord, as_interrupted, decode_call, decode_event
from gateway.call import id_prefix
from gateway.locks import is_locked
from gateway.sqlite import check_format

_PAGE_ROWS = 500


class NoAuditLog(Exception):
    pass


@dataclass(frozen=True)
class Filter:
    agent: str | None = None
    run_id: str | None = None
    tool: str | None = None
    outcome: str | None = None
    since: float | None = None
    before: str | None = None  # A call id, for paging.

    def columns(self) -> dict[str, str]:
        return {name: value for name in ("agent", "run_id", "tool", "outcome") if (value := getattr(self, name))}

    def admits(self, record: CallRecord) -> bool:
        in_time = id_prefix(self.since or 0) <= record.call_id < (self.before or "g")
        return in_time and all(getattr(record, name) == value for name, value in self.columns().items())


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

    def calls(self, where: Filter = Filter(), *, newest_first: bool = False) -> Iterator[CallRecord]:
        """One record for each call, in the order in which they began. Memory stays flat however many there are."""
        unsettled = {record.call_id: record for record in self._unsettled() if where.admits(record)}
        in_flight = sorted(unsettled.values(), key=_call_id, reverse=newest_first)
        settled = map(decode_call, self._bodies("call", where, newest_first))
        previous = None
        for record in heapq.merge(settled, in_flight, key=_call_id, reverse=newest_first):
            # A call that ended while this was reading comes twice, with its outcome first.
            if record.call_id != previous:
                yield record
            previous = record.call_id

    def events(self, since: float | None = None, *, newest_first: bool = False) -> Iterator[EventRecord]:
        return map(decode_event, self._bodies("event", Filter(since=since), newest_first))

    def owners(self, run_id: str) -> list[str]:
        """The agents that have a run with this id."""
        rows = self._db.execute("SELECT DISTINCT agent FROM records WHERE kind = 'call' AND run_id = ?", (run_id,))
        in_flight = {record.agent for record in self._unsettled() if record.run_id == run_id and record.agent}
        return sorted({agent for (agent,) in rows} | in_flight)

    def _bodies(self, kind: str, where: Filter, newest_first: bool) -> Iterator[str]:
        columns = where.columns()
        low, high = id_prefix(where.since or 0), where.before or "g"
        query = (
            f"SELECT id, body FROM records WHERE kind = '{kind}' {''.join(f'AND {name} = ? ' for name in columns)}"
            f"AND id > ? AND id < ? ORDER BY id {'DESC' if newest_first else 'ASC'} LIMIT {_PAGE_ROWS}"
        )
        while rows := self._db.execute(query, (*columns.values(), low, high)).fetchall():
            yield from (body for _, body in rows)
            low, high = (low, rows[-1][0]) if newest_first else (rows[-1][0], high)

    def _unsettled(self) -> Iterator[CallRecord]:
        for chain, slot, settled_through in self._db.execute(
            "SELECT chain, slot, settled_through FROM chains"
        ).fetchall():
            alive = is_locked(lock_path(self._folder, slot))
            for (body,) in self._db.execute(UNSETTLED_INTENTS, (chain, settled_through)).fetchall():
                yield decode_call(body) if alive else as_interrupted(decode_call(body))


def _call_id(record: CallRecord) -> str:
    return record.call_id
