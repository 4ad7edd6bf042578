"""/metrics, for any operator's key."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callgate_gateway.api import requests
from callgate_gateway.api.responses import turn_away
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.auth.identity import Operator
from callgate_gateway.pipeline.gateway import Gateway


def metrics_route(gateway: Gateway) -> Route:
    async def get_metrics(request: Request) -> Response:
        """Prometheus metrics."""
        if not isinstance(await requests.identify(request, gateway), Operator):
            return await turn_away(request, gateway, "admin")
        from callgate_gateway.api.prometheus import CONTENT_TYPE, scrape

        # A connection that stayed open would reach the same one of several workers every time.
        headers = {"Content-Type": CONTENT_TYPE, "Connection": "close"}
        return Response(await scrape(gateway), headers=headers)

    return ApiRoute("GET /metrics", get_metrics, "auditor", "text/plain")
