"""The service behind the gateway. It refuses nothing and knows no repeat: it only writes down what reaches it."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from benchmarks.faults.deployment import BOOK, CANCEL, EFFECTS, IS_BOOKED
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
        self._booked: set[str] = set()
        self._holds: dict[tuple[str, str], tuple[asyncio.Event, asyncio.Event]] = {}

    def hold(self, tool: str, ref: str, release: asyncio.Event) -> asyncio.Event:
        """That call will be done at once and answered on `release`. The event says that it came; setting it cancels."""
        self._holds[tool, ref] = (arrived := asyncio.Event()), release
        return arrived

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        tool, arguments = request.path.removeprefix("/"), await request.json()
        spared = self._random.random() > _FAULTY_SHARE or (self.fault == LOSES and EFFECTS[tool] == "read")
        fault, parent = None if spared else self.fault, request.headers.get("traceparent")
        trace = parent.split("-")[1] if parent else f"{tool} {arguments['ref']}"
        self._receipts.append(Receipt(trace, tool, arguments, time.monotonic(), fault, acted=fault != BUSY))
        if fault:
            self.struck.set()
        if fault != BUSY:
            await self._act(tool, arguments["ref"])
        state = {"booked": arguments["ref"] in self._booked} if tool == IS_BOOKED else {}
        await asyncio.sleep(_SILENT_SECONDS if fault == LOSES else arguments.get("seconds", self._random.random() / 50))
        if fault in (DROPS, LOSES) and request.transport:
            request.transport.abort()
        status = {FAILS: self._random.choice((500, 502, 503)), BUSY: 429}.get(fault, 200)
        return web.json_response({"ref": arguments["ref"], **state}, status=status)

    async def _act(self, tool: str, ref: str) -> None:
        if tool == BOOK:
            self._booked.add(ref)
        if tool == CANCEL:
            self._booked.discard(ref)
        arrived, release = self._holds.pop((tool, ref), (None, None))
        if arrived and release and not arrived.is_set():
            arrived.set()
            await release.wait()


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
