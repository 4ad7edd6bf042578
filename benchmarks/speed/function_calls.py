"""The cases that count the project's Python function calls for one read."""

import asyncio
import json
import os
import signal
from collections import Counter
from collections.abc import AsyncIterator
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

from benchmarks.speed.findings import CONNECTIONS, Figure, Finding, Options, Table, Target
from benchmarks.speed.load import SILENCE_SECONDS, BenchmarkError
from benchmarks.speed.stage import Stage

PACKAGES = ("callgate_gateway", "callgate_registry")
Counts = list[tuple[str, int, str, bool, int]]
"""A function's file, line and name, whether it was resumed or started, and how often."""


async def function_calls(stage: Stage, options: Options) -> AsyncIterator[Finding]:
    reads = options.counted_reads
    for protocol, name, target in ("HTTP API", "callgate-http", Target("at most", 130)), ("MCP", "callgate-mcp", None):
        starts, entries, elsewhere = await _count_reads(stage, options, name)
        work = f"The project's function calls for one read, {protocol}"
        basis = f"{starts.total():,} in {reads:,} reads at {CONNECTIONS} connections"
        yield Figure(work, starts.total() / reads, target, basis)
        basis = f"{entries.total():,} in the same reads; {elsewhere / reads:.0f} a read more in other Python code"
        yield Figure(f"{work}, with each resumption as a call", entries.total() / reads, target, basis)
        if options.by_function:
            rows = [(each, f"{starts[each] / reads:.3f}", f"{n / reads:.3f}") for each, n in entries.most_common()]
            yield Table((f"Function, {protocol}", "Calls a read", "With resumptions"), rows)


async def unused_features(stage: Stage, options: Options) -> AsyncIterator[Finding]:
    """Commits fall at different moments, so two counts of the same deployment differ slightly."""
    beside, alone = [
        (await _count_reads(stage, options, name))[0].total() / options.counted_reads
        for name in ("callgate-beside-others", "callgate-http")
    ]
    work = "Function calls for a plain read, beside tools with `set`, a mask and a shared limit, over those without"
    yield Figure(work, beside / alone, Target("at most", 1.005), f"{beside:.2f} a read, and {alone:.2f}")


async def provenance_calls(stage: Stage, options: Options) -> AsyncIterator[Finding]:
    reads = options.counted_reads
    marked, plain = [
        (await _count_reads(stage, options, name))[0] for name in ("callgate-marked-mail", "callgate-mail")
    ]
    work = "Function calls that provenance adds to a read with a 2 KB result"
    basis = f"{marked.total() / reads:.1f} a read, and {plain.total() / reads:.1f}"
    yield Figure(work, (marked.total() - plain.total()) / reads, None, basis)
    if options.by_function:
        rows = [(each, f"{count / reads:.3f}") for each, count in (marked - plain).most_common()]
        yield Table(("Function", "Calls added to a read"), rows)


async def _count_reads(stage: Stage, options: Options, name: str) -> tuple[Counter[str], Counter[str], int]:
    file, reads = stage.folder / "counts.json", options.counted_reads
    async with stage.serving(name, ["-m", "benchmarks.speed.counter", str(file)]) as server:
        await server.warm_up(options.seconds)
        await asyncio.sleep(options.rest_seconds)
        await take_counts(server.process.pid, file)
        tally = await server.drive(islice(server.calls(), reads), CONNECTIONS)
        if tally.wrong:
            raise BenchmarkError(f"{name}: {tally.wrong} wrong answers. The first: {tally.first_wrong}")
        await asyncio.sleep(options.rest_seconds)
        return by_function(await take_counts(server.process.pid, file))


async def take_counts(pid: int, file: Path) -> Counts:
    """Since they were last taken, from a process that benchmarks.speed.counter runs."""
    file.unlink(missing_ok=True)
    os.kill(pid, signal.SIGUSR1)
    async with asyncio.timeout(SILENCE_SECONDS):
        while not file.exists():
            await asyncio.sleep(0.01)
    return [tuple(row) for row in json.loads(file.read_text())]


def by_function(counts: Counts) -> tuple[Counter[str], Counter[str], int]:
    """The project's calls without resumptions and with them, and the number of all others with them."""
    folders = [Path(spec.origin).parent for spec in map(find_spec, PACKAGES) if spec and spec.origin]
    starts, entries, elsewhere = Counter[str](), Counter[str](), 0
    for file, line, name, resumed, count in counts:
        if folder := next(filter(Path(file).is_relative_to, folders), None):
            function = f"`{Path(file).relative_to(folder.parent)}:{line} {name}`"
            starts[function] += 0 if resumed else count
            entries[function] += count
        else:
            elsewhere += count
    if not entries:
        raise BenchmarkError(f"no function of {' or '.join(PACKAGES)} was seen to run")
    return starts, entries, elsewhere
