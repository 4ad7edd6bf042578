"""Reading the audit log, whether or not a gateway is writing it. Memory stays flat however long it is."""

import heapq
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple, Self

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.index import current
from callgate_gateway.audit.log import NO_SLOT, UNSETTLED_INTENTS
from callgate_gateway.audit.lookup import PAGE_ROWS, bodies
from callgate_gateway.audit.records import PRUNED, CallRecord, EventRecord, as_interrupted, decode_call, decode_event
from callgate_gateway.audit.search_index import SEARCH, matching
from callgate_gateway.audit.sources import open_source
from callgate_gateway.core.call import id_prefix
from callgate_gateway.core.clock import timestamp


class Chain(NamedTuple):
    chain: str
    slot: int
    settled_through: int
    pruned_through: int
    pruned_hash: str

    @property
    def closed(self) -> bool:
        """Whether it is a backup's copy, which nothing appends to. The original may have gone further."""
        return self.slot == NO_SLOT


class Row(NamedTuple):
    chain: str
    seq: int
    kind: str
    id: str
    agent: str | None
    run_id: str | None
    tool: str | None
    outcome: str | None
    facet: str | None
    body: str
    hash: str


_CHAIN, _ROW = ", ".join(Chain._fields), ", ".join(Row._fields)
_EVERYTHING = Filter()
_MOST_EXPECTED = 1001  # The longest page of the admin API, and one more.
_call_id = attrgetter("call_id")


class AuditReader:
    def __init__(self, folder: Path, database: str | None = None) -> None:
        """Reads the fleet's log if there is a `database`, and otherwise the one in `folder`."""
        self.source = open_source(folder, database)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.source.close()

    def calls(
        self, where: Filter = _EVERYTHING, *, newest_first: bool = False, expected: int = PAGE_ROWS
    ) -> Iterator[CallRecord]:
        """One record for each call, in the order in which they began. `expected` is how many are likely to be read."""
        in_flight = sorted(self.unsettled(where), key=_call_id, reverse=newest_first)
        if where.needs_index():
            settled = matching(current(self.source, SEARCH), where, newest_first, min(expected, _MOST_EXPECTED))
        else:
            settled = map(decode_call, bodies(self.source, "call", where, newest_first))
        previous = None
        for record in heapq.merge(settled, in_flight, key=_call_id, reverse=newest_first):
            # A call that ended while this was reading comes twice, with its outcome first.
            if record.call_id != previous:
                yield record
            previous = record.call_id

    def unsettled(self, where: Filter) -> list[CallRecord]:
        """The calls that have begun and have no outcome on record. No index has them."""
        return list(filter(where.admits, self._unsettled()))

    def call(self, call_id: str) -> CallRecord | None:
        if not call_id.isalnum():  # PostgreSQL takes no NUL.
            return None
        for (body,) in self.source.query("SELECT body FROM records WHERE kind = 'call' AND id = ?", call_id):
            return decode_call(body)
        return next((record for record in self._unsettled() if record.call_id == call_id), None)

    def events(
        self,
        since: float | None = None,
        *,
        until: float | None = None,
        newest_first: bool = False,
        agent: str | None = None,
        run_id: str | None = None,
    ) -> Iterator[EventRecord]:
        """What operators and the gateway did; with a run, only what was about it."""
        where = Filter(agent, run_id, since=since, until=until)
        return map(decode_event, bodies(self.source, "event", where, newest_first))

    def wide_halts(self) -> list[EventRecord]:
        """The making and lifting of halts that name no run."""
        query = "SELECT body FROM records WHERE kind = 'event' AND run_id IS NULL AND outcome IN ('halt', 'resume')"
        return [decode_event(body) for (body,) in self.source.query(query)]

    def owners(self, run_id: str) -> list[str]:
        """The agents that have a run with this id."""
        rows = self.source.query("SELECT DISTINCT agent FROM records WHERE kind = 'call' AND run_id = ?", run_id)
        in_flight = {record.agent for record in self._unsettled() if record.run_id == run_id and record.agent}
        return sorted({agent for (agent,) in rows} | in_flight)

    def runs(self, since: float | None = None) -> Iterator[tuple[str, str]]:
        """The agent and id of each run that has made a call, once."""
        unsettled = filter(Filter(since=since).admits, self._unsettled())
        in_flight = {(record.agent, record.run_id) for record in unsettled if record.agent and record.run_id}
        yield from sorted(in_flight)
        query = (
            "SELECT DISTINCT agent, run_id FROM records WHERE kind = 'call' AND run_id >= ? "
            "AND (run_id || '' > ? OR agent || '' > ?) AND agent || '' <> '' AND id || '' > ? "
            f"ORDER BY run_id, agent LIMIT {PAGE_ROWS}"
        )
        agent = run_id = ""
        while rows := self.source.query(query, run_id, run_id, agent, id_prefix(since or 0)):
            yield from (row for row in rows if row not in in_flight)
            agent, run_id = rows[-1]

    def ends(self) -> dict[str, int]:
        """Where each chain stands now, for `calls_after`."""
        query = "SELECT max(seq) FROM records WHERE chain = ?"
        return {chain.chain: self.source.query(query, chain.chain)[0][0] or 0 for chain in self.chains()}

    def calls_after(self, ends: dict[str, int]) -> Iterator[CallRecord]:
        """The calls that have ended since. It moves `ends` on."""
        for chain in self.chains():
            for row in self.rows(chain.chain, ends.get(chain.chain, 0)):
                ends[row.chain] = row.seq
                if row.kind == "call":
                    yield decode_call(row.body)

    def chains(self) -> list[Chain]:
        return list(map(Chain._make, self.source.query(f"SELECT {_CHAIN} FROM chains ORDER BY chain")))

    def chain(self, name: str) -> Chain | None:
        return next(map(Chain._make, self.source.query(f"SELECT {_CHAIN} FROM chains WHERE chain = ?", name)), None)

    def chain_names(self) -> list[str]:
        """Those that records name, whether or not they are listed."""
        return [name for (name,) in self.source.query("SELECT DISTINCT chain FROM records")]

    def rows(self, chain: str, after: int = -(2**63)) -> Iterator[Row]:
        query = f"SELECT {_ROW} FROM records WHERE chain = ? AND seq > ? ORDER BY seq LIMIT {PAGE_ROWS}"
        while rows := self.source.query(query, chain, after):
            yield from map(Row._make, rows)
            after = rows[-1][1]

    def event_bodies(self, action: str) -> Iterator[str]:
        return bodies(self.source, "event", Filter(outcome=action), newest_first=False)

    def latest_event(self, action: str) -> EventRecord | None:
        return next(map(decode_event, bodies(self.source, "event", Filter(outcome=action), newest_first=True)), None)

    def pruned_before(self, since: float | None) -> str | None:
        """The time up to which the log was pruned, if a period from `since` reaches back past it."""
        if not any(chain.pruned_through for chain in self.chains()):
            return None
        prunes = filter(None, map(self.latest_event, (PRUNED, self.source.pruned_alone)))
        before: str = max((event.detail.get("before", "") for event in prunes), default="")
        return before if before > timestamp(since or 0) else None

    def _unsettled(self) -> Iterator[CallRecord]:
        for chain in self.chains():
            alive = self.source.is_written(chain.chain, chain.slot)
            for (body,) in self.source.query(UNSETTLED_INTENTS, chain.chain, chain.settled_through):
                yield decode_call(body) if alive else as_interrupted(decode_call(body))
