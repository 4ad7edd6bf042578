"""/metrics, for any operator's key."""

import asyncio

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
        from callgate_gateway.telemetry.prometheus import CONTENT_TYPE, Reading

        store_problem = await gateway.store.problem()
        metrics, receivers = gateway.observer.metrics, gateway.observer.webhooks.receivers
        snapshot = gateway.snapshots.snapshot
        reading = Reading(
            worker=gateway.audit.chain,  # Each process has its own, and takes up an earlier one after a restart.
            tools={name: each.copy() for name, each in metrics.tools.items()},
            events=dict(metrics.events),
            unauthenticated=metrics.unauthenticated,
            in_flight=gateway.in_flight,
            circuits={name: state for name, state in gateway.circuits.not_closed().items() if name in snapshot.tools},
            upstreams={name: each.state for name, each in snapshot.upstreams.items()},
            webhooks={name: dict(each.results) for name, each in receivers.items()},
            webhooks_waiting={name: len(each.waiting) for name, each in receivers.items()},
            files_in_force=not gateway.reloader.rejected,
            store_usable=store_problem is None,
            audit_usable=gateway.audit.problem is None,
        )
        # A connection that stayed open would reach the same one of several workers every time.
        headers = {"Content-Type": CONTENT_TYPE, "Connection": "close"}
        return Response(await asyncio.to_thread(reading.to_text), headers=headers)

    return ApiRoute("GET /metrics", get_metrics, "auditor", "text/plain")
