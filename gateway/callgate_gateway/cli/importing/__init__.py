"""Moving the servers in an MCP client's settings into a deployment."""
