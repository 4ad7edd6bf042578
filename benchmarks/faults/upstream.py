"""The service behind the gateway. It refuses nothing and knows no repeat: it only writes down what reaches it."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from benchmarks.faults.deployment import EFFECTS
from benchmarks.faults.evidence import Receipt

FAILS = "upstream answers 5xx"
BUSY = "upstream answers 429"
DROPS = "upstream drops the connection"
LOSES = "upstream never answers a write"
FAULTS = (FAILS, BUSY, DROPS, LOSES)

_FAULTY_SHARE = 0.3
_SILENT_SECONDS = 3  # Longer than the gateway waits.


class Upstream:
    def __init__(self, receipts: list[Receipt], seed: int) -> None:
        self._receipts = receipts
        self._random = random.Random(f"{seed} upstream")
        self.fault: str | None = None
        self.struck = asyncio.Event()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        tool, arguments = request.path.removeprefix("/"), await request.json()
        spared = self._random.random() > _FAULTY_SHARE or (self.fault == LOSES and EFFECTS[tool] == "read")
        fault, trace = None if spared else self.fault, request.headers["traceparent"].split("-")[1]
        self._receipts.append(Receipt(trace, tool, arguments, time.monotonic(), fault, acted=fault != BUSY))
        if fault:
            self.struck.set()
        await asyncio.sleep(_SILENT_SECONDS if fault == LOSES else arguments.get("seconds", self._random.random() / 50))
        if fault in (DROPS, LOSES) and request.transport:
            request.transport.abort()
        status = {FAILS: self._random.choice((500, 502, 503)), BUSY: 429}.get(fault, 200)
        return web.json_response({"ref": arguments["ref"]}, status=status)


@asynccontextmanager
async def serving(handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> AsyncIterator[str]:
    """Yields the base URL."""
    runner = web.ServerRunner(web.Server(handler, access_log=None), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
