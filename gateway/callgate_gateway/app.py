"""The gateway on a socket."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from math import ceil
from typing import cast

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from callgate_gateway.api.admin import AdminApi
from callgate_gateway.api.connections import KEEP_ALIVE_SECONDS, Connection, drop_stalled, keep_kernel_queue_short
from callgate_gateway.api.cors import CrossOrigin
from callgate_gateway.api.http import CALL_PATH, HttpApi
from callgate_gateway.api.https import HttpsProtocol
from callgate_gateway.api.mcp.endpoint import McpEndpoint
from callgate_gateway.api.monitoring import metrics_route, probe_routes
from callgate_gateway.api.oauth import metadata_routes
from callgate_gateway.api.openapi import openapi_route
from callgate_gateway.api.proxy import ReverseProxy
from callgate_gateway.api.replicas import reporting
from callgate_gateway.api.responses import behind_proxies, error_response
from callgate_gateway.api.rollback import rollback_route
from callgate_gateway.api.runs import RunsApi
from callgate_gateway.config.address import split_address
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.console.routes import Console
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.tls import ReloadingContext, TlsFiles
from callgate_gateway.pipeline.gateway import Gateway, open_gateway

_ANSWERING_SECONDS = 15  # Allowed, beyond a call and its fallback, for reading the request and writing the answer.


@dataclass(frozen=True)
class Serving:
    gateway: Gateway
    url: str


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Whoever runs the process decides what a signal means.


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048)


@asynccontextmanager
async def serve_asgi(
    app: ASGIApp,
    listener: socket.socket,
    before_stopping: Callable[[uvicorn.Config], None] = lambda _: None,
    clock: Clock | None = None,
    certificate: ReloadingContext | None = None,
) -> AsyncIterator[str]:
    """Serves until the block ends, then lets requests in flight finish. Yields the base URL."""
    config = uvicorn.Config(
        app,
        http=cast(type[Connection], partial(HttpsProtocol, certificate)) if certificate else Connection,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,  # See `behind_proxies`.
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    host, port = listener.getsockname()[:2]
    keep_kernel_queue_short(listener)
    task = asyncio.create_task(server.serve([listener]))
    connections = cast(set[Connection], server.server_state.connections)
    dropping = asyncio.create_task(drop_stalled(connections, clock or Clock()))
    task.add_done_callback(lambda _: dropping.cancel())
    try:
        yield f"{'https' if certificate else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
    finally:
        while not server.started and not task.done():
            await asyncio.sleep(0)
        before_stopping(config)
        server.should_exit = True
        await task


@asynccontextmanager
async def serve(
    deployment: Deployment,
    *,
    listener: socket.socket | None = None,
    address: str | None = None,
    clock: Clock | None = None,
) -> AsyncIterator[Serving]:
    """Raises what `open_gateway` does, or OSError if the address is taken."""
    async with open_gateway(deployment, clock) as gateway:
        http, mcp = HttpApi(gateway), McpEndpoint(gateway)
        routes = [*http.routes, *mcp.routes, *AdminApi(gateway).routes, *probe_routes(gateway)]
        routes += [*ReverseProxy(gateway).routes, rollback_route(gateway), *RunsApi(gateway).routes]
        routes += [*metadata_routes(gateway), metrics_route(gateway), openapi_route()]
        console = Console(gateway)
        routes += console.routes
        routed = behind_proxies(Starlette(routes=routes, exception_handlers={404: _no_route, 405: _no_route}))
        app = _calls_first(http, mcp, CrossOrigin(routed, gateway))
        listener = listener or listen(address or deployment.settings.listen)
        serving = serve_asgi(app, listener, partial(_plan_stop, gateway), gateway.clock, _certificate(deployment))
        async with mcp.sdk.manager.run(), reporting(gateway), serving as url:
            console.links.listening_on = url
            try:
                yield Serving(gateway, url)
            finally:
                mcp.close()


def _certificate(deployment: Deployment) -> ReloadingContext | None:
    if not (tls := deployment.settings.tls):
        return None
    certificate = ReloadingContext("the listener", tls.files(deployment.folder), TlsFiles.server_context)
    certificate.current()  # So that there is a sound pair to keep.
    return certificate


def _calls_first(http: ASGIApp, mcp: ASGIApp, routed: ASGIApp) -> ASGIApp:
    """A short cut past the router and its middleware, for the two routes that carry nearly all the traffic."""

    def app(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] == "POST" and scope["path"].startswith(CALL_PATH):
            return http(scope, receive, send)
        is_plain_mcp = scope["path"] == "/mcp" and b"origin" not in dict(scope["headers"])
        return (mcp if is_plain_mcp else routed)(scope, receive, send)

    return app


def _plan_stop(gateway: Gateway, config: uvicorn.Config) -> None:
    snapshot = gateway.snapshots.snapshot
    settings, gateway.stopping = snapshot.deployment.settings, True
    gateway.waiting.stop()
    config.timeout_lame_duck = ceil(settings.linger_seconds)
    longest_call = max((tool.longest_seconds for tool in snapshot.tools.values()), default=0)
    config.timeout_graceful_shutdown = ceil(2 * longest_call) + _ANSWERING_SECONDS


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    advice = "List tools with GET /v1/tools, and call one with POST /v1/tools/{name}."
    response = error_response(Error(Code.MALFORMED_REQUEST, f"There is no such {request.method} route.", advice))
    response.status_code = error.status_code
    response.headers.update(error.headers or {})
    return response
