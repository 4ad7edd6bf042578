"""The client side of MCP: tool servers reached over stdio or Streamable HTTP, in any protocol version.

`upstream` keeps the sessions, `owners` says whose each is, and `calls` sends a call in one.
A `session`'s `connection` speaks MCP over a `channel`: `stdio` or `http`.
"""
