"""The state of one gateway process: its probes, its metrics, and its status for operators."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callgate_gateway.api import requests
from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.responses import json_response, turn_away
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.auth.identity import Operator
from callgate_gateway.pipeline.gateway import Gateway


def probe_routes(gateway: Gateway) -> list[Route]:
    """They need no key, so they tell states and never addresses."""

    async def get_health(_: Request) -> Response:
        """Whether the process is alive."""
        return json_response({"status": "alive"})

    async def get_readiness(_: Request) -> Response:
        """Whether it can serve calls."""
        # An upstream that is down leaves the gateway ready: its other tools work, and no replica would do better.
        problems = await gateway.problems()
        upstreams = {
            name: upstream.state
            for name, upstream in gateway.snapshots.snapshot.upstreams.items()
            if upstream.settings.imports
        }
        # So does one node of a Redis Cluster: every replica would leave service at once, and refuse every agent.
        partial = [] if problems else await _partial_outage(gateway)
        state = "unavailable" if problems else "degraded" if partial else "ready"
        report = {"status": state, "problems": problems or partial, "upstreams": upstreams}
        report["files"] = "rejected; an earlier version is serving" if gateway.reloader.rejected else "in force"
        if gateway.shipper:
            report["audit_database"] = gateway.shipper.problem or "shipping"
        return json_response(report, 503 if problems else 200)

    return [
        ApiRoute("GET /healthz", get_health, None, shapes.HEALTH),
        ApiRoute("GET /readyz", get_readiness, None, shapes.READINESS),
    ]


async def _partial_outage(gateway: Gateway) -> list[str]:
    return [outage] if (outage := await gateway.store.partial_outage()) else []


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


async def status(gateway: Gateway) -> dict[str, Any]:
    snapshot = gateway.snapshots.snapshot
    scrub = snapshot.deployment.secrets.elsewhere.text
    problems = await gateway.problems()
    warnings = [*snapshot.problems, *([] if problems else await _partial_outage(gateway))]
    warnings += filter(None, [gateway.pruner.problem])
    return {
        "version": snapshot.deployment.version,
        "unavailable": problems,
        "audit_database": gateway.shipper and (gateway.shipper.problem or "shipping"),
        "rejected_edit": [scrub(str(problem)) for problem in gateway.reloader.rejected],
        "warnings": [scrub(str(problem)) for problem in warnings],
        "upstreams": {
            name: {"state": each.state, "problem": each.problem} for name, each in snapshot.upstreams.items()
        },
        "circuits": gateway.circuits.not_closed(),
        "held_back": len(snapshot.held_back),
    }
