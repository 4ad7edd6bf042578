"""The case that times a start."""

import subprocess
import sys
from collections.abc import AsyncIterator
from statistics import median

from benchmarks.speed.findings import Figure, Options, Target
from benchmarks.speed.stage import ROOT, Stage
from benchmarks.speed.throughput import in_turns

_SERVER_PACKAGES = {
    "aiohttp",
    "callgate_gateway",
    "httpx",
    "mcp",
    "pydantic",
    "redis",
    "starlette",
    "callgate_registry",
    "uvicorn",
}
_COMMAND_LINE = ("callgate_gateway.cli", "callgate_gateway.core.hidden", "callgate_gateway.core.plurals")


async def start(stage: Stage, options: Options) -> AsyncIterator[Figure]:
    """Both get the same MCP call. The first round is left out, since it may compile bytecode."""
    times: dict[str, list[float]] = {"callgate-mcp": [], "fastmcp-openapi": []}
    for name in in_turns(list(times), options.rounds + 1):
        async with stage.serving(name) as server:
            times[name].append(server.first_answer_seconds)
    rounds = list(zip(*times.values(), strict=True))[1:]
    ours, theirs = map(median, zip(*rounds, strict=True))
    ratio, basis = median(a / b for a, b in rounds), f"{ours:.2f} s over {theirs:.2f} s"
    yield Figure("Start to first answer, over FastMCP's", ratio, Target("at most", 1), basis, samples=rounds)
    modules = _server_modules_of_help()
    basis = ", ".join(sorted({".".join(name.split(".")[:2]) for name in modules}))
    yield Figure("Server modules that `callgate --help` imports", len(modules), Target("at most", 0), basis)


def _server_modules_of_help() -> list[str]:
    command = [sys.executable, "-X", "importtime", "-m", "callgate_gateway.cli", "--help"]
    trace = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stderr
    names = {line.rpartition("|")[2].strip() for line in trace.splitlines()}
    names -= {"callgate_gateway", "callgate_gateway.core"}
    return [name for name in names if name.partition(".")[0] in _SERVER_PACKAGES and not name.startswith(_COMMAND_LINE)]
