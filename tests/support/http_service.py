"""A real HTTP server on loopback that records what it receives and answers as a test scripts it."""

import asyncio
import inspect
import json
from collections import defaultdict, deque
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web

DROP = object()  # Read the request, then close the connection.
HANG = object()  # Read the request, then wait for `release`.


@dataclass
class Received:
    method: str
    target: str  # As it was on the wire.
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


class HttpService:
    """Unscripted requests are answered with their own method, target and body."""

    def __init__(self):
        self.url = ""
        self.received = []
        self.released = asyncio.Event()
        self._queued = defaultdict(deque)
        self._defaults = {}

    def next(self, path, *answers):
        """Answers for the coming requests: a status, JSON, a response, DROP, HANG, or a function that gives one."""
        self._queued[path].extend(answers)

    def always(self, path, answer):
        self._defaults[path] = answer

    def release(self):
        self.released.set()

    async def handle(self, request):
        received = Received(request.method, request.raw_path, request.headers, await request.read())
        self.received.append(received)
        echo = {"method": request.method, "target": request.raw_path, "body": received.body.decode(errors="replace")}
        queued = self._queued[request.path]
        answer = queued.popleft() if queued else self._defaults.get(request.path, echo)
        if inspect.isfunction(answer):
            answer = answer(received)
            answer = await answer if inspect.iscoroutine(answer) else answer
        if answer is HANG:
            await self.released.wait()
            answer = echo
        if answer is DROP:
            request.transport.abort()
            return web.Response()
        if isinstance(answer, int):
            return web.json_response({"error": f"status {answer}"}, status=answer)
        return answer if isinstance(answer, web.StreamResponse) else web.json_response(answer)


@asynccontextmanager
async def http_service(port=0):
    service = HttpService()
    app = web.Application(client_max_size=32 << 20)
    app.router.add_route("*", "/{path:.*}", service.handle)
    runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    service.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    try:
        yield service
    finally:
        service.release()
        await runner.cleanup()
