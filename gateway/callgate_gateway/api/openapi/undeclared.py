"""The routes that are still served as plain `Route`s."""

from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.routing import CALL_HEADERS, RUN_HEADER, ApiRoute

# fmt: off
UNDECLARED = [
    ApiRoute("POST /v1/tools/{name:anything}", print, "agent", shapes.SUCCESS, body=dict, headers=CALL_HEADERS,
             name="call_tool", summary="Call a tool. The body is its arguments."),
    ApiRoute("GET /v1/tools", print, "agent", shapes.TOOLS, shapes.PROVIDER_TOOLS, query=shapes.TOOLS_QUERY,
             headers=RUN_HEADER, name="list_tools", summary="The tools that this agent may call."),
    ApiRoute("/mcp", print, "agent", body=dict, headers=CALL_HEADERS,
             name="mcp", summary="The same tools over MCP Streamable HTTP."),
    ApiRoute("/runs/{run_id:path}/mcp", print, "agent", body=dict, headers=CALL_HEADERS,
             name="mcp_in_run", summary="MCP, with the run's id in the URL.", published_path="/runs/{id}/mcp"),
    ApiRoute("GET HEAD POST PUT PATCH DELETE OPTIONS /proxy/{rest:anything}", print, "agent", headers=CALL_HEADERS,
             name="proxy", summary="Call a tool by its upstream's own method and path, which may hold slashes.",
             published_path="/proxy/{upstream}/{path}"),
]
# fmt: on
