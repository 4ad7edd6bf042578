"""/openapi.json. It says nothing of a deployment, so it needs no key."""

import asyncio
from functools import cache

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route


def openapi_route() -> Route:
    async def openapi(_: Request) -> Response:
        return Response(await asyncio.to_thread(_encoded), media_type="application/json")

    return Route("/openapi.json", openapi)


@cache
def _encoded() -> bytes:
    from callgate_gateway.api.openapi.document import (
        build,  # Most gateways are never asked, so none pays for it at start.
    )

    return msgspec.json.encode(build())
