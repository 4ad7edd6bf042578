"""A period's calls over time, for the overview's charts."""

from math import floor, log10

from callgate_gateway.audit.periods import Period, Tally, began
from callgate_gateway.core.clock import timestamp

_MAX_BARS = 48
_MIN_BARS = 15
_BAR_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 3600, 7200, 14_400, 21_600, 86_400)
_FEW_CALLS = 5000  # Bars of under a minute are counted from the records themselves.


class Traffic:
    def __init__(self, period: Period, calls: int) -> None:
        self._since, self._until = period.since / 1000, period.until / 1000
        # A log that is younger than the period fills the chart.
        oldest = period.db.query("SELECT min(id) FROM records WHERE kind = 'call'")[0][0]
        end = (period.until - 1) // 1000
        start = max(period.since, began(oldest)) // 1000 if oldest else end
        self.first_call = timestamp(began(oldest) / 1000) if oldest and began(oldest) > period.since else None
        steps = [step for step in _BAR_SECONDS if step >= 60 or calls <= _FEW_CALLS]
        self.bar_seconds = step = next((step for step in steps if end - start < step * _MAX_BARS), steps[-1])
        tallies = period.by_time(step * 1000)
        first = min(start // step, end // step - _MIN_BARS + 1, *(time // 1000 // step for time in tallies))
        starts = range(first * step, end + 1, step)
        self.bars = {float(time): tallies.get(time * 1000) or Tally() for time in starts}  # By when each starts.

    def bounds(self, start: float) -> dict[str, str]:
        """For a search of one bar's calls."""
        since, until = max(start, self._since), min(start + self.bar_seconds, self._until)
        return {"since": timestamp(since), "until": timestamp(until)}

    @property
    def calls_axis(self) -> float:
        return _round_up(max(bar.calls for bar in self.bars.values()))

    @property
    def latency_axis(self) -> float:
        return _round_up(max(bar.percentile(0.95) or 0 for bar in self.bars.values()))


def _round_up(value: float) -> float:
    """The top of an axis, whose half is a round number too."""
    scale = 10.0 ** floor(log10(max(value, 1)))
    return next(top * scale for top in (2, 4, 6, 8, 10) if top * scale >= value)
