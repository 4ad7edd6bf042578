"""The operators' door: /admin."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.doors import requests
from gateway.doors.responses import error_response, json_response, turn_away
from gateway.errors import Refused, Unavailable, unavailable
from gateway.identity import Operator
from gateway.operations import Operations
from gateway.service import Gateway

Handler = Callable[[Request, Operations], Awaitable[Any]]


class _Acceptance(msgspec.Struct, forbid_unknown_fields=True):
    tools: list[str] | None = None


class AdminDoor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.routes = [
            self._route("GET", "/admin/tools/changes", self._changes),
            self._route("POST", "/admin/tools/accept", self._accept),
        ]

    def _route(self, method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            operator = await requests.identify(request, self._gateway)
            if not isinstance(operator, Operator):
                return await turn_away(request, self._gateway, "admin")
            try:
                return json_response(await handler(request, Operations(self._gateway, operator)))
            except Refused as refusal:
                return error_response(refusal.error)
            except Unavailable as cause:
                return error_response(unavailable(str(cause)))

        return Route(path, endpoint, methods=[method])

    async def _changes(self, _: Request, operations: Operations) -> Any:
        await self._gateway.live.first_listings()
        return {"changes": operations.held_back()}

    async def _accept(self, request: Request, operations: Operations) -> Any:
        return {"accepted": await operations.accept_tools((await requests.read_form(request, _Acceptance)).tools)}
