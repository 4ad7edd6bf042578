"""callgate demo"""

from typing import Annotated

import typer

from callgate_gateway.cli.options import Listen, UnreadConfig
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.serve import listening_on


def demo(
    once: Annotated[bool, typer.Option("--once", help="Exit after the walk-through.")] = False,
    service_only: Annotated[
        bool, typer.Option("--service-only", help="Run only the sales service, for a deployment made by init.")
    ] = False,
    listen: Listen = None,
    config: UnreadConfig = None,
) -> None:
    """Walk a scripted agent through the example deployment, then keep serving it."""
    import uvloop

    from callgate_gateway.cli.demo.agent import OffScript
    from callgate_gateway.cli.demo.stage import GATEWAY_ADDRESS, SERVICE_ADDRESS, run_demo, run_service

    if once and service_only:
        raise Failure("--service-only has no walk-through, so it takes no --once")
    address = listen or (SERVICE_ADDRESS if service_only else GATEWAY_ADDRESS)
    try:
        with listening_on(address):
            uvloop.run(run_service(address) if service_only else run_demo(address, once=once))
    except* OffScript as group:  # It leaves through the gateway's task group.
        raise Failure(f"the demo did not go as narrated: {group.exceptions[0]}") from None
