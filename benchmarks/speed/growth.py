"""The cases that ask how cost grows: with a run's length, a result's size and the calls served."""

from collections.abc import AsyncIterator, Iterator
from itertools import islice
from statistics import median

from benchmarks.speed.findings import Figure, Options, Target
from benchmarks.speed.load import Tally
from benchmarks.speed.service import ROW_BYTES
from benchmarks.speed.stage import Server, Stage
from benchmarks.speed.throughput import in_turns
from benchmarks.speed.traffic import CALLS_A_RUN, Call

LONG_RUN = 10_000
STRETCH = 10
STRETCHES = 20
MEMORY_SAMPLES = 50
WARM_UP_SAMPLES = 10
FLAT = Target("at most", 1.05)


def _one_run(server: Server) -> Iterator[Call]:
    calls = server.calls()
    run = next(calls).run
    return (call._replace(run=run) for call in calls)


async def long_run(stage: Stage, options: Options) -> AsyncIterator[Figure]:
    """Ten calls of one run, all within 100 of its 10,000th, take turns with calls 6 to 15 of a new run."""
    rounds, wrong = [], 0
    async with stage.serving("callgate-http") as server:
        for _ in range(options.rounds):
            old, early, late = _one_run(server), Tally(), Tally()
            wrong += (await server.drive(islice(old, LONG_RUN - STRETCH * STRETCHES // 2), 16)).wrong
            for _ in range(STRETCHES):
                young = _one_run(server)
                wrong += (await server.drive(islice(young, STRETCH // 2))).wrong
                for calls, total in (young, early), (old, late):
                    tally = await server.drive(islice(calls, STRETCH))
                    total.latencies += tally.latencies
                    wrong += tally.wrong
            rounds.append((late.percentile(50) * 1e3, early.percentile(50) * 1e3))
    yield _time_ratio("The 10,000th call of a run over the 10th", rounds, Target("at most", 1.2), wrong)


async def large_result(stage: Stage, options: Options) -> AsyncIterator[Figure]:
    for protocol, name in ("HTTP API", "callgate-http"), ("MCP", "callgate-mcp"):
        times: dict[int, list[float]] = {10: [], 1: []}
        wrong = 0
        async with stage.serving(name) as server:
            for megabytes in in_turns(list(times), options.rounds + 1):
                size = {"rows": megabytes * 10**6 // ROW_BYTES}
                calls = (call._replace(arguments=call.arguments | size) for call in server.calls())
                tally = await server.drive(islice(calls, 3))
                times[megabytes].append(tally.percentile(50) * 1e3)
                wrong += tally.wrong
        after_warm_up = list(zip(times[10], times[1], strict=True))[1:]
        yield _time_ratio(f"A 10 MB result over a 1 MB one, {protocol}", after_warm_up, Target("at most", 12), wrong)


def _time_ratio(work: str, rounds: list[tuple[float, float]], target: Target, wrong: int) -> Figure:
    more, less = map(median, zip(*rounds, strict=True))
    return Figure(work, median(a / b for a, b in rounds), target, f"{more:,.2f} ms over {less:,.2f} ms", wrong, rounds)


async def memory(stage: Stage, options: Options) -> AsyncIterator[Figure]:
    """New runs begin throughout, so what is kept for each run shows as growth. The first fifth is the warm-up."""
    samples, correct, wrong = [], 0, 0
    async with stage.serving("callgate-http") as server:
        calls = server.calls()
        for _ in range(MEMORY_SAMPLES):
            tally = await server.drive(islice(calls, options.memory_calls // MEMORY_SAMPLES), 16)
            correct, wrong = correct + tally.correct, wrong + tally.wrong
            samples.append((correct, server.process.resident_mib()))
    sizes = [size for _, size in samples]
    work = f"Memory over {correct:,} calls in {correct // CALLS_A_RUN:,} runs"
    warm, last = sizes[WARM_UP_SAMPLES - 1], sizes[-1]
    yield Figure(f"{work}, at the end over after warm-up", last / warm, FLAT, f"{last:.1f} MiB over {warm:.1f} MiB")
    basis = "at each fifth: " + ", ".join(f"{size:.1f}" for size in sizes[WARM_UP_SAMPLES - 1 :: WARM_UP_SAMPLES])
    yield Figure(f"{work}, highest in MiB", max(sizes), Target("under", 150), basis, wrong, samples)
