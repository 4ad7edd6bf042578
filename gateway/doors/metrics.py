"""/metrics, for any operator's key."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from gateway.doors import requests
from gateway.doors.responses import turn_away
from gateway.identity import Operator
from gateway.service import Gateway


def metrics_route(gateway: Gateway) -> Route:
    async def metrics(request: Request) -> Response:
        if not isinstance(await requests.identify(request, gateway), Operator):
            return await turn_away(request, gateway, "admin")
        from gateway.telemetry.prometheus import CONTENT_TYPE, Reading

        store_problem = await gateway.store.problem()
        tally, receivers = gateway.observer.tally, gateway.observer.webhooks.receivers
        snapshot = gateway.live.snapshot
        reading = Reading(
            worker=gateway.audit.chain,  # Each process has its own, and takes up an earlier one after a restart.
            tools={name: each.copy() for name, each in tally.tools.items()},
            events=dict(tally.events),
            unauthenticated=tally.unauthenticated,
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

    return Route("/metrics", metrics)
