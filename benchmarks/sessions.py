"""Has many agents use one stdio server, measures its processes and their memory, and prints Markdown. Linux only.

The gateway has `max_sessions: 32`, and 100 agents each make three calls, all at once. Child processes are counted every
50 ms, and memory is the sum of their proportional set sizes. The run then waits out a shortened `session_idle`. The
tool's timeout is raised, since a call's wait for a session counts against it.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.command import run
from benchmarks.speed.report import hardware
from callgate_gateway.upstreams.mcp.upstream import IDLE_CHECK_SECONDS
from tests.support import stateful_server
from tests.support.gateway import write_deployment
from tests.support.server_process import ServerProcess, server_process
from tests.support.waiting import until

SAMPLE_SECONDS = 0.05
CALLS_EACH = 3


@dataclass
class Usage:
    sessions: int
    servers_mb: float
    gateway_mb: float


@dataclass
class Findings:
    served: int
    seconds: float
    most_sessions: int
    before: Usage
    busy: Usage
    idle: Usage


def children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_text().split())
    return found


def descendants(pid: int) -> list[int]:
    return [each for child in children(pid) for each in (child, *descendants(child))]


def megabytes(pid: int) -> float:
    """Proportional set size, in which pages that processes share are counted once."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
    return 0


def usage(pid: int) -> Usage:
    """Each session is one child of the gateway, with the server below it."""
    return Usage(len(children(pid)), sum(map(megabytes, descendants(pid))), megabytes(pid))


async def work(gateway: ServerProcess, key: str, tool: str) -> bool:
    return all([(await gateway.call(tool, {}, agent=key))["success"] for _ in range(CALLS_EACH)])


async def measure(folder: Path, command: list[str], tool: str, agents: int, cap: int, idle_seconds: float) -> Findings:
    keys = {f"agent{n}": f"key-of-agent-{n}-0123456789" for n in range(agents)}
    server = {"mcp": {"command": command}, "prefix": "", "loop": False, "timeout": "5m"}
    config = write_deployment(
        folder / "deployment",
        agents={name: {"key": key} for name, key in keys.items()},
        upstreams={"server": {**server, "max_sessions": cap, "session_idle": idle_seconds}},
    )
    async with server_process(config) as gateway:
        gateway.http.timeout = 300
        pid = gateway.process.pid
        await until(lambda: gateway.tool_names(keys["agent0"]), timeout=120)
        before, most, began = usage(pid), 0, time.monotonic()
        working = asyncio.gather(*(work(gateway, key, tool) for key in keys.values()))
        while not working.done():
            most = max(most, len(children(pid)))
            await asyncio.wait([working], timeout=SAMPLE_SECONDS)
        seconds, busy = time.monotonic() - began, usage(pid)
        # What remains is the one session that lists the tools, which starts when the last of the others has ended.
        await asyncio.sleep(idle_seconds + IDLE_CHECK_SECONDS)
        await until(lambda: len(children(pid)) == 1, timeout=60)
        await work(gateway, keys["agent0"], tool)
        return Findings(sum(working.result()), seconds, most, before, busy, usage(pid))


async def report(options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        command = options.command or stateful_server.command(name)
        found = await measure(Path(name), command, options.tool, options.agents, options.cap, options.idle)
    print("| When | Sessions | Servers, MB | Gateway, MB |\n|---|--:|--:|--:|")
    for when, each in (("Before", found.before), ("After the last call", found.busy), ("Once idle", found.idle)):
        print(f"| {when} | {each.sessions} | {each.servers_mb:.0f} | {each.gateway_mb:.0f} |")
    print(f"\n{found.served} of {options.agents} agents were served, in {found.seconds:.0f} s.", end=" ")
    print(f"At most {found.most_sessions} sessions ran, with a cap of {options.cap}. {hardware()}.")
    if found.served < options.agents or found.most_sessions > options.cap:
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.sessions", description=__doc__)
    parser.add_argument("command", nargs="*", help="a stdio server; by default a small one in Python")
    parser.add_argument("--tool", default="get", help="one of its tools that needs no arguments")
    parser.add_argument("--agents", type=int, default=100)
    parser.add_argument("--cap", type=int, default=32, help="max_sessions")
    parser.add_argument("--idle", type=float, default=20, help="session_idle, in seconds")
    run(report(parser.parse_args()))


if __name__ == "__main__":
    main()
