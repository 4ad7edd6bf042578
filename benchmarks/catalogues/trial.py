"""One gateway process is started, asked for its tools in every form, and made to call each of them."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from benchmarks.catalogues.sources import Catalogue
from benchmarks.speed.load import BenchmarkError, drive
from benchmarks.speed.service import Json
from benchmarks.speed.stage import START_SECONDS, Process, Stage, serve_command, unused_port
from benchmarks.speed.traffic import HTTP_API, KEY, MCP, calls
from benchmarks.stalls.inputs import HEAVY_KEY
from benchmarks.stalls.trials import beside_reads, until_idle
from callgate_registry.exports import FORMATS
from callgate_registry.schemas import Schema

# It meets few documented schemas, so the gateway does the dearer work of finding where it differs.
_ANSWER = {"id": "a", "object": "list", "data": [{"id": 1, "customer": {"id": 2}}], "metadata": {"name": 3}}


@dataclass(frozen=True)
class Listed:
    mib: float
    cpu_seconds: float
    longest_wait: float


@dataclass(frozen=True)
class Trial:
    tools: int
    start_cpu_seconds: float
    start_mib: float
    lists: dict[str, Listed]
    outcomes: Counter[str]
    peak_mib: float
    final_mib: float


async def run_trial(stage: Stage, catalogue: Catalogue, folder: Path, *, settle: bool = True) -> Trial:
    async with _service() as service_port:
        with ExitStack() as stack:
            config, port = catalogue.write(folder, stage.upstream.port, service_port), unused_port()
            process = Process(serve_command(config, port), port, folder / "callgate.log")
            stack.callback(process.stop)
            await process.listening()
            headers = {"authorization": f"Bearer {HEAVY_KEY}"}
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as client:
                await until_it_has_tools(client, process)
                if settle:
                    await until_idle(process)
                start = process.cpu_seconds(), peak_mib(process)
                await drive(port, HTTP_API, islice(calls(["lookup"]), 20))
                lists, tools = await _list_in_every_form(process)
                outcomes = Counter([await _call(client, tool) for tool in tools])
            return Trial(len(tools), *start, lists, outcomes, peak_mib(process), process.resident_mib())


@asynccontextmanager
async def _service() -> AsyncIterator[int]:
    async def answer(_: web.BaseRequest) -> web.Response:
        return web.json_response(_ANSWER)

    runner = web.ServerRunner(web.Server(answer))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()


async def until_it_has_tools(client: aiohttp.ClientSession, process: Process) -> None:
    for _ in range(START_SECONDS * 5):
        async with client.get("/v1/tools?limit=1") as reply:
            if (await reply.json()).get("tools"):
                return
        if "is set aside" in process.log.read_text():
            break
        await asyncio.sleep(0.2)
    raise BenchmarkError(f"no tool was imported:\n{process.log.read_text()[-1000:]}")


async def _list_in_every_form(process: Process) -> tuple[dict[str, Listed], list[Json]]:
    assert MCP.greeting
    queries = {"original": ""} | {name: f"?format={name}" for name in FORMATS}
    requests = {
        name: f"GET /v1/tools{query} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {KEY}\r\n\r\n".encode()
        for name, query in queries.items()
    }
    lists, originals = {}, list[Json]()
    for name, request in (requests | {"MCP": MCP.greeting}).items():
        before = process.cpu_seconds()
        [(body, _)], reads = await beside_reads(process.port, [request.replace(KEY.encode(), HEAVY_KEY.encode(), 1)])
        lists[name] = Listed(len(body) / 2**20, process.cpu_seconds() - before, max(reads.latencies))
        answer = msgspec.json.decode(body)
        tools = answer.get("result", answer)["tools"]
        if len(tools) != len(originals := originals or tools):
            raise BenchmarkError(f"{len(tools)} of {len(originals)} tools were listed as {name}")
    return lists, originals


async def _call(client: aiohttp.ClientSession, tool: Json) -> str:
    arguments = Schema(tool["input_schema"]).example() or {}
    headers = {"x-run-id": tool["name"]}
    async with client.post(f"/v1/tools/{tool['name']}", json=arguments, headers=headers) as reply:
        answer = await reply.json()
    return "success" if answer["success"] else str(answer["error"]["code"])


def peak_mib(process: Process) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]) / 1024
