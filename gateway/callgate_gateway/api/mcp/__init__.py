"""The MCP door: /mcp and /runs/{id}/mcp, over Streamable HTTP, for old and new revisions."""
