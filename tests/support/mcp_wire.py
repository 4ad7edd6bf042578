"""MCP requests to a gateway, as they are on the wire, for what the official client would not send."""

import json

import httpx

from tests.support.gateway import NO_TLS, bearer

MODERN, LEGACY = "2026-07-28", "2025-11-25"
ACCEPT = {"accept": "application/json, text/event-stream"}


def modern_message(method, capabilities=None, **params):
    meta = {
        "io.modelcontextprotocol/protocolVersion": MODERN,
        "io.modelcontextprotocol/clientCapabilities": capabilities or {},
    }
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": {**params, "_meta": meta}}


def modern(method, capabilities=None, *, agent="alice", **params):
    """Options for an httpx request."""
    headers = {"mcp-protocol-version": MODERN, "mcp-method": method, "mcp-name": params.get("name", "")}
    return {"json": modern_message(method, capabilities, **params), "headers": bearer(agent) | ACCEPT | headers}


def legacy(session, *, agent="alice", **message):
    headers = {"mcp-protocol-version": LEGACY, **({"mcp-session-id": session} if session else {})}
    return {"json": {"jsonrpc": "2.0", **message}, "headers": bearer(agent) | ACCEPT | headers}


def initialize_params(**capabilities):
    return {"protocolVersion": LEGACY, "capabilities": capabilities, "clientInfo": {"name": "test", "version": "1"}}


async def open_session(gateway, **capabilities):
    request = legacy(None, id=0, method="initialize", params=initialize_params(**capabilities))
    return (await gateway.http.post("/mcp", **request)).headers["mcp-session-id"]


async def events(response):
    async for line in response.aiter_lines():
        if line.startswith("data:"):
            yield json.loads(line.removeprefix("data:"))


def own_client(gateway):
    """One that stays open when the gateway is stopped."""
    return httpx.AsyncClient(base_url=gateway.url, timeout=30, verify=NO_TLS, trust_env=False)
