"""The client side of MCP: tool servers reached over stdio or Streamable HTTP, in any protocol version.

`upstream` gives each caller a `session`, whose `connection` speaks MCP over a `channel`: `stdio` or `http`.
"""
