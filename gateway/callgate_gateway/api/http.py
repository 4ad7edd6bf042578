"""The HTTP API: /v1/tools."""

import asyncio
import re
from functools import partial
from typing import Any

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from callgate_gateway.api import requests
from callgate_gateway.api.calls import call_route
from callgate_gateway.api.connections import Connection
from callgate_gateway.api.listing import Listing
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.responses import accepted, answer, error_response, json_response, success_body, turn_away
from callgate_gateway.api.routing import CALL_HEADERS, RUN_HEADER, ApiRoute
from callgate_gateway.core.call import Agent, Api
from callgate_gateway.core.errors import Refused, Unavailable, shorten, unavailable
from callgate_gateway.core.offload import LARGE_BYTES, in_thread
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.builtin import WAIT
from callgate_registry.exports import FORMATS, export
from callgate_registry.tool import Tool

CALL_PATH = "/v1/tools/"
_HTTP = Api("http")


class HttpApi:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        # fmt: off
        self.routes = [
            ApiRoute("POST /v1/tools/{name:anything}", self, "agent", shapes.SUCCESS, body=dict, headers=CALL_HEADERS,
                     name="call_tool", summary="Call a tool. The body is its arguments."),
            ApiRoute("GET /v1/tools", self._list, "agent", shapes.TOOLS, shapes.PROVIDER_TOOLS, headers=RUN_HEADER,
                     query=shapes.TOOLS_QUERY, name="list_tools", summary="The tools that this agent may call."),
            call_route(gateway),
        ]
        # fmt: on

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, name = Request(scope, receive), scope["path"].removeprefix(CALL_PATH)
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await (await turn_away(request, self._gateway, "http", name))(scope, receive, send)
        call = requests.read_call(request, agent, _HTTP, name)
        try:
            body = await requests.read_body(request)
            parse = requests.parse_arguments
            arguments = parse(body) if len(body) <= LARGE_BYTES else await in_thread(parse, body)
            call = replace(call, arguments=arguments, size_bytes=len(body))
        except Refused as refusal:
            call = replace(call, error=call.error or refusal.error)
        connection: Connection = scope["state"]["connection"]
        connection.watch(call.caller.leave)
        outcome = await self._gateway.call(call)
        if outcome.error:
            is_accepted = outcome.pending and name != WAIT and call.prefer and call.prefer.respond_async
            return await (accepted if is_accepted else answer)(outcome)(scope, receive, send)
        return await connection.send_json(send, 200, success_body(outcome))

    async def _list(self, request: Request) -> Response:
        agent = await requests.identify(request, self._gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, self._gateway, "http")
        try:
            listing, limit = _read_format(request), _read_limit(request)
            tools = await self._gateway.tools_for(agent, requests.read_run_id(requests.header(request, b"x-run-id")))
        except Refused as refusal:
            return error_response(refusal.error, call_id=None, run_id=None)
        except Unavailable:
            return error_response(unavailable("the gateway cannot reach its store"), call_id=None, run_id=None)
        if query := request.query_params.get("q", "").strip():
            snapshot, among = self._gateway.snapshots.snapshot, set(tools).__contains__
            # The first search of a large catalogue builds its index, and calls should not wait for that.
            tools = await asyncio.to_thread(lambda: snapshot.search.rank(query, among, len(tools)))
        published = self._gateway.snapshots.snapshot.published(agent, tools[:limit])
        return json_response({"tools": await listing.of(published)})


def _read_format(request: Request) -> Listing:
    name = request.query_params.get("format")
    if name is None:
        return _ORIGINALS
    if name not in FORMATS:
        raise requests.malformed(f'"{shorten(name)}" is not a format.', f"Use one of {', '.join(FORMATS)}, or none.")
    return _EXPORTS[name]


def _read_limit(request: Request) -> int | None:
    text = request.query_params.get("limit")
    if text is None:
        return None
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise requests.malformed(f'"{shorten(text)}" is not a limit.', "Give a whole number from 1 to 999999999.")
    return int(text)


def describe(tool: Tool) -> dict[str, Any]:
    entry = {
        "name": tool.name,
        "description": tool.full_description,
        "effect": tool.effect.value,
        "input_schema": tool.published_schema,
        "examples": tool.examples,
    }
    return entry | ({"output_schema": tool.output_schema.document} if tool.output_schema else {})


_ORIGINALS = Listing(describe)
_EXPORTS = {name: Listing(partial(export, format=name)) for name in FORMATS}
