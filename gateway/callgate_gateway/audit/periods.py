"""Exact figures for any period: rollups for its whole minutes, and the records themselves for its ragged ends."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from math import ceil

from callgate_gateway.audit.index import INDEXED
from callgate_gateway.audit.outcomes import tone
from callgate_gateway.audit.records import SUCCESS, CallRecord
from callgate_gateway.audit.rollups import BUCKET_RATIO, EVERY_TOOL, MINUTE, ROLLUPS, WIDTHS, Group, groups
from callgate_gateway.audit.sources import Source

_SECOND = 1000
_COUNTS = "outcome, CAST(sum(calls) AS BIGINT), CAST(sum(retried) AS BIGINT), CAST(sum(known) AS BIGINT)"


@dataclass
class Tally:
    outcomes: Counter[str] = field(default_factory=Counter)
    buckets: Counter[int] = field(default_factory=Counter)  # Of latency.
    saved_by_retry: int = 0
    known: int = 0  # How many named a tool that exists.

    @property
    def calls(self) -> int:
        return self.outcomes.total()

    @property
    def tones(self) -> Counter[str]:
        tones = Counter[str]()
        for outcome, calls in self.outcomes.items():
            tones[tone(outcome)] += calls
        return tones

    def percentile(self, share: float) -> float | None:
        """In milliseconds, of calls that were sent. It is within 5% of the true one."""
        buckets, rank = sorted(+self.buckets), ceil(share * self.buckets.total())
        so_far = accumulate(self.buckets[bucket] for bucket in buckets)
        found = (bucket for bucket, calls in zip(buckets, so_far, strict=True) if calls >= rank)
        return next((float(f"{BUCKET_RATIO ** (bucket + 0.5):.4g}") for bucket in found), None)

    def add(self, outcome: str, calls: int, retried: int, known: int) -> None:
        self.outcomes[outcome] += calls
        if not self.outcomes[outcome]:
            del self.outcomes[outcome]
        self.saved_by_retry += retried if outcome == SUCCESS else 0
        self.known += known


class Period:
    """From `since` up to `until`, in milliseconds. Use it inside one snapshot of the rollups."""

    def __init__(self, db: Source, since: int, until: int, in_flight: list[CallRecord]) -> None:
        self.db, self.since, self.until = db, since, until
        self._in_flight = list(self._not_yet_counted(in_flight))
        # The last minute is taken whole, less what follows `until`. If that is now, next to nothing does.
        self._minutes = _next(since, MINUTE), _next(until, MINUTE)
        excess = (
            each._replace(calls=-each.calls, retried=-each.retried, known=-each.known)
            for each in self._records(until, self._minutes[1])
        )
        self._rest = [*self._records(since, self._minutes[0]), *excess, *self._in_flight]

    def by_tool(self) -> dict[str, Tally]:
        """Without latencies. Calls that named no tool are under the empty name."""
        tallies = defaultdict[str, Tally](Tally)
        for tool, *counts in self.db.bulk(f"SELECT tool, {_COUNTS} FROM {self._rows('call_counts')} GROUP BY 1, 2"):
            tallies[tool].add(*counts)
        for each in self._rest:
            tallies[each.tool].add(each.outcome, each.calls, each.retried, each.known)
        return {tool: tally for tool, tally in tallies.items() if tally.calls}

    def latencies(self, tools: Collection[str]) -> dict[str, Counter[int]]:
        """Of those tools, and of EVERY_TOOL."""
        buckets = {tool: Counter[int]() for tool in (EVERY_TOOL, *tools)}
        rows = self._rows("call_latencies", "tool IN (SELECT name FROM wanted)")
        query = (
            f"WITH wanted (name) AS (VALUES {', '.join(['(?)'] * len(buckets))}) "
            f"SELECT tool, bucket, CAST(sum(calls) AS BIGINT) FROM {rows} GROUP BY 1, 2"
        )
        for tool, bucket, calls in self.db.bulk(query, *buckets):
            buckets[tool][bucket] += calls
        for each in self._rest:
            for tool in {EVERY_TOOL, each.tool} & buckets.keys():
                if each.bucket is not None:
                    buckets[tool][each.bucket] += each.calls
        return buckets

    def by_time(self, step: int) -> dict[int, Tally]:
        """By when each step starts. One that is not whole minutes reads every record of the period."""
        tallies = defaultdict[int, Tally](Tally)
        if step % MINUTE:
            rest = [*self._records(self.since, self.until), *self._in_flight]
        else:
            rest, select = self._rest, f"SELECT start / {step} * {step}"
            rows = self._rows("call_counts", step=step)
            for start, *counts in self.db.bulk(f"{select}, {_COUNTS} FROM {rows} GROUP BY 1, 2"):
                tallies[start].add(*counts)
            rows = self._rows("call_latencies", f"tool = '{EVERY_TOOL}'", step)
            query = f"{select}, bucket, CAST(sum(calls) AS BIGINT) FROM {rows} GROUP BY 1, 2"
            for start, bucket, calls in self.db.bulk(query):
                tallies[start].buckets[bucket] += calls
        for each in rest:
            (tally := tallies[each.start // step * step]).add(each.outcome, each.calls, each.retried, each.known)
            if each.bucket is not None:
                tally.buckets[each.bucket] += each.calls
        return tallies

    def _rows(self, table: str, condition: str = "true", step: int = WIDTHS[-1]) -> str:
        selects = (
            f"SELECT * FROM {table} WHERE {condition} AND width = {width} AND start >= {low} AND start < {high}"
            for width, low, high in _cover(*self._minutes, [width for width in WIDTHS if not step % width])
        )
        return f"({' UNION ALL '.join(selects)}) AS covering"

    def _records(self, since: int, until: int) -> Iterator[Group]:
        where = f"kind = 'call' AND id >= ? AND id < ? AND {INDEXED}"
        return groups(self.db, _SECOND, where, prefix(since), prefix(until), ROLLUPS.name)

    def _not_yet_counted(self, in_flight: list[CallRecord]) -> Iterator[Group]:
        """Some have ended since they were listed."""
        calls = {call.call_id: call for call in in_flight if self.since <= began(call.call_id) < self.until}
        ids = list(calls)
        for batch in (ids[at : at + 1000] for at in range(0, len(ids), 1000)):
            query = (
                f"SELECT id FROM records WHERE kind = 'call' AND id IN ({', '.join('?' * len(batch))}) AND {INDEXED}"
            )
            for (call_id,) in self.db.bulk(query, *batch, ROLLUPS.name):
                calls.pop(call_id, None)
        for call_id, call in calls.items():
            yield Group(began(call_id), call.tool or "", call.outcome, None, 1, 0, bool(call.effect), call_id)


def began(call_id: str) -> int:
    return int(call_id[:12], 16)


def prefix(milliseconds: int) -> str:
    """Of the ids of calls that began then."""
    return f"{milliseconds:012x}"


def _next(time: int, width: int) -> int:
    return -(-time // width) * width


def _cover(low: int, high: int, widths: list[int]) -> list[tuple[int, int, int]]:
    """The fewest rollups that make up these whole minutes, as ranges of each width."""
    *narrower, width = widths
    first, last = _next(low, width), high // width * width
    if not narrower:
        return [(width, low, high)]
    if first >= last:
        return _cover(low, high, narrower)
    return [*_cover(low, first, narrower), (width, first, last), *_cover(last, high, narrower)]
