"""A gateway at one size with every way in open, and one trial of a feature on it."""

import asyncio
import secrets
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from benchmarks.features.deployment import Size, deployment
from benchmarks.features.service import records, total
from benchmarks.features.ways import WAYS, Answer, Http, Way, cpu_seconds, loopback_client
from benchmarks.speed.load import BenchmarkError
from benchmarks.speed.service import Json
from benchmarks.speed.stage import SCRATCH, Process, serve_command, unused_port


@dataclass
class Scene:
    size: Size
    seed: int
    gateway: Process
    upstream: httpx.Client
    http: Http
    """For what is not being compared, such as the writes before a rollback."""
    ways: dict[str, Way]


@contextmanager
def open_scene(size: Size, seed: int, parent: Path = SCRATCH, *, marked: bool = False) -> Iterator[Scene]:
    if sys.platform != "linux":
        raise BenchmarkError("the benchmark needs Linux, since it reads other processes' clocks")
    parent.mkdir(exist_ok=True)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="features-", dir=parent)))

        def start(name: str, command: list[object], port: int) -> Process:
            stack.callback((process := Process(command, port, folder / f"{name}.log")).stop)
            asyncio.run(process.listening())
            return process

        upstream_url = f"http://127.0.0.1:{(port := unused_port())}"
        start("upstream", [sys.executable, "-m", "benchmarks.features.service", port], port)
        config = deployment(size, marked=marked).write(folder, upstream_url, None)
        url = f"http://127.0.0.1:{(port := unused_port())}"
        gateway = start("gateway", serve_command(config, port), port)
        upstream = stack.enter_context(loopback_client(upstream_url))
        ways = {name: stack.enter_context(closing(way(url, config))) for name, way in WAYS.items()}
        yield Scene(size, seed, gateway, upstream, stack.enter_context(closing(Http(url, config))), ways)


@dataclass
class Trial:
    """Its run is new, and is also the id of the order that it reads or writes."""

    scene: Scene
    way: Any
    run: str = field(default_factory=lambda: f"r{secrets.token_hex(6)}")
    seconds: float = 0

    @property
    def lines(self) -> list[Json]:
        return records(self.scene.seed, self.scene.size.records)

    @contextmanager
    def timed(self) -> Iterator[None]:
        began = cpu_seconds(self.scene.gateway.pid) + self.way.cpu_seconds()
        yield
        self.seconds += cpu_seconds(self.scene.gateway.pid) + self.way.cpu_seconds() - began

    def call(self, tool: str, arguments: Json, outcome: str = "success", **key: str) -> Answer:
        """Timed. The console makes no calls, so there they go by the HTTP API."""
        caller = self.way if hasattr(self.way, "call") else self.scene.http
        with self.timed():
            answer: Answer = caller.call(self.run, tool, arguments, **key)
        return _ending_in(outcome, answer)

    def read(self, tool: str) -> Answer:
        return self.call(tool, {"id": self.run, "seed": self.scene.seed, "count": self.scene.size.records})

    def write(self, tool: str, lines: list[Json] | None = None, **key: str) -> Any:
        """Whatever form the lines are sent in, the upstream must have got the trial's own."""
        result = self.call(tool, {"id": self.run, "lines": lines or self.lines}, **key).value
        expect(result["total"], total(self.lines))
        return result

    def aside(self, tool: str, lines: list[Json], outcome: str = "success", order: str = "", **key: str) -> Answer:
        """A write that is not timed."""
        return _ending_in(
            outcome, self.scene.http.call(self.run, tool, {"id": order or self.run, "lines": lines}, **key)
        )

    def stored(self, order: str) -> Any:
        return self.scene.upstream.get(f"/stored/{order}").json()["total"]


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise BenchmarkError(f"expected {wanted!r:.300}, and got {found!r:.600}")


def expect_in(text: str, *wanted: str) -> None:
    if missing := [each for each in wanted if each not in text]:
        raise BenchmarkError(f"expected {missing[0]!r} in {text!r:.600}")


def _ending_in(outcome: str, answer: Answer) -> Answer:
    if answer.outcome != outcome:
        raise BenchmarkError(f"expected {outcome}, and got {answer!r:.600}")
    return answer
