"""What happened in a period: the one answer behind the overview, `GET /admin/summary` and `callgate audit summary`."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from callgate_gateway.audit import failing
from callgate_gateway.audit.failing import Failing
from callgate_gateway.audit.filters import Filter, read_filter
from callgate_gateway.audit.index import current
from callgate_gateway.audit.periods import Period, Tally, began
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.rollups import EVERY_TOOL, ROLLUPS
from callgate_gateway.core.call import id_prefix
from callgate_gateway.core.clock import timestamp


class Figures(msgspec.Struct):
    """The counts are exact. The latencies are of calls that were sent, and within 5%."""

    calls: int
    succeeded: int
    waiting: int
    refused: int
    failed: int
    saved_by_retry: int
    outcomes: dict[str, int]
    p50_ms: float | None
    p95_ms: float | None
    p99_ms: float | None


class Summary(msgspec.Struct):
    since: str
    until: str  # Exclusive.
    pruned_before: str | None  # Set if the period reaches back past a prune.
    total: Figures
    failing: list[Failing]  # Now, among the tools with a failure in the period.
    failing_count: int
    tools: dict[str, Figures]  # Those that are failing, then the busiest. Names that callers made up are left out.
    tool_count: int


def read_period(since: str | None, until: str | None, now: float) -> tuple[int, int]:
    """In milliseconds, from times as a search takes them. By default it is the last day. Raises ValueError."""
    where = read_filter({"since": since or "24h", "until": until}, now)
    low, high = where.ids()
    end = began(id_prefix(now)) + 1
    end = min(end, began(high)) if until else end
    return min(began(low), end), end


@contextmanager
def open_period(log: AuditReader, since: int, until: int) -> Iterator[Period]:
    """Raises CatchingUp."""
    in_flight = log.unsettled(Filter())  # First, so that a call that ends meanwhile is in one or the other.
    with (db := current(log.source, ROLLUPS)).snapshot():
        yield Period(db, since, until, in_flight)


def summarize(log: AuditReader, period: Period, most_tools: int) -> Summary:
    """Its two lists are cut to `most_tools`, and its figures never are."""
    tallies, total = period.by_tool(), Tally()
    for tally in tallies.values():
        total.outcomes.update(tally.outcomes)
        total.saved_by_retry += tally.saved_by_retry
    known = {tool: tally for tool, tally in tallies.items() if tally.known}
    latest = failing.latest_calls(period.db)
    failures = {tool: failed for tool in known.keys() & latest if (failed := known[tool].tones["failed"])}
    shown = sorted(known, key=lambda tool: (-failures.get(tool, 0), -known[tool].calls, tool))[:most_tools]
    for tool, buckets in period.latencies(shown).items():
        (total if tool == EVERY_TOOL else known[tool]).buckets = buckets
    described = (failing.describe(period.db, tool, *latest[tool]) for tool in shown if tool in failures)
    return Summary(
        since=timestamp(period.since / 1000),
        until=timestamp(period.until / 1000),
        pruned_before=log.pruned_before(period.since / 1000),
        total=_figures(total),
        failing=list(filter(None, described)),
        failing_count=len(failures),
        tools={tool: _figures(known[tool]) for tool in shown},
        tool_count=len(known),
    )


def read_summary(log: AuditReader, since: int, until: int, most_tools: int) -> Summary:
    with open_period(log, since, until) as period:
        return summarize(log, period, most_tools)


def _figures(tally: Tally) -> Figures:
    tones, outcomes = tally.tones, dict(tally.outcomes.most_common())
    counts = tally.calls, tones["good"], tones["waiting"], tones["refused"], tones["failed"], tally.saved_by_retry
    return Figures(*counts, outcomes, tally.percentile(0.5), tally.percentile(0.95), tally.percentile(0.99))
