"""Measuring a cell, and printing the table with its worst gaps."""

from collections.abc import Iterator
from statistics import median
from time import perf_counter

from benchmarks.features.deployment import SIZES
from benchmarks.features.features import FEATURES
from benchmarks.features.scene import Scene, Trial
from benchmarks.features.ways import WAYS
from benchmarks.speed.load import BenchmarkError

Cell = tuple[str, str, str]
"""A feature, a way in and a size."""

_HEADINGS = {"http": "HTTP", "mcp": "MCP", "legacy": "Legacy MCP", "stdio": "stdio"}


def milliseconds(scene: Scene, feature: str, way: str, seconds: float) -> float:
    """The median of the trials that fit in that time. The first only warms up, unless each starts a process."""

    def attempt() -> float:
        try:
            FEATURES[feature].use(trial := Trial(scene, scene.ways[way]))
        except BenchmarkError as error:
            raise BenchmarkError(f"{feature} by {way}: {error}") from None
        return trial.seconds * 1000

    end, samples = perf_counter() + seconds, [attempt()]
    while way != "command" and (len(samples) < 2 or perf_counter() < end):
        samples.append(attempt())
    return median(samples[1:] or samples)


def report(times: dict[Cell, float]) -> Iterator[str]:
    measured = {name for cell in times for name in cell}
    features, ways, sizes = ([name for name in names if name in measured] for names in (FEATURES, WAYS, SIZES))
    yield f"Milliseconds of processor time: {' / '.join(sizes)}.\n"
    yield "| Feature | " + " | ".join(map(_heading, ways)) + " |"
    yield "|---|" + "--:|" * len(ways)
    for feature in features:
        cells = ([times[feature, way, size] for size in sizes if (feature, way, size) in times] for way in ways)
        yield f"| {FEATURES[feature].title} | " + " | ".join("/".join(map(_rounded, each)) for each in cells) + " |"
    over_http = {
        (feature, way, size): time / times[feature, "http", size]
        for (feature, way, size), time in times.items()
        if way not in ("http", "command") and (feature, "http", size) in times
    }
    over_write = {
        (feature, way, size): time / times["write", way, size]
        for (feature, way, size), time in times.items()
        if way == "http" and feature not in ("write", "rollback") and ("write", way, size) in times
    }
    yield from _worst("The worst gap between ways in, leaving out commands,", over_http, "its time by HTTP")
    yield from _worst("The dearest feature, leaving out a whole rollback,", over_write, "a write of that size")


def _worst(subject: str, ratios: dict[Cell, float], basis: str) -> Iterator[str]:
    if ratios:
        feature, way, size = cell = max(ratios, key=ratios.__getitem__)
        named = f"{FEATURES[feature].title} ({_heading(way)}, {size})"
        yield f"\n{subject} is {named}, at {ratios[cell]:.1f} times {basis}."


def _heading(way: str) -> str:
    return _HEADINGS.get(way, way.title())


def _rounded(time: float) -> str:
    return f"{time:.1f}" if time < 9.95 else f"{time:.0f}"
