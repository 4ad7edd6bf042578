"""Whether two sides differ by more than chance.

Repeats of a task are not independent, so each task gives one observation a side: its mean. If the sides were alike, a
task that both have could as well have differed the other way, and any other task could as well have been on the other
side. The p-value is the chance that such a reshuffle gives as large a difference. It comes from a saddlepoint
approximation, which unlike a normal one holds for few tasks and for rare failures, and needs no sampling.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import erfc, exp, fsum, log, sqrt
from typing import NamedTuple

from callgate_gateway.analysis.evaluation.intervals import Tally

_NEGLIGIBLE = 1e-9
_HALVINGS = 24

_Coins = Counter[tuple[float, float]]  # Each adds its weight with its chance. The sum is taken from its mean.


class Test(NamedTuple):
    p: float  # Two-sided.
    is_higher: bool  # The second side is, task for task.


def randomization_test(first: Mapping[str, Tally], second: Mapping[str, Tally]) -> Test:
    coins: _Coins = Counter()
    seen = 0.0
    for task in first.keys() & second.keys():
        difference, sizes = _mean(second[task]) - _mean(first[task]), (first[task].size, second[task].size)
        # A side with few repeats mostly misses what is rare, so a difference may be the likelier of two unequal ones.
        odds = 1 + (max(sizes) / min(sizes) - 1) / min(sizes)
        coins[round(difference * (1 + odds) / 2, 9), odds / (1 + odds)] += 1
        seen += difference / 2
    only_first, only_second = (
        [_mean(a[task]) for task in a.keys() - b.keys()] for a, b in ((first, second), (second, first))
    )
    if only_first and only_second:
        both = only_first + only_second
        centre, chance = fsum(both) / len(both), len(only_second) / len(both)
        coins.update((value - centre, chance) for value in both)
        seen += fsum(only_second) - centre * len(only_second)
    sign = 1 if seen > 0 else -1
    live = Counter({(sign * weight, chance): n for (weight, chance), n in coins.items() if abs(weight) > _NEGLIGIBLE})
    return Test(min(1, 2 * _upper_tail(live, abs(seen))) if live else 1, seen > 0)


def holm(p_values: Sequence[float], weights: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them all stays under the level that they are held to."""
    adjusted, left, highest = [1.0] * len(p_values), fsum(weights), 0.0
    for index in sorted(range(len(p_values)), key=lambda each: p_values[each] / weights[each]):
        adjusted[index] = highest = min(1, max(highest, p_values[index] * left / weights[index]))
        left -= weights[index]
    return adjusted


def _mean(tally: Tally) -> float:
    return tally.total / tally.size


def _upper_tail(coins: _Coins, seen: float) -> float:
    squares = fsum(n * weight**2 for (weight, _), n in coins.items())
    seen -= fsum(n * abs(weight) ** 3 for (weight, _), n in coins.items()) / squares / 2  # For continuity: half a step.
    spread = sqrt(_cumulants(coins, 0)[2])
    if seen < spread / 10:  # The formula is unstable at the mean.
        return 0.5
    low, high = 0.0, seen / spread**2
    while _cumulants(coins, high)[1] < seen:
        low, high = high, 2 * high
    for _ in range(_HALVINGS):
        tilt = (low + high) / 2
        value, slope, curvature = _cumulants(coins, tilt)
        low, high = (tilt, high) if slope < seen else (low, tilt)
    root = sqrt(2 * (tilt * seen - value))
    z = root + log(tilt * sqrt(curvature) / root) / root  # Barndorff-Nielsen's r*.
    return min(erfc(z / sqrt(2)) / 2, exp(-(root**2) / 2))  # Chernoff's bound always holds.


def _cumulants(coins: _Coins, tilt: float) -> tuple[float, float, float]:
    """The cumulant generating function of the sum, and its first two derivatives."""
    value = slope = curvature = 0.0
    for (weight, chance), n in coins.items():
        power = tilt * weight
        shift = max(power, 0)
        heads, tails = chance * exp(power - shift), (1 - chance) * exp(-shift)
        tilted = heads / (heads + tails)
        value += n * (shift + log(heads + tails) - chance * power)
        slope += n * weight * (tilted - chance)
        curvature += n * weight**2 * tilted * tails / (heads + tails)
    return value, slope, curvature
