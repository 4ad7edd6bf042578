"""A Starlette and aiohttp proxy that checks nothing and records nothing.

python -m benchmarks.speed.bare_proxy PORT UPSTREAM_URL
"""

import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


def proxy(upstream: str) -> Starlette:
    session: aiohttp.ClientSession

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        nonlocal session
        async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar()) as session:
            yield

    async def lookup(request: Request) -> Response:
        arguments = msgspec.json.decode(await request.body())
        async with session.get(f"{upstream}/items/{arguments.pop('item')}", params=arguments) as reply:
            return Response(await reply.read(), reply.status, media_type="application/json")

    async def order(request: Request) -> Response:
        headers = {"content-type": "application/json"}
        async with session.post(f"{upstream}/orders", data=await request.body(), headers=headers) as reply:
            return Response(await reply.read(), reply.status, media_type="application/json")

    routes = [Route("/v1/tools/lookup", lookup, methods=["POST"]), Route("/v1/tools/order", order, methods=["POST"])]
    return Starlette(routes=routes, lifespan=lifespan)


if __name__ == "__main__":
    uvicorn.run(
        proxy(sys.argv[2]),
        port=int(sys.argv[1]),
        loop="uvloop",
        http="httptools",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
    )
