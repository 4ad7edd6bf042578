"""A round-robin load balancer. It knows of a stop only from /readyz, and it never retries, so it hides no failure."""

import asyncio
from itertools import count

import aiohttp
from aiohttp import web

from benchmarks.faults.client import REPLICA_HEADER
from tests.support.server_process import ServerProcess

CHECK_SECONDS = 0.1


class Balancer:
    def __init__(self, replicas: list[ServerProcess], session: aiohttp.ClientSession) -> None:
        self._replicas = replicas
        self._session = session
        self._turns = count()
        self.ready: dict[int, str] = {}  # URLs, by the replica's number.

    async def watch(self, number: int) -> None:
        while True:
            if (url := self._replicas[number].url) and await self._is_ready(url):
                self.ready[number] = url
            else:
                self.ready.pop(number, None)
            await asyncio.sleep(CHECK_SECONDS)

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        body = await request.read()
        if not self.ready:
            return web.Response(status=503, text="no replica is ready")
        number, url = sorted(self.ready.items())[next(self._turns) % len(self.ready)]
        try:
            async with self._session.post(url + request.path, data=body, headers=request.headers) as response:
                headers = {"content-type": response.content_type, REPLICA_HEADER: str(number)}
                return web.Response(status=response.status, body=await response.read(), headers=headers)
        except aiohttp.ClientError as error:
            return web.Response(status=502, text=f"replica {number}: {error!r}")

    async def _is_ready(self, url: str) -> bool:
        try:
            async with self._session.get(f"{url}/readyz") as response:
                await response.read()
                return response.status == 200
        except aiohttp.ClientError:
            return False
