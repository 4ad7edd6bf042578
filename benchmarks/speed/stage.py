"""Starts the upstream and the contenders, each as one process on loopback, and stops them."""

import asyncio
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from time import perf_counter

from benchmarks.speed.contenders import CONTENDERS, Contender
from benchmarks.speed.deployments import Deployment
from benchmarks.speed.load import SILENCE_SECONDS, BenchmarkError, Tally, connect, drive, for_seconds, open_session
from benchmarks.speed.traffic import Call, Dialect, calls

ROOT = Path(__file__).resolve().parents[2]
# On the checkout's disk, since a sync costs nothing where the temporary folder is in memory.
SCRATCH = ROOT / "build"
FASTMCP_PYTHON = ROOT / ".venv-fastmcp" / "bin" / "python"
START_SECONDS = 180

_ENVIRONMENT = {
    "no_proxy": "127.0.0.1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_LOG_ENABLED": "false",
    "FASTMCP_TELEMETRY_MODE": "off",
}


class Process:
    def __init__(self, command: Sequence[object], port: int, log: Path) -> None:
        self.port, self.log = port, log
        self.began = perf_counter()
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                [*map(str, command)], cwd=ROOT, env=os.environ | _ENVIRONMENT, stdout=output, stderr=output
            )
        self.pid = self._child.pid

    async def listening(self) -> None:
        while self._child.poll() is None and perf_counter() < self.began + START_SECONDS:
            try:
                async with connect(self.port):
                    return
            except ConnectionRefusedError:
                await asyncio.sleep(0.005)
        raise BenchmarkError(f"{self.log.stem} did not start:\n{self.log.read_text()[-3000:]}")

    def resident_mib(self) -> float:
        return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024

    def cpu_seconds(self) -> float:
        """Of every thread and descendant, living or ended."""
        stats: dict[int, list[str]] = {}
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(FileNotFoundError, ProcessLookupError):
                stats[int(file.parent.name)] = file.read_text().rpartition(")")[2].split()

        def ticks(pid: int) -> int:
            own_and_reaped = sum(map(int, stats[pid][11:15]))  # utime, stime, cutime and cstime
            return own_and_reaped + sum(ticks(child) for child, fields in stats.items() if int(fields[1]) == pid)

        return ticks(self.pid) / os.sysconf("SC_CLK_TCK")

    def stop(self) -> None:
        self._child.terminate()
        try:
            self._child.wait(30)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()


@dataclass
class Server:
    name: str
    contender: Contender
    dialect: Dialect
    process: Process
    redis: Process | None
    first_answer_seconds: float = 0

    def cpu_seconds(self) -> float:
        return self.process.cpu_seconds() + (self.redis.cpu_seconds() if self.redis else 0)

    def calls(self) -> Iterator[Call]:
        return calls(self.contender.tools, self.contender.arguments)

    async def drive(self, calls: Iterator[Call], connections: int = 1) -> Tally:
        try:
            return await drive(self.process.port, self.dialect, calls, connections)
        except (BenchmarkError, OSError) as error:
            raise BenchmarkError(f"{self.name}: {error}\n{self.process.log.read_text()[-3000:]}") from None

    async def warm_up(self, seconds: float) -> None:
        if greeting := self.dialect.greeting:  # FastMCP fills its caches from a listing.
            async with connect(self.process.port) as connection, asyncio.timeout(SILENCE_SECONDS):
                _, listing, _ = await connection.send(greeting)
            if b'"inputSchema"' not in listing:
                raise BenchmarkError(f"{self.name} did not list its tools: {listing[:600]!r}")
        await self.drive(islice(self.calls(), len(self.contender.tools)), 16)
        await self.drive(for_seconds(self.calls(), seconds), 16)


@dataclass
class Stage:
    folder: Path
    upstream: Process

    @asynccontextmanager
    async def serving(self, name: str, python_options: Sequence[str] = ()) -> AsyncIterator[Server]:
        """A new process with no state, once it has given one correct answer."""
        contender, port, redis = CONTENDERS[name], unused_port(), None
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self.folder)))
            if isinstance(contender.program, Deployment) and contender.program.redis:
                stack.callback((redis := _start_redis(folder)).stop)
                await redis.listening()
            python, *arguments = self._command(contender.program, folder, port, redis)
            process = Process([python, *python_options, *arguments], port, folder / f"{name}.log")
            stack.callback(process.stop)
            await process.listening()
            server = Server(name, contender, await open_session(port, contender.dialect), process, redis)
            await server.drive(islice(server.calls(), 1))
            server.first_answer_seconds = perf_counter() - process.began
            yield server

    def _command(self, program: Deployment | str, folder: Path, port: int, redis: Process | None) -> list[object]:
        upstream = f"http://127.0.0.1:{self.upstream.port}"
        if isinstance(program, Deployment):
            config = program.write(folder, upstream, f"redis://127.0.0.1:{redis.port}/0" if redis else None)
            return serve_command(config, port)
        if program == "bare":
            return [sys.executable, "-m", "benchmarks.speed.bare_proxy", port, upstream]
        if not FASTMCP_PYTHON.exists():
            raise BenchmarkError("FastMCP is missing: install benchmarks/speed/requirements.txt in .venv-fastmcp")
        return [FASTMCP_PYTHON, "-m", "benchmarks.speed.fastmcp_server", program, port, upstream]


@asynccontextmanager
async def open_stage(parent: Path = SCRATCH) -> AsyncIterator[Stage]:
    if sys.platform != "linux":
        raise BenchmarkError("the benchmark needs Linux, since it reads memory and CPU time from /proc")
    parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="speed-", dir=parent)))
        port = unused_port()
        upstream = Process([sys.executable, "-m", "benchmarks.speed.upstream", port], port, folder / "upstream.log")
        stack.callback(upstream.stop)
        await upstream.listening()
        yield Stage(folder, upstream)


def serve_command(config: Path, port: int) -> list[object]:
    return [sys.executable, "-m", "callgate_gateway.cli", "serve", "-c", config, "--listen", f"127.0.0.1:{port}"]


def _start_redis(folder: Path) -> Process:
    if not shutil.which("redis-server"):
        raise BenchmarkError("redis-server is not installed")
    port = unused_port()
    options = ["--port", port, "--bind", "127.0.0.1", "--dir", folder, "--appendonly", "yes", "--save", ""]
    return Process(["redis-server", *options], port, folder / "redis.log")


def unused_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
