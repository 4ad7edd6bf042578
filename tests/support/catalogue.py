"""Tools without a gateway around them."""

import json

from callgate_registry.catalog import public_name
from callgate_registry.definition import Effect
from callgate_registry.routes import McpRoute
from callgate_registry.schemas import Schema
from callgate_registry.tool import Tool
from tests.support.needs import shared_data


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
