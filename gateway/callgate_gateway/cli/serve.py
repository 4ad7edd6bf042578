"""callgate serve and demo"""

import errno
import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from callgate_gateway.cli.options import Config, Listen, UnreadConfig, config_path, read_address
from callgate_gateway.cli.output import Failure


def serve(
    config: Config = None,
    listen: Listen = None,
    workers: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Processes on the port. Needs Redis.")] = 1,
    leave_state: Annotated[
        bool, typer.Option("--leave-state", help="Start without the state that is in another folder or store.")
    ] = False,
) -> None:
    """Serve the deployment until SIGINT or SIGTERM. Any error in its files stops it from starting."""
    gc.disable()  # Collecting while modules and files load would take a tenth of their time, and free next to nothing.
    from callgate_gateway.cli.serving import run_gateway, supervise
    from callgate_gateway.config.deployment import load_deployment

    try:
        deployment = load_deployment(config_path(config))
    finally:
        gc.freeze()
        gc.enable()
    deployment.opens = deployment.state(leave_earlier=leave_state)
    address = listen or deployment.settings.listen
    # A call holds two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240 if hard == resource.RLIM_INFINITY else hard), hard))
    with listening_on(address):
        if workers == 1 or not deployment.settings_sound:
            run_gateway(deployment, address)
        elif not deployment.settings.store:
            raise Failure("--workers needs Redis, so that limits and keys are shared: set `store` in callgate.yaml")
        else:
            supervise(workers, deployment, deployment.opens, address)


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


@contextmanager
def listening_on(address: str) -> Iterator[None]:
    """Words the failures of an address that is malformed, taken or not this machine's."""
    read_address(address)
    try:
        yield
    except OSError as error:
        if (error.errno or 0) < 0:  # The resolver's codes.
            raise Failure(f"cannot listen on {address}: the host is not known") from None
        if error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL, errno.EACCES) and not error.filename:
            raise Failure(f"cannot listen on {address}: {os.strerror(error.errno)}; try --listen") from None
        raise
