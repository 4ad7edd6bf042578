"""The harness's way to roll a run back."""

from starlette.requests import Request
from starlette.responses import Response

from callgate_gateway.api import requests
from callgate_gateway.api.responses import error_response, json_response, turn_away
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.core.call import Agent, Api
from callgate_gateway.core.errors import Refused
from callgate_gateway.core.trace import read_trace
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.undo_report import Asker, Report, RollbackRequest


def rollback_route(gateway: Gateway) -> ApiRoute:
    async def roll_back_run(request: Request) -> Response:
        """Undo a run's writes, newest first."""
        agent = await requests.identify(request, gateway)
        if not isinstance(agent, Agent):
            return await turn_away(request, gateway, "runs")
        try:
            form = await requests.read_form(request, RollbackRequest)
            run_id = requests.read_id("run id", request.path_params["id"])
            asker = Asker(agent.name, Api("http"), agent, trace=read_trace(requests.header(request, b"traceparent")))
            return json_response(await gateway.rollbacks.roll_back(asker, run_id, form))
        except Refused as refusal:
            return error_response(refusal.error)

    return ApiRoute("POST /v1/runs/{id:anything}/rollback", roll_back_run, "agent", Report, body=RollbackRequest)
