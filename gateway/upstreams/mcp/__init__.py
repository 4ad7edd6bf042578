"""The client side of MCP: tool servers reached over stdio or Streamable HTTP, in either protocol era.

`upstream` keeps one `connection` alive. A connection speaks MCP over a `channel`, which is `stdio` or `http`.
"""

from gateway.upstreams.mcp.http import HttpTarget
from gateway.upstreams.mcp.stdio import StdioTarget
from gateway.upstreams.mcp.upstream import McpUpstream

__all__ = ["HttpTarget", "McpUpstream", "StdioTarget"]
