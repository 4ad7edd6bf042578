"""What a plan's length costs: `python -m benchmarks.plans`. A 3-step and a 1,000-step run take turns on one gateway."""

import asyncio
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import uvloop

from callgate_gateway.core.clock import Clock
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, Running, tool, write_deployment
from tests.support.http_service import http_service
from tests.support.redis_servers import RedisServer

ROUNDS = 300
TOOLS = [tool("read", loop=False), tool("write", "PUT", loop=False), tool("other", "PUT", loop=False)]


def chain(length: int) -> list[dict[str, Any]]:
    step = {"goal": "Update one record, and confirm it.", "tools": ["write"]}
    return [
        step | {"id": f"s{n}", "needs": [f"s{n - 1}"] if n else [], "check": {"tool": "read", "expect": f"{n} >= 0"}}
        for n in range(length)
    ]


async def measure(folder: Path, **settings: Any) -> None:
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with http_service() as api:
        files = {"tools": TOOLS, "rules": [ALLOW_ALL, ALLOW_BUILTIN], "upstreams": {"api": {"url": api.url}}}
        gateway = await Running(write_deployment(folder, **files, **settings), Clock()).start()

        async def timed(what: str, length: int, run: str, name: str, expected: str, **arguments: Any) -> None:
            began = time.perf_counter()
            assert await gateway.outcome(name, arguments, run=run) == expected
            times[what][length].append(time.perf_counter() - began)

        for turn in range(ROUNDS):
            for length in (3, 1000):
                run, step = f"{length}-{turn // length}", turn % length
                if step == 0:
                    await timed("setting the plan", length, run, "gate_plan", "success", plan=chain(length))
                await timed("a read", length, run, "read", "success")
                await timed("a write", length, run, "write", "success")
                await timed("a refusal", length, run, "other", "denied")
                await timed("gate_status", length, run, "gate_status", "success")
                await timed("gate_finish_step", length, run, "gate_finish_step", "success", id=f"s{step}")
        await gateway.stop()
    for what, by_length in times.items():
        short, long = (median(by_length[length]) * 1000 for length in (3, 1000))
        print(f"  {what:18} {short:7.2f} ms {long:8.2f} ms {long / short:7.2f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as name, asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        print("Embedded store: medians for 3 steps and for 1,000, and their ratio")
        runner.run(measure(Path(name, "embedded")))
        with RedisServer(Path(name, "server")) as redis:
            print("Redis")
            runner.run(measure(Path(name, "redis"), store={"url": redis.url}))


if __name__ == "__main__":
    main()
