"""Estimates with 95% intervals.

Repeats of one task tend to end alike, so the task is the unit. More repeats make each task's own rate more exact, but
only more tasks narrow an interval.
"""

from collections.abc import Collection
from math import sqrt
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)
_STUDENT = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)  # By degrees of freedom, from 1.


class Tally(NamedTuple):
    """One task's observations."""

    total: float
    size: int


class Estimate(NamedTuple):
    value: float
    low: float | None  # None where one task is too few to say.
    high: float | None


def wilson(rate: float, n: float) -> tuple[float, float]:
    """Wilson's interval, which stays sound at 0 and 1."""
    centre = (rate + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    reach = _Z * sqrt(rate * (1 - rate) / n + _Z**2 / (4 * n**2)) / (1 + _Z**2 / n)
    return max(0, min(rate, centre - reach)), min(1, max(rate, centre + reach))


def share(tallies: Collection[Tally]) -> Estimate:
    """Of observations that are 0 or 1. The sample's size is Kish's: the number of tasks, or less if a few dominate."""
    size = sum(tally.size for tally in tallies)
    rate = sum(tally.total for tally in tallies) / size
    return Estimate(rate, *wilson(rate, size**2 / sum(tally.size**2 for tally in tallies)))


def mean(tallies: Collection[Tally]) -> Estimate:
    """Of amounts that are never negative: Student's interval, from how much the tasks differ."""
    tasks, size = len(tallies), sum(tally.size for tally in tallies)
    value = sum(tally.total for tally in tallies) / size
    if tasks < 2:
        return Estimate(value, None, None)
    squares = sum((tally.total - value * tally.size) ** 2 for tally in tallies)
    reach = student(tasks - 1) * sqrt(squares * tasks / (tasks - 1)) / size
    return Estimate(value, max(0, value - reach), value + reach)


def student(degrees: int) -> float:
    """How many standard errors a 95% interval reaches each way."""
    if degrees <= len(_STUDENT):
        return _STUDENT[degrees - 1]
    return _Z + (_Z**3 + _Z) / (4 * degrees) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * degrees**2)
