"""The cases that race two contenders for calls a second and for processor time."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from time import perf_counter
from typing import TypeVar

from redis import Redis

from benchmarks.speed.findings import CONNECTIONS, Figure, Finding, Options, Target, Throughput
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
class Cost:
    seconds: float
    """For each correct answer."""
    wrong: int


@dataclass(frozen=True)
class Race:
    work: str
    ours: str
    rival: str
    target: Target | None
    """One of "at least" is for our speed over the rival's, and one of "at most" for our time over the rival's."""
    judged_at: tuple[int, ...] = (CONNECTIONS,)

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
                costs = [[Cost(1 / lap.tally.rate, lap.tally.wrong) for lap in laps[name]] for name in laps]
                yield self.figure("by rates in turns", connections, list(zip(*costs, strict=True)))
                await asyncio.sleep(options.rest_seconds)
                rounds = [await _at_once((ours, rival), connections, options) for _ in range(options.rounds)]
                yield self.figure("by processor time, loaded at once", connections, rounds)
            if ours.redis:
                yield await _round_trips(ours, ours.redis.port)

    def figure(self, measure: str, connections: int, rounds: Sequence[Sequence[Cost]]) -> Figure:
        """Each round has our cost, then the rival's."""
        times = [(ours.seconds * 1e6, rival.seconds * 1e6) for ours, rival in rounds]
        as_time = self.target is not None and self.target.side == "at most"
        ratios = [ours / rival if as_time else rival / ours for ours, rival in times]
        ours_us, rival_us = map(median, zip(*times, strict=True))
        work = f"{self.work}, {connections} connection{'s' * (connections > 1)}"
        return Figure(
            f"{work}: {'time' if as_time else 'speed'} {measure}",
            median(ratios),
            self.target if connections in self.judged_at else None,
            f"{self.ours} {ours_us:,.0f} µs a call, {self.rival} {rival_us:,.0f}; "
            f"rounds {min(ratios):.2f} to {max(ratios):.2f}",
            sum(cost.wrong for each in rounds for cost in each),
            times,
        )


async def _load(server: Server, connections: int, seconds: float) -> Tally:
    tally = await server.drive(for_seconds(server.calls(), seconds), connections)
    if tally.wrong:
        print(f"{server.name}: {tally.wrong} wrong answers. The first: {tally.first_wrong}", file=sys.stderr)
    return tally


async def _lap(stage: Stage, server: Server, connections: int, seconds: float) -> Lap:
    calls = for_seconds(server.calls(), seconds / 10)
    direct = await drive(stage.upstream.port, server.contender.direct, calls, connections)
    cpu_before = server.cpu_seconds()
    tally = await _load(server, connections, seconds)
    return Lap(tally, direct, server.cpu_seconds() - cpu_before, server.process.resident_mib())


async def _at_once(servers: Sequence[Server], connections: int, options: Options) -> list[Cost]:
    """Whatever slows the machine slows both. Their rates would only show how the cores were shared out."""
    before = [server.cpu_seconds() for server in servers]
    tallies = await asyncio.gather(*(_load(server, connections, options.seconds) for server in servers))
    await asyncio.sleep(options.rest_seconds)
    return [
        Cost((server.cpu_seconds() - earlier) / tally.correct, tally.wrong)
        for server, earlier, tally in zip(servers, before, tallies, strict=True)
    ]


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
