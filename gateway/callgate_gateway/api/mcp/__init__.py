"""The MCP endpoints: /mcp and /runs/{id}/mcp, over Streamable HTTP, for old and new revisions."""
