"""FastMCP in the fastest set-up that its own options give. It runs in .venv-fastmcp.

python -m benchmarks.speed.fastmcp_server openapi|proxy PORT UPSTREAM_URL
"""

import sys

import fastmcp  # type: ignore[import-not-found]
import httpx2
import uvicorn
import uvloop

from benchmarks.speed.service import MCP_REVISION, SCHEMA

_PARAMETERS = [
    {"name": name, "in": "path" if name == "item" else "query", "required": name in SCHEMA["required"], "schema": each}
    for name, each in SCHEMA["properties"].items()
]
_LOOKUP = {"operationId": "lookup", "parameters": _PARAMETERS, "responses": {"200": {"description": "Stock."}}}
OPENAPI = {"openapi": "3.1.0", "info": {"title": "Stock", "version": "1"}, "paths": {"/items/{item}": {"get": _LOOKUP}}}


def http_client(upstream: str) -> httpx2.AsyncClient:
    """Timeouts cost time on each call, and loading certificates at the start. Plain HTTP on loopback needs neither."""
    return httpx2.AsyncClient(base_url=upstream, trust_env=False, timeout=None, verify=False)


async def serve(server: fastmcp.FastMCP, port: int) -> None:
    app = server.http_app(json_response=True, stateless_http=True, host_origin_protection=False)
    config = uvicorn.Config(
        app,
        port=port,
        http="httptools",
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
    )
    await uvicorn.Server(config).serve()


async def serve_openapi(port: int, upstream: str) -> None:
    async with http_client(upstream) as client:
        server = fastmcp.FastMCP.from_openapi(
            OPENAPI, client, validate_output=False, forward_client_headers=False, dereference_schemas=False
        )
        await serve(server, port)


async def serve_proxy(port: int, upstream: str) -> None:
    transport = fastmcp.client.StreamableHttpTransport(
        f"{upstream}/mcp", httpx_client_factory=lambda **_: http_client(upstream)
    )
    # Given a connected client, the proxy shares its session among all calls. By default each call opens one.
    async with fastmcp.Client(transport, mode=MCP_REVISION) as client:
        await serve(fastmcp.server.create_proxy(client, dereference_schemas=False), port)


if __name__ == "__main__":
    kind, port, upstream = sys.argv[1:]
    uvloop.run({"openapi": serve_openapi, "proxy": serve_proxy}[kind](int(port), upstream))
