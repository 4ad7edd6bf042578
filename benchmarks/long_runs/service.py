"""The tool service. It injects the faults, and its record is the only judge."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from benchmarks.long_runs.tasks import BY_NAME, CHECK, ITEMS_PER_TASK, Fault, Step, Task, Tool


@asynccontextmanager
async def serving(handler: Handler) -> AsyncIterator[str]:
    app = web.Application()
    app.router.add_post("/{tool}", handler)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


class Service:
    def __init__(self, tasks: list[Task]) -> None:
        self.requests: Counter[int] = Counter()  # By task.
        self.done: Counter[int] = Counter()  # By item: reads answered, or writes made.
        self._steps = {step.meant["item"]: step for task in tasks for step in task}
        self._faults_met: Counter[int] = Counter()
        self._keys: set[str] = set()

    async def handle(self, request: web.Request) -> web.Response:
        tool, arguments = BY_NAME[request.match_info["tool"]], await request.json()
        item = arguments["item"]
        self.requests[int(item) // ITEMS_PER_TASK] += 1
        if wrong := self._wrong_argument(arguments):
            return web.json_response({"violations": [{"path": f"/{wrong}"}]} if tool.modern else {}, status=400)
        if tool is CHECK:
            return web.json_response({"item": item, "written": self.done[item] > 0})

        fault = self._next_fault(self._steps[item])
        if fault in (None, Fault.ERROR_AFTER, Fault.ANSWER_LOST):
            self._do(tool, item, request.headers.get("Idempotency-Key"))
        if fault is None:
            return web.json_response({"item": item})
        if fault in (Fault.DROPPED, Fault.ANSWER_LOST) and request.transport:
            request.transport.abort()
        return web.json_response({}, status=429 if fault is Fault.THROTTLED else 503)

    def _wrong_argument(self, arguments: dict[str, Any]) -> str | None:
        if not (step := self._steps.get(arguments["item"])):
            return "item"
        return None if arguments == step.meant else "region"

    def _next_fault(self, step: Step) -> Fault | None:
        item = step.meant["item"]
        self._faults_met[item] += 1
        return step.fault if self._faults_met[item] <= step.lasts else None

    def _do(self, tool: Tool, item: int, key: str | None) -> None:
        if tool.writes and tool.modern and key:
            if key in self._keys:
                return
            self._keys.add(key)
        self.done[item] += 1
