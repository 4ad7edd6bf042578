"""The cases that race two contenders for calls a second."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from time import perf_counter
from typing import TypeVar

from redis import Redis

from benchmarks.speed.findings import Figure, Finding, Options, Target, Throughput
from benchmarks.speed.load import Tally, drive, for_seconds
from benchmarks.speed.stage import Server, Stage

T = TypeVar("T")


def in_turns(entrants: Sequence[T], rounds: int) -> list[T]:
    """Every other round is reversed, so that a drift in the machine's speed favours nobody."""
    return [each for number in range(rounds) for each in (entrants[::-1] if number % 2 else entrants)]


@dataclass(frozen=True)
class Lap:
    tally: Tally
    direct: Tally
    cpu_seconds: float
    resident_mib: float


@dataclass(frozen=True)
class Race:
    work: str
    ours: str
    rival: str
    target: Target | None

    async def __call__(self, stage: Stage, options: Options) -> AsyncIterator[Finding]:
        async with stage.serving(self.ours) as ours, stage.serving(self.rival) as rival:
            for server in ours, rival:
                await server.warm_up(options.seconds / 2)
            for connections in options.connections:
                laps: dict[str, list[Lap]] = {self.ours: [], self.rival: []}
                for server in in_turns((ours, rival), options.rounds):
                    laps[server.name].append(await _lap(stage, server, connections, options.seconds))
                for name in laps:
                    yield _summary(name, connections, laps[name])
                yield self._ratio(connections, laps[self.ours], laps[self.rival])
            if ours.redis_port:
                yield await _round_trips(ours, ours.redis_port)

    def _ratio(self, connections: int, ours: list[Lap], rival: list[Lap]) -> Figure:
        rates = [(a.tally.rate, b.tally.rate) for a, b in zip(ours, rival, strict=True)]
        ratios = [a / b for a, b in rates]
        work = f"{self.work}, {connections} connection{'s' * (connections > 1)}"
        basis = f"{self.ours} over {self.rival}; rounds {min(ratios):.2f} to {max(ratios):.2f}"
        return Figure(work, median(ratios), self.target, basis, sum(lap.tally.wrong for lap in ours + rival), rates)


async def _lap(stage: Stage, server: Server, connections: int, seconds: float) -> Lap:
    calls = for_seconds(server.calls(), seconds / 10)
    direct = await drive(stage.upstream.port, server.contender.direct, calls, connections)
    cpu_before = server.process.cpu_seconds()
    tally = await server.drive(for_seconds(server.calls(), seconds), connections)
    if tally.wrong:
        print(f"{server.name}: {tally.wrong} wrong answers. The first: {tally.first_wrong}", file=sys.stderr)
    return Lap(tally, direct, server.process.cpu_seconds() - cpu_before, server.process.resident_mib())


def _summary(name: str, connections: int, laps: list[Lap]) -> Throughput:
    def added_ms(percent: int) -> float:
        return median(lap.tally.percentile(percent) - lap.direct.percentile(percent) for lap in laps) * 1e3

    return Throughput(
        name,
        connections,
        calls_a_second=median(lap.tally.rate for lap in laps),
        added_p50_ms=added_ms(50),
        added_p99_ms=added_ms(99),
        cpu_us_a_call=median(lap.cpu_seconds / lap.tally.correct for lap in laps) * 1e6,
        resident_mib=median(lap.resident_mib for lap in laps),
        upstream_calls_a_second=median(lap.direct.rate for lap in laps),
        wrong=sum(lap.tally.wrong for lap in laps),
    )


async def _round_trips(server: Server, redis_port: int) -> Figure:
    """Counts Redis's reads from its sockets. Its count of commands would include those that a script runs."""
    with Redis("127.0.0.1", redis_port) as redis:

        def reads() -> int:
            return int(redis.info("stats")["total_reads_processed"])

        before, began = reads(), perf_counter()
        tally = await server.drive(islice(server.calls(), 800))
        busy = reads()
        await asyncio.sleep(perf_counter() - began)  # An idle gateway polls Redis too.
        idle = reads()
    under_load, at_rest = busy - before, idle - busy
    basis = f"{under_load:,} socket reads for {tally.correct:,} calls, less {at_rest} in as long at rest"
    # A poll more or less in either span must not decide the verdict.
    trips = round((under_load - at_rest) / tally.correct, 2)
    return Figure("Redis round trips a call, 1 connection", trips, Target("at most", 2), basis, tally.wrong)
