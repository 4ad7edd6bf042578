"""Runs one contender and the upstream for a profiler, and loads them."""

import argparse
import asyncio
import shlex
import sys
from pathlib import Path

from benchmarks.speed.command import at_least, run
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.load import drive, for_seconds, open_session
from benchmarks.speed.stage import open_stage
from benchmarks.speed.traffic import calls

MODULE = "benchmarks.speed.profiling"


async def serve(name: str, cprofile: Path | None, connections: int, seconds: float | None) -> None:
    python_options = ["-m", "cProfile", "-o", str(cprofile.resolve())] if cprofile else []
    async with open_stage() as stage, stage.serving(name, python_options) as server:
        await server.warm_up(0.2)
        process = server.process
        print(f"{name} is process {process.pid}, on port {process.port}. Its files are in {process.log.parent}")
        if seconds:
            await load(name, process.port, connections, seconds)
            return
        command = [sys.executable, "-m", MODULE, "load", name, str(process.port), "--connections", str(connections)]
        print(f"Load it with: {shlex.join(command)} --seconds 10", flush=True)
        await asyncio.Event().wait()


async def load(name: str, port: int, connections: int, seconds: float) -> None:
    contender = CONTENDERS[name]
    dialect = await open_session(port, contender.dialect)
    tally = await drive(port, dialect, for_seconds(calls(contender.tools), seconds), connections)
    print(
        f"{tally.correct:,} calls, {tally.rate:,.0f} a second, p50 {tally.percentile(50) * 1e3:.2f} ms, "
        f"p99 {tally.percentile(99) * 1e3:.2f} ms, {tally.wrong} wrong {tally.first_wrong}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(f"python -m {MODULE}", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    serving = commands.add_parser("serve", help="run until SIGINT or SIGTERM, and print the command that loads it")
    loading = commands.add_parser("load", help="load a contender that `serve` runs")
    for each in serving, loading:
        each.add_argument("contender", choices=CONTENDERS)
        each.add_argument("--connections", type=at_least(1), default=16, metavar="N")
    serving.add_argument("--cprofile", type=Path, metavar="FILE", help="profile its main thread, from its start")
    serving.add_argument("--seconds", type=at_least(0.1), metavar="S", help="load it for this long, then stop")
    loading.add_argument("port", type=int)
    loading.add_argument("--seconds", type=at_least(0.1), default=10, metavar="S")
    given = parser.parse_args()
    if given.command == "serve":
        run(serve(given.contender, given.cprofile, given.connections, given.seconds))
    else:
        run(load(given.contender, given.port, given.connections, given.seconds))


if __name__ == "__main__":
    main()
