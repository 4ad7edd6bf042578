"""One agent sends a heavy request to a gateway, while another reads at a steady rate."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from time import perf_counter

import msgspec

from benchmarks.speed.load import BenchmarkError, Connection, Tally, connect, drive
from benchmarks.speed.service import Json
from benchmarks.speed.stage import SCRATCH, Process, open_stage, serve_command, unused_port
from benchmarks.speed.traffic import HTTP_API, KEY, MCP, calls
from benchmarks.stalls.inputs import HEAVY_KEY, INPUTS, LISTED_TOOLS, write_deployment
from callgate_gateway.api.mcp.translate import ERROR_KEY

PROTOCOLS = {"HTTP": HTTP_API, "MCP": MCP}
LIST = "list"
TITLES = {name: each.title for name, each in INPUTS.items()} | {LIST: f"The first list of {LISTED_TOOLS:,} tools"}
READS_A_SECOND = 100
READ_CONNECTIONS = 8
REPEATS = 3
ENOUGH_SECONDS = 1  # A request is not repeated once it has taken this long.
AFTERMATH_SECONDS = 0.1  # The gateway may still be busy with a call that it has answered.
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Trial:
    seconds: float
    outcome: str
    message: str
    as_expected: bool
    reads: Tally


@dataclass(frozen=True)
class Gateway:
    port: int
    scale: float
    listed_tools: int

    async def trial(self, name: str, protocol: str) -> Trial:
        """Requests are built before the reads begin, and answers parsed after they end."""
        requests = [each.replace(KEY.encode(), HEAVY_KEY.encode(), 1) for each in self._requests(name, protocol)]
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                answers, reads = await beside_reads(self.port, requests)
        except TimeoutError:
            raise BenchmarkError(f"{name} over {protocol} had no answer in {TIMEOUT_SECONDS} seconds") from None
        expected = "success" if name == LIST else INPUTS[name].outcome
        outcomes = [self._outcome(name, msgspec.json.decode(body)) for body, _ in answers]
        outcome, message = next((each for each in outcomes if each[0] != expected), outcomes[0])
        return Trial(median(seconds for _, seconds in answers), outcome, message, outcome == expected, reads)

    def _requests(self, name: str, protocol: str) -> list[bytes]:
        if name == LIST:  # Once, since later lists are served from a cache.
            plain = f"GET /v1/tools HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {KEY}\r\n\r\n".encode()
            return [PROTOCOLS[protocol].greeting or plain]
        size, requests = int(INPUTS[name].size * self.scale), []
        for call in islice(calls([name]), REPEATS):
            heavy = INPUTS[name].arguments(size, call.arguments["item"] * size)
            requests.append(PROTOCOLS[protocol].request(call._replace(arguments=call.arguments | heavy)))
        return requests

    def _outcome(self, name: str, answer: Json) -> tuple[str, str]:
        body = answer["result"] if "jsonrpc" in answer and "result" in answer else answer
        if error := body.get("error") or body.get("_meta", {}).get(ERROR_KEY):
            details = [each["message"] for each in error.get("violations", [])[:1]]
            return str(error["code"]), " ".join([error["message"], *details])
        if name == LIST and len(body["tools"]) != self.listed_tools:
            raise BenchmarkError(f"{len(body['tools'])} of {self.listed_tools} tools were listed")
        return "success", ""


async def beside_reads(port: int, requests: Sequence[bytes]) -> tuple[list[tuple[bytes, float]], Tally]:
    async def send_all() -> list[tuple[bytes, float]]:
        answers: list[tuple[bytes, float]] = []
        async with connect(port) as connection:
            for request in requests:
                if sum(seconds for _, seconds in answers) < ENOUGH_SECONDS:
                    answers.append((await connection.send(request))[1:])
        await asyncio.sleep(AFTERMATH_SECONDS)
        return answers

    async def read(connection: Connection) -> None:
        for call in schedule:
            # Timed from when it was due. Otherwise a long stall would count as a few slow reads.
            due = began + call.number / READS_A_SECOND
            await asyncio.sleep(due - perf_counter())
            if ended and due > ended[0]:
                return
            start = min(due, perf_counter())
            status, body, _ = await connection.send(HTTP_API.request(call))
            if not HTTP_API.is_correct(call, status, body):
                raise BenchmarkError(f"the other agent's read failed: {status} {body[:600]!r}")
            reads.latencies.append(perf_counter() - start)

    reads, schedule, ended = Tally(), calls(["lookup"]), list[float]()
    async with AsyncExitStack() as stack:
        connections = [await stack.enter_async_context(connect(port)) for _ in range(READ_CONNECTIONS)]
        sending, began = asyncio.create_task(send_all()), perf_counter()
        sending.add_done_callback(lambda _: ended.append(perf_counter()))
        everything = asyncio.gather(sending, *map(read, connections))
        stack.callback(everything.cancel)
        await everything
        return sending.result(), reads


async def until_idle(process: Process) -> None:
    """A gateway reads its files again just after it starts, which would be blamed on the first input."""
    for _ in range(TIMEOUT_SECONDS):
        before = process.cpu_seconds()
        await asyncio.sleep(1)
        if process.cpu_seconds() - before < 0.05:
            return
    raise BenchmarkError("the gateway did not come to rest")


@asynccontextmanager
async def open_gateways(
    scales: Sequence[float], parent: Path = SCRATCH, *, settle: bool = True
) -> AsyncIterator[list[Gateway]]:
    """One process for each scale, since the number of its tools is one of the inputs."""
    async with open_stage(parent) as light, open_stage(parent) as heavy:
        with ExitStack() as stack:
            gateways = []
            for scale in scales:
                folder, port = light.folder / str(scale), unused_port()
                listed = max(len(INPUTS), int(LISTED_TOOLS * scale))
                config = write_deployment(folder, listed, light.upstream.port, heavy.upstream.port)
                process = Process(serve_command(config, port), port, folder / "callgate.log")
                stack.callback(process.stop)
                await process.listening()
                for dialect in PROTOCOLS.values():
                    await drive(port, dialect, islice(calls(["lookup"]), 20))
                if settle:
                    await until_idle(process)
                gateways.append(Gateway(port, scale, listed))
            yield gateways
