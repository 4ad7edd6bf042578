"""Who is measured, and the calls that each is sent."""

from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.speed.deployments import (
    BESIDE_OTHERS,
    EMBEDDED,
    MAIL,
    MARKED_MAIL,
    MCP_UPSTREAM,
    MCP_UPSTREAM_WITH_PROGRESS,
    REFUSING,
    WITH_REDIS,
    Deployment,
    catalogue,
)
from benchmarks.speed.service import MAILS_IN_2_KB, PROGRESS, Json
from benchmarks.speed.traffic import BARE_PROXY, HTTP_API, MCP, SERVICE, Dialect, mcp_client


@dataclass(frozen=True)
class Contender:
    program: Deployment | str
    """Callgate with these files, or "bare", or one of FastMCP's servers: "openapi" or "proxy"."""
    dialect: Dialect
    tools: Sequence[str] = ("lookup",)
    direct: Dialect = SERVICE
    """How it calls the upstream."""
    arguments: Json | None = None
    """Added to those of every call."""


def _calling_every_tool(deployment: Deployment) -> Contender:
    return Contender(deployment, HTTP_API, [tool["name"] for tool in deployment.tools])


_ASKABLE = {"elicitation": {}, "roots": {}}
_2_KB = {"mails": MAILS_IN_2_KB}
_AIMED = _2_KB | {"to": "stranger@example.org"}  # No result has it, so all that a run has read is searched.

CONTENDERS = {
    "bare": Contender("bare", BARE_PROXY),
    "bare-write": Contender("bare", BARE_PROXY, ["order"]),
    "fastmcp-openapi": Contender("openapi", MCP),
    "fastmcp-proxy": Contender("proxy", MCP, direct=MCP),
    "callgate-http": Contender(EMBEDDED, HTTP_API),
    "callgate-write": Contender(EMBEDDED, HTTP_API, ["order"]),
    "callgate-mcp": Contender(EMBEDDED, MCP),
    "callgate-mcp-upstream": Contender(MCP_UPSTREAM, MCP, direct=MCP),
    "callgate-legacy": Contender(EMBEDDED, mcp_client(legacy=True, capabilities=_ASKABLE)),
    "callgate-legacy-upstream": Contender(MCP_UPSTREAM, mcp_client(legacy=True), direct=MCP),
    "callgate-legacy-elicitation": Contender(MCP_UPSTREAM, mcp_client(legacy=True, capabilities=_ASKABLE), direct=MCP),
    "callgate-progress": Contender(MCP_UPSTREAM_WITH_PROGRESS, mcp_client(progress=PROGRESS), direct=MCP),
    "callgate-legacy-progress": Contender(
        MCP_UPSTREAM_WITH_PROGRESS, mcp_client(legacy=True, progress=PROGRESS), direct=MCP
    ),
    "callgate-token": Contender(EMBEDDED, mcp_client(progress=())),
    "callgate-token-upstream": Contender(MCP_UPSTREAM, mcp_client(progress=()), direct=MCP),
    "callgate-legacy-token-upstream": Contender(MCP_UPSTREAM, mcp_client(legacy=True, progress=()), direct=MCP),
    "callgate-beside-others": Contender(BESIDE_OTHERS, HTTP_API),
    "callgate-mail": Contender(MAIL, HTTP_API, arguments=_2_KB),
    "callgate-marked-mail": Contender(MARKED_MAIL, HTTP_API, arguments=_2_KB),
    "callgate-mail-write": Contender(MAIL, HTTP_API, ["order"], arguments=_AIMED),
    "callgate-marked-mail-write": Contender(MARKED_MAIL, HTTP_API, ["order"], arguments=_AIMED),
    "callgate-refusing": Contender(REFUSING, HTTP_API),
    "callgate-redis": Contender(WITH_REDIS, HTTP_API),
    "callgate-10-tools": _calling_every_tool(catalogue(tools=10, rules=10)),
    "callgate-5000-tools": _calling_every_tool(catalogue(tools=5000, rules=1000)),
}
