"""Letting web pages of the allowed origins use the MCP endpoint, and find where to get a token for it."""

import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send
from yarl import URL

from callgate_gateway.pipeline.gateway import Gateway

_PATHS = re.compile(r"/mcp/?|/runs/.+/mcp|/\.well-known/oauth-protected-resource(/mcp/?)?")


def origin_allowed(origin: str, gateway: Gateway) -> bool:
    try:
        url = URL(origin)
        allowed = gateway.snapshots.snapshot.deployment.settings.allowed_origins
        return url.host in ("localhost", "127.0.0.1", "::1") or any(url == URL(each).origin() for each in allowed)
    except ValueError:
        return False


class CrossOrigin(CORSMiddleware):
    """Cookies are never allowed: a page must hold a key of its own."""

    def __init__(self, app: ASGIApp, gateway: Gateway) -> None:
        super().__init__(
            app,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),  # Tools choose the names of the `Mcp-Param-*` headers.
            allow_private_network=True,
            expose_headers=("Mcp-Session-Id", "WWW-Authenticate", "Retry-After"),
        )
        self._gateway = gateway

    def is_allowed_origin(self, origin: str) -> bool:
        return origin_allowed(origin, self._gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        applies = _PATHS.fullmatch(scope["path"]) and self.is_allowed_origin(Headers(scope=scope).get("origin", ""))
        await (super().__call__ if applies else self.app)(scope, receive, send)
