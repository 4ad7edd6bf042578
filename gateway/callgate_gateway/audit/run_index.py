"""Finding runs in their index, with the calls in flight that it does not have yet."""

import heapq
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.index import current
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord, decode_event
from callgate_gateway.audit.run_tables import OPEN, PLAN_STEP, RUNS
from callgate_gateway.audit.sources import Source
from callgate_gateway.core.call import AFTER_EVERY_ID, id_prefix

_PAGE_ROWS = 200
_SELECT = "SELECT run_id, agent, first_id, last_id, parent, status FROM runs"
# A child's failure may be its parent's cause.
_SUSPECTS = """
WITH RECURSIVE suspects (run_id, agent) AS (
    SELECT run_id, agent FROM run_failures WHERE ? IN (cause, category) OR cause = ?
    UNION
    SELECT parent, agent FROM runs JOIN suspects USING (run_id, agent)
    WHERE parent IS NOT NULL AND status <> 'completed'
)
SELECT run_id, agent FROM suspects
"""
_last_id = attrgetter("last_id")


class RunRow(NamedTuple):
    run_id: str
    agent: str
    first_id: str
    last_id: str  # No two runs share one, so it is also a cursor.
    parent: str | None = None
    status: str = OPEN


class RunFilter(NamedTuple):
    agent: str | None = None
    id_part: str | None = None  # In any letter case.
    status: str | None = None
    cause: str | None = None  # Or a category.
    parent: str | None = None
    since: float | None = None
    before: str | None = None  # A cursor.
    run_id: str | None = None

    def columns(self) -> dict[str, str]:
        return {name: value for name in ("agent", "run_id", "status", "parent") if (value := getattr(self, name))}

    def admits(self, row: RunRow) -> bool:
        """Whatever its cause."""
        return (
            id_prefix(self.since or 0) < row.last_id < (self.before or AFTER_EVERY_ID)
            and (self.id_part or "").casefold() in row.run_id.casefold()
            and all(getattr(row, name) == value for name, value in self.columns().items())
        )


class RunIndex:
    def __init__(self, log: AuditReader) -> None:
        self._log = log

    def get(self, agent: str, run_id: str) -> RunRow | None:
        rows = self._db.query(f"{_SELECT} WHERE run_id = ? AND agent = ?", run_id, agent)
        return RunRow(*rows[0]) if rows else None

    def children(self, agent: str, run_id: str) -> list[RunRow]:
        return list(map(RunRow._make, self._db.bulk(f"{_SELECT} WHERE parent = ? AND agent = ?", run_id, agent)))

    def pauses(self, since: float) -> list[EventRecord]:
        ids = "SELECT status_id FROM runs WHERE status = 'paused' AND status_id > ?"
        rows = self._db.bulk(f"SELECT id, body FROM records WHERE kind = 'event' AND id IN ({ids})", id_prefix(since))
        return [decode_event(body) for _, body in sorted(rows, reverse=True)]

    def find(self, where: RunFilter) -> Iterator[RunRow]:
        """The latest first. With a cause, those that may have it."""
        active = self._active()
        settled = (row for row in self._settled(where) if row[:2] not in active)
        in_flight = sorted(filter(where.admits, active.values()), key=_last_id, reverse=True)
        return heapq.merge(settled, in_flight, key=_last_id, reverse=True)

    @cached_property
    def _db(self) -> Source:
        return current(self._log.source, RUNS)

    def _active(self) -> dict[tuple[str, str], RunRow]:
        """The runs with a call in flight, and those above them."""
        active: dict[tuple[str, str], RunRow] = {}
        for call in self._log.unsettled(Filter()):
            name, last_id, seen = call.run_id, call.call_id, set[str]()
            while call.agent and name and name not in seen:
                seen.add(name)
                row = active.get((name, call.agent)) or self.get(call.agent, name)
                row = row or RunRow(name, call.agent, last_id, last_id)
                active[name, call.agent] = row._replace(last_id=max(row.last_id, last_id))
                name, last_id = row.parent, f"{last_id}0"
        return active

    def _settled(self, where: RunFilter) -> Iterator[RunRow]:
        tests = {f"{name} = ?": [value] for name, value in where.columns().items()}
        if where.id_part:
            tests["replace(folded, ?, '') <> folded"] = [where.id_part.casefold()]
        if where.cause:
            tests[f"status <> 'completed' AND (run_id, agent) IN ({_SUSPECTS})"] = [where.cause, PLAN_STEP]
        query = f"{_SELECT} WHERE {' AND '.join([*tests, 'last_id > ? AND last_id < ?'])} ORDER BY last_id DESC LIMIT ?"
        values = [value for each in tests.values() for value in each]
        low, high = id_prefix(where.since or 0), where.before or AFTER_EVERY_ID
        while page := sorted(map(RunRow._make, self._db.bulk(query, *values, low, high, _PAGE_ROWS)), key=_last_id):
            yield from reversed(page)
            high = page[0].last_id
