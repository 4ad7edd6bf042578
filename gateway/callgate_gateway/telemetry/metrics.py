"""Plain counters, cheap enough to add to on every call. Only a scrape turns them into metrics."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace

from callgate_gateway.audit.records import CallRecord

NO_TOOL = "(unknown)"  # No tool can have this name.
BUCKETS_MS = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000)


@dataclass(slots=True)
class ToolMetrics:
    outcomes: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BUCKETS_MS) + 1))  # Not cumulative.
    total_ms: float = 0
    retries: int = 0
    repairs: int = 0

    def copy(self) -> "ToolMetrics":
        return replace(self, outcomes=self.outcomes.copy(), buckets=self.buckets.copy())


class Metrics:
    def __init__(self) -> None:
        self.tools: defaultdict[str, ToolMetrics] = defaultdict(ToolMetrics)
        self.events: defaultdict[str, int] = defaultdict(int)
        self.unauthenticated = 0

    def count_call(self, record: CallRecord) -> None:
        # A record has an effect only if its tool exists. Any other name is the agent's invention.
        tool = self.tools[(record.effect and record.tool) or NO_TOOL]
        duration_ms = record.duration_ms or 0
        tool.outcomes[record.outcome] += 1
        tool.buckets[bisect_left(BUCKETS_MS, duration_ms)] += 1
        tool.total_ms += duration_ms
        if record.attempts > 1:
            tool.retries += record.attempts - 1
        if record.repaired:
            tool.repairs += 1

    def keep_only(self, tools: Container[str]) -> None:
        """An upstream that keeps renaming its tools must not grow the series without end."""
        for name in [name for name in self.tools if name not in tools and name != NO_TOOL]:
            del self.tools[name]
