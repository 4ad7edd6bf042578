"""Measures a start with 5,000 tools, and each command that only asks the gateway. Exits with 1 if a target is missed.

Time is processor time, the median of the rounds, with bytecode compiled as an install has it.
"""

import argparse
import asyncio
import compileall
import json
import os
import resource
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import aiohttp

from benchmarks.catalogues.sources import GENERATED, generated
from benchmarks.catalogues.trial import peak_mib, until_it_has_tools
from benchmarks.speed.command import at_least, run
from benchmarks.speed.deployments import ADMIN_KEY, EMBEDDED, Deployment, catalogue
from benchmarks.speed.findings import Figure, Target
from benchmarks.speed.load import BenchmarkError
from benchmarks.speed.report import hardware
from benchmarks.speed.stage import ROOT, Process, Stage, open_stage, serve_command, unused_port
from benchmarks.speed.traffic import KEY
from benchmarks.stalls.inputs import HEAVY_KEY
from benchmarks.stalls.trials import until_idle

TOOLS, RULES = 5000, 1000
START_SECONDS, START_MIB, COMMAND_MS = Target("under", 3), Target("under", 200), Target("under", 300)

_HOLD = {"id": "held", "decision": "require_approval", "tools": ["order"]}
_ARGUMENTS = {"item": 1, "region": "east"}


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    environment: dict[str, str]


@asynccontextmanager
async def _serving(config: Path, port: int, key: str) -> AsyncIterator[tuple[Process, aiohttp.ClientSession]]:
    process = Process(serve_command(config, port), port, config.parent / "callgate.log")
    try:
        await process.listening()
        headers = {"authorization": f"Bearer {key}"}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as client:
            yield process, client
    finally:
        process.stop()


def _catalogues(port: int) -> Iterator[tuple[str, Callable[[Path], Path], str]]:
    """The name of each, what writes it in a folder, and the key that is granted its tools."""
    for kind in GENERATED:
        yield kind, lambda folder, kind=kind: generated(kind, TOOLS, folder).write(folder, port, port), HEAVY_KEY
    ruled = catalogue(TOOLS, RULES)
    yield f"written, with {RULES:,} rules", lambda at: ruled.write(at, f"http://127.0.0.1:{port}", None), KEY


async def starts(stage: Stage, rounds: int) -> AsyncIterator[Figure]:
    """Until the tools are listed and the process has come to rest."""
    for name, write, key in _catalogues(stage.upstream.port):
        samples = []
        for number in range(rounds):
            (folder := stage.folder / f"{name} {number}").mkdir()
            async with _serving(write(folder), unused_port(), key) as (process, client):
                await until_it_has_tools(client, process)
                await until_idle(process)
                samples.append((process.cpu_seconds(), peak_mib(process)))
        seconds, mib = map(median, zip(*samples, strict=True))
        yield Figure(f"{TOOLS:,} tools, {name}", seconds, START_SECONDS, "s")
        yield Figure(f"{TOOLS:,} tools, {name}", mib, START_MIB, "MiB at the peak")


@asynccontextmanager
async def commands(stage: Stage, folder: Path) -> AsyncIterator[list[Command]]:
    """A gateway with calls that wait, and commands that each succeed against it, once and in this order."""
    folder.mkdir()
    deployment, port = Deployment(EMBEDDED.tools, [*EMBEDDED.rules, _HOLD]), unused_port()
    config = deployment.write(folder, f"http://127.0.0.1:{stage.upstream.port}", None)
    config.write_text(json.dumps(json.loads(config.read_text()) | {"listen": port}))
    async with _serving(config, port, KEY) as (_, client):
        for tool, item in ("lookup", 1), ("order", 1), ("order", 2):
            (
                await client.post(f"/v1/tools/{tool}", json=_ARGUMENTS | {"item": item}, headers={"x-run-id": "a"})
            ).close()
        async with client.get("/admin/approvals", headers={"authorization": f"Bearer {ADMIN_KEY}"}) as reply:
            first, second = (each["id"] for each in (await reply.json())["approvals"])
        by_admin = [
            *("approvals list", f"approvals show {first}", f"approvals approve {first}", f"approvals reject {second}"),
            *("halt --tool order", "halt --list", "resume --tool order", "runs clear a", "runs rollback a"),
            *("tokens list", "tools diff", "tools accept"),
        ]
        by_agent = {"CALLGATE_KEY": KEY, "CALLGATE_URL": f"http://127.0.0.1:{port}"}
        yield [
            *(
                Command(
                    " ".join(words[:2]).removesuffix(" --tool"),
                    [*words, "-c", str(config)],
                    {"CALLGATE_KEY": ADMIN_KEY},
                )
                for words in map(str.split, by_admin)
            ),
            Command("tools list", ["tools", "list"], by_agent),
            Command("tools show", ["tools", "show", "lookup"], by_agent),
            Command("tools call", ["tools", "call", "lookup", json.dumps(_ARGUMENTS)], by_agent),
        ]


def _milliseconds(command: Command, folder: Path) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    ran = subprocess.run(
        [sys.executable, "-m", "callgate_gateway.cli", *command.arguments],
        cwd=folder,
        env=os.environ | command.environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if ran.returncode:
        raise BenchmarkError(f"callgate {command.name} failed: {ran.stderr or ran.stdout}")
    return 1000 * (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


async def asking(stage: Stage, rounds: int) -> AsyncIterator[Figure]:
    """From the start of the command's process to its end."""
    samples: dict[str, list[float]] = {}
    for number in range(rounds):
        async with commands(stage, stage.folder / f"commands {number}") as listed:
            for command in listed:
                taken = await asyncio.to_thread(_milliseconds, command, stage.folder)
                samples.setdefault(command.name, []).append(taken)
    for name, taken in samples.items():
        yield Figure(f"`callgate {name}`", median(taken), COMMAND_MS, "ms")


CASES = {"tools": starts, "commands": asking}


async def measure(names: list[str], rounds: int, figures: list[Figure]) -> None:
    print("| Start | Measured | Target | |\n" + "|---" * 4 + "|")
    async with open_stage() as stage:
        for name in names:
            async for figure in CASES[name](stage, rounds):
                assert figure.target
                figures.append(figure)
                target = f"{figure.target.side} {figure.target.bound:g}"
                print(
                    f"| {figure.work} | {figure.value:.3g} {figure.basis} | {target} | {figure.verdict} |", flush=True
                )
    print(f"\n{hardware()}.")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.start", description=__doc__)
    parser.add_argument("--only", choices=CASES)
    parser.add_argument("--rounds", type=at_least(1), default=3)
    options, figures = parser.parse_args(), list[Figure]()
    for source in "gateway", "tool_registry":
        compileall.compile_dir(ROOT / source, quiet=1)
    run(measure([options.only] if options.only else list(CASES), options.rounds, figures))
    sys.exit(any(figure.verdict == "missed" for figure in figures))


if __name__ == "__main__":
    main()
