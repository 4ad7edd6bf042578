"""Cells of the tables, with 95% intervals."""

from collections.abc import Iterable, Sequence

from benchmarks.long_runs.intervals import mean, percent


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} of {len(flags)}, {percent(flags):.0f}%" if flags else "none"


def gain(flags: Sequence[bool], baseline: Sequence[bool]) -> str:
    """In percentage points. Each case is compared with itself, since every arm has the same cases."""
    changes = [100 * (flag - base) for flag, base in zip(flags, baseline, strict=True)]
    return f"{mean(changes):+.0f}, won {changes.count(100)}, lost {changes.count(-100)}" if any(changes) else "same"


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))
