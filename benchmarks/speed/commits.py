"""The case that counts SQLite's commits for a refusal, from outside the gateway."""

import asyncio
import struct
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median_high

import aiohttp
import msgspec

from benchmarks.speed.deployments import ADMIN_KEY
from benchmarks.speed.findings import Figure, Finding, Options, Table, Target
from benchmarks.speed.load import SILENCE_SECONDS, BenchmarkError, Connection, connect
from benchmarks.speed.service import Json
from benchmarks.speed.stage import Server, Stage
from benchmarks.speed.traffic import HTTP_API, Call, calls

ONE = Target("at most", 1)
LATER_REFUSALS = 2  # In each run. Many more would be refused as a loop, whatever their kind.
_HEADING = ("Refusal", "Call of its run", "Commits, mean", "By database", "Between request and answer")


@dataclass(frozen=True)
class Refusal:
    name: str
    code: str
    tool: str
    arguments: Json | None = None
    repeats: int = 0
    """The identical calls that its run makes before it."""
    earlier_code: str | None = None
    """The error that those get, if any."""


REFUSALS = (
    Refusal("Invalid arguments", "invalid_arguments", "lookup", {"rows": "many"}),
    Refusal("Unknown tool", "unknown_tool", "absent"),
    Refusal("Denied by a condition", "denied", "lookup", {"item": 10**11}),
    Refusal("Over a limit", "budget_exceeded", "limited"),
    Refusal("A loop", "loop_detected", "lookup", repeats=3),
    Refusal(
        "A duplicate of a write of unknown outcome", "duplicate_call", "lost", repeats=1, earlier_code="upstream_failed"
    ),
    Refusal("A duplicate of an irreversible call", "duplicate_call", "pay", repeats=1),
    Refusal("An open circuit", "circuit_open", "broken"),
    Refusal("A halt", "halted", "halted"),
)


def commits_so_far(indexes: Sequence[Path]) -> Counter[str]:
    """A write-ahead log's index counts its commit frames in `iChange`, which a checkpoint does not reset.

    See https://sqlite.org/walformat.html. Not for a process that has the database open, which would lose its locks.
    """
    counts = Counter[str]()
    for index in indexes:
        with index.open("rb", buffering=0) as header:
            (counts[index.name.removesuffix("-shm")],) = struct.unpack("=8xI", header.read(12))
    return counts


async def commits(stage: Stage, options: Options) -> AsyncIterator[Finding]:
    rows, means, medians = [], {}, {}
    async with stage.serving("callgate-refusing") as server:
        await _prepare(server)
        for refusal in REFUSALS:
            for position in ("later",) if refusal.repeats else ("first", "later"):
                total, each = await _count(server, refusal, position, options)
                name = f"{refusal.name.lower()} ({position})"
                means[name], medians[name] = total.total() / len(each), median_high(each)
                by_database = ", ".join(f"{file} {count / len(each):.3f}" for file, count in sorted(total.items()))
                spread = ", ".join(f"{count} for {times}" for count, times in sorted(Counter(each).items()))
                rows.append((refusal.name, position, f"{means[name]:.3f}", by_database, spread))
    for work, values in ("mean, with those made later", means), ("median, before the answer", medians):
        worst = max(values, key=values.__getitem__)
        basis = f"the highest of {len(values)} kinds, {options.refusals} refusals each: {worst}"
        yield Figure(f"Commits for a refusal: {work}", values[worst], ONE, basis)
    yield Table(_HEADING, rows)


async def _prepare(server: Server) -> None:
    """Spends the limit, opens the circuit and halts the tool."""
    async with connect(server.process.port) as connection:
        await _expect(connection, next(calls(["limited"])), None)
        await _expect(connection, next(calls(["broken"])), "upstream_failed")
    url, halt = f"http://127.0.0.1:{server.process.port}/admin/halts", {"scope": "tool", "name": "halted"}
    async with aiohttp.request("POST", url, json=halt, headers={"authorization": f"Bearer {ADMIN_KEY}"}) as reply:
        if not reply.ok:
            raise BenchmarkError(f"the tool was not halted: {await reply.text()}")


async def _count(server: Server, refusal: Refusal, position: str, options: Options) -> tuple[Counter[str], list[int]]:
    """All the commits for the refusals, and for each of them those between its request and its answer."""
    indexes = sorted(server.process.log.parent.rglob("*-shm"))
    if not indexes:
        raise BenchmarkError("the gateway has no database with a write-ahead log")
    refused, each = list[Call](), []
    async with connect(server.process.port) as connection:
        for opening in _new_runs():
            call = opening._replace(tool=refusal.tool, arguments=opening.arguments | (refusal.arguments or {}))
            if position == "later":
                for earlier in [call] * refusal.repeats or [opening]:
                    await _expect(connection, earlier, refusal.earlier_code)
            refused += [call] * (LATER_REFUSALS if position == "later" else 1)
            if len(refused) >= options.refusals:
                break
        await asyncio.sleep(options.rest_seconds)
        at_start = commits_so_far(indexes)
        for call in refused[: options.refusals]:
            before = commits_so_far(indexes)
            await _expect(connection, call, refusal.code)
            each.append((commits_so_far(indexes) - before).total())
    await asyncio.sleep(options.rest_seconds)
    return commits_so_far(indexes) - at_start, each


def _new_runs() -> Iterator[Call]:
    return (call._replace(run=f"{call.run}-{call.number}") for call in calls(["lookup"]))


async def _expect(connection: Connection, call: Call, code: str | None) -> None:
    """An error with this code, or with None a success."""
    async with asyncio.timeout(SILENCE_SECONDS):
        _, body, _ = await connection.send(HTTP_API.request(call))
    if (msgspec.json.decode(body).get("error") or {}).get("code") != code:
        raise BenchmarkError(f"{call.tool} should have got {code or 'a result'}, and got {body[:600]!r}")
