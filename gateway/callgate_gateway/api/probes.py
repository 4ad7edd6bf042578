"""/healthz and /readyz. They need no key, so they tell states and never addresses."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from callgate_gateway.api.openapi import shapes
from callgate_gateway.api.responses import json_response
from callgate_gateway.api.routing import ApiRoute
from callgate_gateway.pipeline.gateway import Gateway


def probe_routes(gateway: Gateway) -> list[Route]:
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
        report = {"status": "unavailable" if problems else "ready", "problems": problems, "upstreams": upstreams}
        report["files"] = "rejected; an earlier version is serving" if gateway.reloader.rejected else "in force"
        if gateway.shipper:
            report["audit_database"] = gateway.shipper.problem or "shipping"
        return json_response(report, 503 if problems else 200)

    return [
        ApiRoute("GET /healthz", get_health, None, shapes.HEALTH),
        ApiRoute("GET /readyz", get_readiness, None, shapes.READINESS),
    ]
