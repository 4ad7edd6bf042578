"""Does reading the audit log cost the same on a million calls as on 100,000?

    python benchmarks/audit_scale.py [--calls 100000]

Two logs of simulated calls, one ten times as long, are written through `AuditLog` into a temporary folder. The status
is 1 if a query takes over twice as long on the longer one, or a command's peak memory grows by over a tenth.

A query's time is the least processor time of nine tries, with the logs taking turns and the files cached. A page is 50
calls, filtered by every combination of agent, run, tool and outcome. Each row is the query of its kind with the worst
ratio.
"""

import argparse
import asyncio
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, EventRecord
from callgate_gateway.audit.run_index import RunFilter
from callgate_gateway.config.state_location import STATE_FOLDER
from callgate_gateway.core.call import IMPLICIT_RUN, id_prefix, new_id
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.outcome import Try

GROWTH = 10
MAX_TIME_RATIO = 2
MAX_MEMORY_RATIO = 1.1
PAGE = 50
REPEATS = 9
END = 1_700_000_000
CALLS_A_SECOND = 10
RUN_CALLS, RUNS_AT_ONCE = 20, 10
BATCH = RUN_CALLS * RUNS_AT_ONCE

COMMON = {"agent": "agent0", "run_id": IMPLICIT_RUN, "tool": "tool0", "outcome": "success"}
RARE = {"agent": "rare_agent", "run_id": "rare_run", "tool": "rare_tool", "outcome": "invalid_output"}
# Each is common, and they meet only in the oldest calls: an agent that once used another's tool, say.
APART = {"agent": "agent1", "run_id": IMPLICIT_RUN, "tool": "tool4", "outcome": "denied"}
COMMANDS = ("audit export", "audit export --format csv", "audit verify", "runs report --json")

# A child's peak starts at its parent's size, so a small process stands between this one and the command.
_MEASURE = """
import resource, subprocess, sys
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE) as command:
    lines = sum(1 for _ in command.stdout)
print(lines, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(command.returncode)
"""

Query = Callable[[AuditReader], int]  # Returns how many rows it got.


def planted() -> list[dict[str, str]]:
    """The oldest calls of both logs. Rare values are as few in the longer one, and as far back as they can be."""
    halted = COMMON | {"run_id": "halted_run", "outcome": "halted"}
    return [*(COMMON | {name: value} for name, value in RARE.items()), RARE, APART, halted] * 10


def ordinary(number: int, chance: random.Random) -> dict[str, str]:
    slot = number % RUNS_AT_ONCE
    agent = slot % 5
    tool = chance.randrange(4 if agent == 1 else 8)
    failures = ["invalid_arguments", "upstream_failed", *(["denied"] if agent != 1 and tool != 4 else [])]
    outcome = chance.choice(failures) if chance.random() < 0.15 else "success"
    implicit = slot == 0 and tool != 4 and outcome != "denied"
    run_id = IMPLICIT_RUN if implicit else f"run{number // BATCH}-{slot}"
    return {"agent": f"agent{agent}", "run_id": run_id, "tool": f"tool{tool}", "outcome": outcome}


async def write_call(log: AuditLog, now: float, number: int, fields: dict[str, str]) -> None:
    asked = {"call_id": new_id(now), "time": timestamp(now), "arguments": {"query": f"invoice {number}", "limit": 20}}
    asked |= {"door": "http", "version": "0" * 12, "upstream": "api", "effect": "read", "rule": "everything", **fields}
    if fields["outcome"] in ("success", "upstream_failed", "invalid_output"):
        await log.begin(CallRecord(kind="intent", executed="unknown", **asked | {"outcome": "running"}), synced=False)
        asked |= {"attempts": 1, "tries": [Try(fields["outcome"], 12.5)]}
    record = CallRecord(kind="call", executed="yes" if "tries" in asked else "no", duration_ms=13.0, **asked)
    if record.outcome == "success":
        record.result = {"total": number, "currency": "EUR", "status": "paid"}
    else:
        record.error = {"code": record.outcome, "message": "A simulated failure."}
    await log.end(record)


async def write_log(folder: Path, calls: int) -> Path:
    folder.mkdir()
    log, chance, oldest = AuditLog(folder / STATE_FOLDER), random.Random(0), planted()

    def event(now: float, action: str, **detail: object) -> asyncio.Future[None]:
        record = EventRecord(event_id=new_id(now), time=timestamp(now), operator=None, action=action, detail=detail)
        return asyncio.ensure_future(log.end(record))

    await log.start()
    await event(END - calls / CALLS_A_SECOND - 1, "halt", id="h", scope="agent", name="agent0", agent=None)
    for start in range(0, calls, BATCH):
        numbers = range(start, min(start + BATCH, calls))
        times = [END - (calls - number) / CALLS_A_SECOND for number in numbers]
        batch = [oldest[number] if number < len(oldest) else ordinary(number, chance) for number in numbers]
        runs = sorted({(each["agent"], each["run_id"]) for each in batch if each["run_id"] != IMPLICIT_RUN})
        await asyncio.gather(
            *(event(times[0], "run_opened", agent=a, run_id=r, goal="Find it.", parent=None) for a, r in runs),
            *map(partial(write_call, log), times, numbers, batch),
            *(event(times[-1] + 0.05, "run_ended", agent=a, run_id=r, status="failed") for a, r in runs),
        )
    await log.close()
    config = folder / "callgate.yaml"
    config.write_text("{}")
    return config


def page(**where: object) -> Query:
    return lambda log: len(list(islice(log.calls(Filter(**where), newest_first=True), PAGE)))


def timeline(agent: str, run_id: str, last: int | None = None) -> Query:
    return lambda log: len(read_story(log, agent, run_id, last=last).steps)


def queries(calls: int) -> Iterator[tuple[str, str, Query]]:
    yield "page", "no filter", page()
    yield "page", "since", page(since=END - 600)
    yield "page", "cursor", page(before=id_prefix(END - calls / CALLS_A_SECOND / 2))
    yield "page", "since, agent and tool", page(since=END - 600, agent="agent0", tool="tool0")
    for names in (names for size in range(1, 5) for names in combinations(COMMON, size)):
        label, common = " + ".join(names), {name: COMMON[name] for name in names}
        yield "common values", label, page(**common)
        for name in names:
            yield "a rare value", f"{label}, rare {name}", page(**common | {name: RARE[name]})
        if len(names) > 1:
            yield "common values that rarely meet", label, page(**{name: APART[name] for name in names})
    for name in COMMON:
        yield "an absent value", name, page(**COMMON | {name: "absent"})
    yield "timeline", "a run of 20 calls", timeline("agent2", "run3-2")
    yield "timeline", "the implicit run's latest 200", timeline("agent0", IMPLICIT_RUN, 200)
    yield "timeline", "a rare agent's implicit run", timeline("rare_agent", IMPLICIT_RUN, 200)
    yield "timeline", "a halted run", timeline("agent0", "halted_run")
    yield "recent runs", "of all agents", lambda log: len(recent_runs(log).runs)
    yield "recent runs", "of a rare agent", lambda log: len(recent_runs(log, RunFilter("rare_agent")).runs)


def time_query(query: Query, configs: list[Path]) -> tuple[list[float], list[int]]:
    """The least CPU time and the rows on each log. The logs take turns, and each try opens a new reader."""
    best, rows = [float("inf")] * len(configs), [0] * len(configs)
    for _ in range(REPEATS):
        for index, config in enumerate(configs):
            with AuditReader(config.parent / STATE_FOLDER) as log:
                began = time.process_time()
                rows[index] = query(log)
                best[index] = min(best[index], time.process_time() - began)
    return best, rows


def run_command(command: str, config: Path) -> tuple[int, float, float]:
    """The lines that it printed, its peak resident memory in MiB, and its seconds."""
    callgate = [sys.executable, "-m", "callgate_gateway.cli", *command.split(), "-c", str(config)]
    began = time.perf_counter()
    lines, peak = map(int, subprocess.check_output([sys.executable, "-S", "-c", _MEASURE, *callgate]).split())
    return lines, peak / (1 << (20 if sys.platform == "darwin" else 10)), time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=100_000, help="in the shorter log")
    calls, misses = parser.parse_args().calls, 0

    def verdict(ratio: float, most: float) -> str:
        nonlocal misses
        misses += ratio > most
        return f"x{ratio:.2f}{'  MISSED' if ratio > most else ''}"

    with TemporaryDirectory(prefix="audit-scale-") as folder:
        configs = [asyncio.run(write_log(Path(folder) / str(size), size)) for size in (calls, calls * GROWTH)]
        print(f"{calls:,} calls, then {calls * GROWTH:,}")
        for group, label, query in sorted(queries(calls), key=lambda each: each[0]):
            (short, long), rows = time_query(query, configs)
            times = f"{short * 1000:8.2f} {long * 1000:8.2f} ms  {rows[0]:3} {rows[1]:3} rows"
            print(f"{f'{group}: {label}':66}{times}  {verdict(long / short, MAX_TIME_RATIO)}", flush=True)
        for command in COMMANDS:
            lines, peaks, seconds = zip(*(run_command(command, config) for config in configs), strict=True)
            figures = (
                f"{peaks[0]:.1f} {peaks[1]:.1f} MiB  {seconds[0]:.0f} {seconds[1]:.0f} s  {lines[0]} {lines[1]} lines"
            )
            print(f"{command:28}{figures}  {verdict(peaks[1] / peaks[0], MAX_MEMORY_RATIO)}", flush=True)
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
