"""The client side of MCP: tool servers reached over stdio or Streamable HTTP, in any protocol version.

`upstream` gives each caller a `session`, whose `connection` speaks MCP over a `channel`: `stdio` or `http`.
"""

from callgate_gateway.upstreams.mcp.http import HttpTarget
from callgate_gateway.upstreams.mcp.stdio import StdioTarget
from callgate_gateway.upstreams.mcp.upstream import McpUpstream

__all__ = ["HttpTarget", "McpUpstream", "StdioTarget"]
