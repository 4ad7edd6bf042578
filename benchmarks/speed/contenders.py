"""Who is measured, and the calls that each is sent."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.speed.deployments import EMBEDDED, MCP_UPSTREAM, WITH_REDIS, Deployment, catalogue
from benchmarks.speed.traffic import BARE_PROXY, HTTP_API, MCP, SERVICE, Dialect


@dataclass(frozen=True)
class Contender:
    program: Deployment | str
    """Callgate with these files, or "bare", or one of FastMCP's servers: "openapi" or "proxy"."""
    dialect: Dialect
    tools: Sequence[str] = ("lookup",)
    direct: Dialect = SERVICE
    """How it calls the upstream."""


def _calling_every_tool(deployment: Deployment) -> Contender:
    return Contender(deployment, HTTP_API, [tool["name"] for tool in deployment.tools])


CONTENDERS = {
    "bare": Contender("bare", BARE_PROXY),
    "bare-write": Contender("bare", BARE_PROXY, ["order"]),
    "fastmcp-openapi": Contender("openapi", MCP),
    "fastmcp-proxy": Contender("proxy", MCP, direct=MCP),
    "callgate-http": Contender(EMBEDDED, HTTP_API),
    "callgate-write": Contender(EMBEDDED, HTTP_API, ["order"]),
    "callgate-mcp": Contender(EMBEDDED, MCP),
    "callgate-mcp-upstream": Contender(MCP_UPSTREAM, MCP, direct=MCP),
    "callgate-redis": Contender(WITH_REDIS, HTTP_API),
    "callgate-10-tools": _calling_every_tool(catalogue(tools=10, rules=10)),
    "callgate-5000-tools": _calling_every_tool(catalogue(tools=5000, rules=1000)),
}
