"""Estimates with 95% intervals, for tasks that each run once."""

from collections.abc import Sequence
from random import Random
from statistics import fmean, quantiles
from typing import NamedTuple

from callgate_gateway.analysis.evaluation.intervals import wilson

_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def percent(flags: Sequence[bool]) -> Estimate:
    rate = fmean(flags)
    low, high = wilson(rate, len(flags))
    return Estimate(100 * rate, 100 * low, 100 * high)


def mean(values: Sequence[int]) -> Estimate:
    """A percentile bootstrap, since a few tasks hold most of the total."""
    random = Random(0)
    cuts = quantiles((fmean(random.choices(values, k=len(values))) for _ in range(_RESAMPLES)), n=40)
    return Estimate(fmean(values), cuts[0], cuts[-1])
