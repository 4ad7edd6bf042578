"""Are the console's answers quick on a million calls, and what do they and their indexes cost a tool call?

    python -m benchmarks.audit_review [--calls 1000000] [--database URL] [--folder FOLDER]

A gateway serves a log of simulated calls (benchmarks/audit_log.py). `--database` names an empty PostgreSQL database on
this machine. `--folder` keeps the log, and uses one that is already there. The status is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory, mkdtemp

import aiohttp

from benchmarks.audit_log import FAILING_TOOL, LONG_RUN, NEEDLE, write_log
from benchmarks.audit_scale import run_command
from benchmarks.speed.contenders import CONTENDERS
from benchmarks.speed.deployments import ADMIN_KEY, EMBEDDED
from benchmarks.speed.load import BenchmarkError, for_seconds
from benchmarks.speed.stage import Process, Server, Stage, open_stage, serve_command, unused_port
from callgate_gateway.audit.index import current
from callgate_gateway.audit.indexes import INDEXES
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.sources import Source
from callgate_gateway.config.state_location import STATE_FOLDER

# Each page's address, something that it must show, and its target in milliseconds.
PAGES = {
    "7-day Overview": ("?period=7d", FAILING_TOOL, 300),
    "text search": (f"/calls?search={NEEDLE.lower()}", "tool", 1000),
    "10,000-step run": ("/run?agent={}&run={}".format(*LONG_RUN), "of 10,000", 500),
}
REPEATS = 5
LOAD_SECONDS = 3
COST_CALLS = 20_000
MAX_COST_PERCENT = 10
MAX_ADDED_MS = 10
MAX_MEMORY_RATIO = 1.1

misses: list[str] = []


def report(what: str, value: float, most: float, unit: str, beside: str = "") -> None:
    if value > most:
        misses.append(what)
    print(f"{what:44}{value:9.2f} {unit:3} {'MISSED' if value > most else 'within'} {most:<5} {beside}", flush=True)


@asynccontextmanager
async def serving(stage: Stage, state: Path, database: str | None) -> AsyncIterator[tuple[Server, Path]]:
    folder, port, contender = Path(mkdtemp(dir=stage.folder)), unused_port(), CONTENDERS["callgate-http"]
    config = EMBEDDED.write(folder, f"http://127.0.0.1:{stage.upstream.port}", None)
    more = {"state_dir": str(state)} | ({"audit": {"database": database}} if database else {})
    config.write_text(json.dumps(json.loads(config.read_text()) | more))
    process = Process(serve_command(config, port), port, folder / "gateway.log")
    try:
        await process.listening()
        server = Server("callgate", contender, contender.dialect, process, None)
        await server.drive(islice(server.calls(), 1))
        server.first_answer_seconds = time.perf_counter() - process.began
        yield server, config
    finally:
        process.stop()


def backend_seconds(source: Source) -> float:
    """The processor time of the PostgreSQL process that serves this connection."""
    if source.dialect != "postgres":
        return 0
    stat = Path(f"/proc/{source.query('SELECT pg_backend_pid()')[0][0]}/stat").read_text()
    return sum(map(int, stat.rpartition(")")[2].split()[11:13])) / os.sysconf("SC_CLK_TCK")


def index_all(state: Path, database: str | None, later: int = 0) -> dict[str, tuple[float, float]]:
    """Each index's processor time here and in PostgreSQL. A `later` version is made from the start."""
    seconds = {}
    with AuditReader(state, database) as log:
        for index in INDEXES:
            here, there = time.process_time(), backend_seconds(log.source)
            current(log.source, replace(index, version=index.version + later))
            seconds[index.name] = time.process_time() - here, backend_seconds(log.source) - there
    return seconds


async def measure_cost(stage: Stage, database: str | None) -> None:
    """The gateway's time includes its indexer's, which is measured by indexing the same calls again."""
    async with serving(stage, state := stage.folder / "cost", database) as (server, _):
        await server.warm_up(0.5)
        before = server.cpu_seconds()
        await server.drive(islice(server.calls(), COST_CALLS), 16)
        await asyncio.sleep(2)
        whole = (server.cpu_seconds() - before) / COST_CALLS
    seconds = index_all(state, database, later=1)
    with AuditReader(state, database) as log:
        calls = log.source.query("SELECT count(*) FROM records WHERE kind = 'call'")[0][0]
    here, there = (sum(each) / calls for each in zip(*seconds.values(), strict=True))
    parts = ", ".join(f"{name} {sum(each) / calls * 1e6:.1f}" for name, each in seconds.items())
    beside = f"of {(whole - here) * 1e6:.0f} us a call: {parts}; {there * 1e6:.1f} of that in PostgreSQL"
    report("indexing, of a call's processor time", 100 * (here + there) / (whole - here), MAX_COST_PERCENT, "%", beside)


async def load_page(web: aiohttp.ClientSession, name: str) -> float:
    (address, shown, _), began = PAGES[name], time.perf_counter()
    async with web.get(f"/console{address}") as page:
        if shown not in (text := await page.text()) or page.status != 200:
            raise BenchmarkError(f"{name} answered {page.status} without {shown!r}: {text[-1500:]}")
    return (time.perf_counter() - began) * 1000


async def measure_pages(server: Server) -> None:
    jar = aiohttp.CookieJar(unsafe=True)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{server.process.port}", cookie_jar=jar) as web:
        (await web.post("/console/sign-in", data={"key": ADMIN_KEY}, allow_redirects=False)).raise_for_status()
        for name, (_, _, most) in PAGES.items():
            before = server.cpu_seconds()
            times = [await load_page(web, name) for _ in range(REPEATS)]
            busy = (server.cpu_seconds() - before) / REPEATS * 1000
            report(name, median(times), most, "ms", f"first {times[0]:.0f} ms; the gateway's processor {busy:.0f} ms")
        for name in PAGES:
            alone = await server.drive(for_seconds(server.calls(), LOAD_SECONDS))
            calling = asyncio.create_task(server.drive(for_seconds(server.calls(), LOAD_SECONDS)))
            while not calling.done():
                await load_page(web, name)
            quiet, beside = (tally.percentile(99) * 1000 for tally in (alone, calling.result()))
            slowest = [max(tally.latencies) * 1000 for tally in (alone, calling.result())]
            note = f"p99 {quiet:.1f} to {beside:.1f} ms; slowest {slowest[0]:.0f} to {slowest[1]:.0f} ms"
            report(f"added to a call's p99 by the {name}", beside - quiet, MAX_ADDED_MS, "ms", note)


def measure_export(config: Path) -> None:
    (few, small, _), (many, large, seconds) = (run_command(f"audit export{of}", config) for of in (" --since 1d", ""))
    beside = f"{few:,} calls in {small:.0f} MiB; {many:,} in {large:.0f} MiB and {seconds:.0f} s"
    report("an export's memory, all against a day", large / small, MAX_MEMORY_RATIO, "x", beside)


async def measure(folder: Path, database: str | None, parts: list[str]) -> None:
    async with open_stage() as stage:
        if "cost" in parts:
            await measure_cost(stage, database)
            return
        state = stage.folder / "replica" if database else folder / STATE_FOLDER
        async with serving(stage, state, database) as (server, config):
            print(f"The gateway answered its first call after {server.first_answer_seconds:.1f} s.", flush=True)
            await asyncio.to_thread(index_all, state, database)
            if "pages" in parts:
                await measure_pages(server)
        if "export" in parts:
            measure_export(config)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--database")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--only", choices=["pages", "export"])
    parser.add_argument("--cost", action="store_true", help="measure only what indexing costs calls, on a new log")
    asked = parser.parse_args()
    with TemporaryDirectory(prefix="audit-review-") as temporary:
        folder = (asked.folder or Path(temporary)).resolve()
        if not asked.cost and not (folder / STATE_FOLDER).exists():
            write_log(folder, asked.calls, asked.database)
        parts = ["cost"] if asked.cost else [asked.only] if asked.only else ["pages", "export"]
        asyncio.run(measure(folder, asked.database, parts))
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
