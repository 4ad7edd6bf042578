"""Tools without a gateway around them."""

import json

from tests.support.needs import shared_data
from tool_registry.definition import Effect
from tool_registry.names import public_name
from tool_registry.routes import McpRoute
from tool_registry.schemas import Schema
from tool_registry.tool import Tool


def make_tool(name="example", description="", schema=True, *, upstream="api", effect=Effect.READ, **more):
    return Tool(name, upstream, McpRoute(name), effect, Schema(schema), description, **more)


def real_tools():
    tools = []
    for line in shared_data("mcp-tools.jsonl").read_text().splitlines():
        row = json.loads(line)
        server, tool = row["server"], row["tool"]
        reads = (tool.get("annotations") or {}).get("readOnlyHint") or tool["name"].startswith(("get_", "list_"))
        name, effect = public_name(server, f"{server}_", tool["name"]), Effect.READ if reads else Effect.WRITE
        tools.append(make_tool(name, tool.get("description", ""), tool["inputSchema"], upstream=server, effect=effect))
    return tools
