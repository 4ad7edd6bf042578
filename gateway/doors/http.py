"""The HTTP door: /v1/tools."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.call import Call
from gateway.doors import requests
from gateway.doors.responses import answer, json_response, turn_away
from gateway.errors import Refused
from gateway.identity import Agent
from gateway.service import Gateway
from tool_registry.tool import Tool


class HttpDoor:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.routes = [
            Route("/v1/tools/{name:path}", self._call, methods=["POST"]),
            Route("/v1/tools", self._list, methods=["GET"]),
        ]

    async def _call(self, request: Request) -> Response:
        name = request.path_params["name"]
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, self._gateway, "http", name)
        call = Call(agent, "http", name)
        try:
            call.run_id = requests.read_run_id(requests.header_text(request, "x-run-id"))
            call.arguments = requests.read_arguments(requests.parse_json(await requests.read_body(request)))
        except Refused as refusal:
            call.error = refusal.error
        await requests.while_connected(request.receive, call, self._gateway.call(call))
        return answer(call)

    async def _list(self, request: Request) -> Response:
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, self._gateway, "http")
        await self._gateway.live.first_listings()
        return json_response({"tools": [describe(tool) for tool in self._gateway.live.snapshot.tools_for(agent)]})


def describe(tool: Tool) -> dict[str, Any]:
    entry = {
        "name": tool.name,
        "description": tool.full_description,
        "effect": tool.effect.value,
        "input_schema": tool.published_schema,
        "examples": tool.examples,
    }
    return entry | ({"output_schema": tool.output_schema.document} if tool.output_schema else {})
