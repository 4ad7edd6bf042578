"""Estimates with 95% intervals."""

from collections.abc import Sequence
from math import sqrt
from random import Random
from statistics import NormalDist, fmean, quantiles
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_RESAMPLES = 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}} to {self.high:{spec}})"


def percent(flags: Sequence[bool]) -> Estimate:
    """Wilson's interval, which stays sound at 0% and 100%."""
    n, share = len(flags), fmean(flags)
    centre = (share + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    reach = _Z * sqrt(share * (1 - share) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return Estimate(100 * share, 100 * max(0, centre - reach), 100 * min(1, centre + reach))


def mean(values: Sequence[int]) -> Estimate:
    """A percentile bootstrap, since a few tasks hold most of the total."""
    random = Random(0)
    cuts = quantiles((fmean(random.choices(values, k=len(values))) for _ in range(_RESAMPLES)), n=40)
    return Estimate(fmean(values), cuts[0], cuts[-1])
