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
        """Undo a run's writes, newest first.

        The answer is 200 even if it stopped early, so read `complete`. The `reason` of the write in `failed` is
        `conflict` (its `verify` no longer holds), `unchecked` (that check could not run), `in_doubt`, `unreadable`
        (no key decrypts what was stored), or the error code of the undo call.

        The `reason` of a write in `cannot_undo` is `no_undo`, `in_doubt`, `no_result` (the `undo` needs an answer
        that was lost), `other_user`, `skipped` or `expired`.

        It waits up to 10 s for a running write or another rollback in the same tree of runs, and then answers
        `in_progress`. New writes get `in_progress` until it ends. Undo calls ignore the run's end, pause, budget,
        tools and plan. Of several writes to one record, a dry run can check only the newest.
        """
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
