"""/openapi.json. It says nothing of a deployment, so it needs no key."""

import asyncio

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.api.openapi.document import build
from callgate_gateway.api.routing import ApiRoute


def openapi_route() -> ApiRoute:
    encoded = b""

    async def get_openapi(request: Request) -> Response:
        """This document."""
        nonlocal encoded
        encoded = encoded or msgspec.json.encode(await asyncio.to_thread(build, request.app.routes))
        return Response(encoded, media_type="application/json")

    return ApiRoute("GET /openapi.json", get_openapi, None, dict)
