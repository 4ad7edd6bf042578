"""What a case reports."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

CONNECTIONS = 16
"""The load for which the targets are set."""


@dataclass(frozen=True)
class Options:
    rounds: int = 5
    seconds: float = 1.5
    connections: tuple[int, ...] = (1, CONNECTIONS)
    memory_calls: int = 500_000
    counted_reads: int = 4000
    refusals: int = 400
    by_function: bool = False
    rest_seconds: float = 0.5
    """After a load, so that the work which a gateway leaves to a timer is counted."""


@dataclass(frozen=True)
class Target:
    side: Literal["at least", "at most", "under"]
    bound: float

    def met_by(self, value: float) -> bool:
        return {"at least": value >= self.bound, "at most": value <= self.bound, "under": value < self.bound}[self.side]


@dataclass(frozen=True)
class Figure:
    work: str
    value: float
    target: Target | None
    basis: str
    """The measurements that it comes from."""
    wrong: int = 0
    """Answers that were left out."""
    samples: list[Any] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "" if not self.target else "met" if self.target.met_by(self.value) else "missed"


@dataclass(frozen=True)
class Throughput:
    """One contender at one number of connections. Each number but `wrong` is the median of the rounds."""

    contender: str
    connections: int
    calls_a_second: float
    added_p50_ms: float
    added_p99_ms: float
    cpu_us_a_call: float
    resident_mib: float
    upstream_calls_a_second: float
    wrong: int


@dataclass(frozen=True)
class Table:
    """The detail behind a figure."""

    heading: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]


Finding = Figure | Throughput | Table
