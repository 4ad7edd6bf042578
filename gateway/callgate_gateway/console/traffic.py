"""Recent calls, summed up for the overview's charts."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from math import ceil, floor, log10
from typing import NamedTuple

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.outcomes import tone
from callgate_gateway.audit.reader import AuditReader

MAX_CALLS = 5_000
_MAX_BARS = 48
_MIN_BARS = 24
_BAR_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14_400, 21_600, 86_400)


class _Sample(NamedTuple):
    time: float
    tool: str | None
    outcome: str
    attempts: int
    duration_ms: float | None


@dataclass
class CallStats:
    tones: Counter[str] = field(default_factory=Counter)
    durations_ms: list[float] = field(default_factory=list)  # Of calls that were sent; a refusal takes no time.

    @property
    def calls(self) -> int:
        return self.tones.total()

    def percentile(self, share: float) -> float | None:
        return sorted(self.durations_ms)[ceil(share * len(self.durations_ms)) - 1] if self.durations_ms else None

    def add(self, sample: _Sample) -> None:
        self.tones[tone(sample.outcome)] += 1
        if sample.attempts and sample.duration_ms is not None:
            self.durations_ms.append(sample.duration_ms)


class Traffic:
    def __init__(self, samples: list[_Sample], now: float, *, cut_short: bool) -> None:
        self.cut_short = cut_short  # The period has more calls than were read.
        # The charts begin at the first call read: time that was not read must not look quiet.
        start = min([now, *(sample.time for sample in samples)])
        step = next((step for step in _BAR_SECONDS if now - start < step * _MAX_BARS), _BAR_SECONDS[-1])
        first, last = int(start // step), int(now // step)
        if not cut_short:
            first = min(first, last - _MIN_BARS + 1)
        self.bar_seconds = step
        self.bars = {float(number * step): CallStats() for number in range(first, last + 1)}  # By when each starts.
        self.whole, tools = CallStats(), defaultdict[str, CallStats](CallStats)
        for sample in samples:
            self.whole.add(sample)
            self.bars[min(sample.time, now) // step * step].add(sample)  # Another replica's clock may be ahead.
            if sample.tool:
                tools[sample.tool].add(sample)
        self.tools = sorted(tools.items(), key=lambda pair: -pair[1].calls)  # The busiest first.
        self.outcomes = Counter(sample.outcome for sample in samples).most_common()
        self.saved_by_retry = sum(sample.attempts > 1 and tone(sample.outcome) == "good" for sample in samples)

    @property
    def calls_axis(self) -> float:
        return _round_up(max(bar.calls for bar in self.bars.values()))

    @property
    def latency_axis(self) -> float:
        return _round_up(max(bar.percentile(0.95) or 0 for bar in self.bars.values()))


def read_traffic(log: AuditReader, since: float, now: float) -> Traffic:
    samples = [
        _Sample(datetime.fromisoformat(call.time).timestamp(), call.tool, call.outcome, call.attempts, call.duration_ms)
        for call in islice(log.calls(Filter(since=since), newest_first=True), MAX_CALLS + 1)
    ]
    return Traffic(samples[:MAX_CALLS], now, cut_short=len(samples) > MAX_CALLS)


def _round_up(value: float) -> float:
    """The top of an axis, whose half is a round number too."""
    scale = 10.0 ** floor(log10(max(value, 1)))
    return next(top * scale for top in (2, 4, 6, 8, 10) if top * scale >= value)
