"""GET /v1/calls/{call_id}: the answer of a call that its caller did not stay for."""

import re
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.api import requests
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.responses import answer, error_response, turn_away
from callgate_gateway.api.routing import RUN_HEADER, ApiRoute
from callgate_gateway.core.call import Agent, Caller
from callgate_gateway.core.errors import Refused, Unavailable, shorten
from callgate_gateway.core.prefer import MAX_WAIT_SECONDS
from callgate_gateway.pipeline.fetching import unreadable
from callgate_gateway.pipeline.gateway import Gateway

_QUERY = {"wait": Annotated[float, Meta(ge=0, description="How many seconds to wait for the answer.")]}


def call_route(gateway: Gateway) -> ApiRoute:
    async def get_call(request: Request) -> Response:
        """The answer of a write or a background call, or `in_progress`."""
        agent = await requests.identify(request, gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, gateway, "http")
        caller, named = Caller(), requests.header(request, b"x-run-id")
        request.state.connection.watch(caller.leave)
        try:
            run_id, seconds = requests.read_run_id(named) if named else None, _read_wait(request)
            call_id = request.path_params["call_id"]
            return answer(await gateway.background.answer(agent, call_id, seconds, run_id=run_id, caller=caller))
        except Refused as refusal:
            return error_response(refusal.error, call_id=None, run_id=None)
        except Unavailable:
            return error_response(unreadable(), call_id=None, run_id=None)

    return ApiRoute("GET /v1/calls/{call_id}", get_call, "agent", shapes.SUCCESS, headers=RUN_HEADER, query=_QUERY)


def _read_wait(request: Request) -> float:
    text = request.query_params.get("wait", "0")
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", text):
        raise requests.malformed(f'"{shorten(text)}" is not a time to wait.', "Give a number of seconds, such as 30.")
    return min(float(text), MAX_WAIT_SECONDS)
