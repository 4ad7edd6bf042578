"""What it costs to hold calls for approval, and how soon one runs after a decision on another replica.

    python -m benchmarks.waiting [--calls 5000] [--api http|mcp]

Two `callgate serve` processes share a Redis. Each call has a connection and a request for approval of its own. A wake
is timed from sending the decision to one replica until the tool's answer comes back from the other.
"""

import argparse
import asyncio
import json
import random
import re
import resource
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from urllib.parse import urlsplit

from tests.support import mcp_wire
from tests.support.gateway import ALLOW_ALL, bearer, schema, tool, write_deployment
from tests.support.http_service import http_service
from tests.support.redis_servers import RedisServer
from tests.support.server_process import ServerProcess, server_process
from tests.support.waiting import until

MAX_MIB, MAX_WAKE_MS = 100, 250
CALLS_PER_AGENT = 50
DECISIONS = 100
IDLE_SECONDS = 10

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def key_of(number: int) -> str:
    return f"key-of-agent-{number // CALLS_PER_AGENT}-0123456789"


async def send(replica: ServerProcess, api: str, number: int) -> Stream:
    arguments, path = {"n": number}, "/mcp" if api == "mcp" else "/v1/tools/pay"
    request = {"json": arguments, "headers": bearer(key_of(number))}
    if api == "mcp":
        request = mcp_wire.modern("tools/call", agent=key_of(number), name="pay", arguments=arguments)
    body, url = json.dumps(request["json"]), urlsplit(replica.url)
    headers = {"host": url.netloc, "content-type": "application/json", "content-length": len(body)}
    headers |= {"x-run-id": f"run-{number}", "prefer": "wait=3600", "connection": "close", **request["headers"]}
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", body]
    writer.write("\r\n".join(lines).encode())
    return reader, writer


async def fill(replica: ServerProcess, api: str, calls: int) -> list[Stream]:
    streams: list[Stream] = []

    async def all_wait() -> bool:
        await asyncio.sleep(0.05)
        return (await replica.admin("GET", "/waiting")).json()["total"] == len(streams)

    for number in range(calls):
        streams.append(await send(replica, api, number))
        if len(streams) % CALLS_PER_AGENT == 0 or len(streams) == calls:
            await until(all_wait, timeout=60)
    return streams


async def wake_ms(holder: ServerProcess, other: ServerProcess, streams: list[Stream], number: int) -> float:
    listed = (await holder.admin("GET", "/waiting", params={"agent": f"agent-{number // CALLS_PER_AGENT}"})).json()
    (approval_id,) = (each["waits_for"] for each in listed["waiting"] if each["run_id"] == f"run-{number}")
    await asyncio.sleep(random.uniform(0, 0.1))  # So that decisions fall anywhere between two polls.
    began = time.perf_counter()
    deciding = asyncio.create_task(other.admin("POST", f"/approvals/{approval_id}/approve"))
    answer = await asyncio.wait_for(streams[number][0].read(), 30)
    took = time.perf_counter() - began
    (await deciding).raise_for_status()
    if b"receipt" not in answer:
        raise RuntimeError(f"The call did not run: {answer!r}")
    return took * 1000


def resident_mib(replica: ServerProcess) -> float:
    return int(re.findall(r"VmRSS:\s+(\d+)", Path(f"/proc/{replica.process.pid}/status").read_text())[0]) / 1024


def processor_seconds(replica: ServerProcess) -> float:
    return int(Path(f"/proc/{replica.process.pid}/schedstat").read_text().split()[0]) / 1e9


async def measure(calls: int, api: str) -> bool:
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="callgate-waiting")))
        redis, service = (
            stack.enter_context(RedisServer(folder / "redis")),
            await stack.enter_async_context(http_service()),
        )
        service.always("/pay", {"receipt": 1})
        files = {
            "tools": [tool("pay", "POST", effect="write", input_schema=schema(n={"type": "integer"}))],
            "rules": [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["pay"]}],
            "upstreams": {"api": {"url": service.url}},
            "agents": {f"agent-{n // CALLS_PER_AGENT}": {"key": key_of(n)} for n in range(calls)},
            "store": redis.url,
        }
        holder, other = [
            await stack.enter_async_context(server_process(write_deployment(folder / name, **files))) for name in "ab"
        ]
        for number in range(
            0, calls, CALLS_PER_AGENT
        ):  # What a process spends once on each agent is not the waiting's.
            await holder.call("pay", {"n": -1}, agent=key_of(number))
        before, began = resident_mib(holder), time.perf_counter()
        streams = await fill(holder, api, calls)
        filling, used = time.perf_counter() - began, processor_seconds(holder)
        await asyncio.sleep(IDLE_SECONDS)
        busy, grown = (processor_seconds(holder) - used) / IDLE_SECONDS, resident_mib(holder) - before
        chosen = random.Random(0).sample(range(calls), min(calls, DECISIONS))
        wakes = [await wake_ms(holder, other, streams, number) for number in chosen]
        for _, writer in streams:
            writer.close()
    print(f"{calls} calls over {api}, opened in {filling:.0f} s")
    print(f"Memory: {grown:.1f} MiB more (target: under {MAX_MIB}). While they wait: {busy:.1%} of a core")
    print(
        f"{len(wakes)} wakes: median {statistics.median(wakes):.0f} ms, worst {max(wakes):.0f} (target: {MAX_WAKE_MS})"
    )
    print(f"The upstream got {len(service.received)} calls")
    return grown < MAX_MIB and max(wakes) <= MAX_WAKE_MS and len(service.received) == len(wakes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--calls", type=int, default=5000)
    parser.add_argument("--api", choices=("http", "mcp"), default="http")
    options = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    sys.exit(0 if asyncio.run(measure(options.calls, options.api)) else 1)


if __name__ == "__main__":
    main()
