"""callgate serve"""

import errno
import gc
import logging
import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from socket import socket
from typing import TYPE_CHECKING, Annotated

import typer

from callgate_gateway.cli.options import Config, Listen, config_path, read_address
from callgate_gateway.cli.output import Failure

if TYPE_CHECKING:
    from callgate_gateway.cli.workers import Worker
    from callgate_gateway.config.deployment import Deployment
    from callgate_gateway.config.state import State

log = logging.getLogger("callgate")


def serve(
    config: Config = None,
    listen: Listen = None,
    workers: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="Processes on the port. Needs Redis.")] = 1,
    leave_state: Annotated[
        bool, typer.Option("--leave-state", help="Start without the state that is in another folder or store.")
    ] = False,
) -> None:
    """Serve the deployment until SIGINT or SIGTERM. Any error in its files stops it from starting."""
    from callgate_gateway import app
    from callgate_gateway.cli.workers import supervise
    from callgate_gateway.config.deployment import load_deployment

    deployment = load_deployment(config_path(config))
    deployment.opens = deployment.state(leave_earlier=leave_state)
    address = listen or deployment.settings.listen
    # A call holds two sockets, and the usual soft limit is 1,024.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 10_240 if hard == resource.RLIM_INFINITY else hard), hard))
    with listening_on(address):
        if workers == 1 or not deployment.settings_sound:
            _run(deployment, address, None)
        elif not deployment.settings.store:
            raise Failure("--workers needs Redis, so that limits and keys are shared: set `store` in callgate.yaml")
        else:
            _start_logging(deployment)
            supervise(workers, _work, deployment.opens, app.listen(address))


def _work(worker: "Worker", state: "State", listener: socket) -> None:
    from callgate_gateway.config.deployment import load_deployment

    _run(replace(load_deployment(state.config), opens=state), None, listener, worker)


def _run(
    deployment: "Deployment", address: str | None, listener: socket | None, worker: "Worker | None" = None
) -> None:
    import uvloop

    from callgate_gateway.cli.audit_log import as_failure
    from callgate_gateway.cli.files import count_problems, print_problems, without_secrets
    from callgate_gateway.config.deployment import InvalidDeployment

    try:
        with as_failure():
            uvloop.run(_serve_until_stopped(deployment, address, listener, worker))
    except InvalidDeployment as invalid:
        print_problems(without_secrets(invalid.problems, deployment), stderr=True)
        raise Failure(f"not started: the deployment has {count_problems(invalid.problems)}") from None


def _start_logging(deployment: "Deployment") -> None:
    from callgate_gateway.telemetry.logs import configure_logging

    configure_logging(lambda: deployment.secrets.elsewhere, deployment.settings.telemetry.log_format)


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


async def _serve_until_stopped(
    deployment: "Deployment", address: str | None, listener: socket | None, worker: "Worker | None"
) -> None:
    from callgate_gateway import app
    from callgate_gateway.cli.signals import stop_event
    from callgate_gateway.telemetry.logs import configure_logging

    stop = stop_event()
    _start_logging(deployment)
    # Each full collection would walk every imported module, while calls wait and their time limit for Redis runs out.
    gc.freeze()
    gc.set_threshold(20_000)  # A call leaves few cycles, so frequent collections would find nothing.
    sys.setswitchinterval(0.0005)  # A call takes the GIL back dozens of times from a thread that checks a large one.
    async with app.serve(deployment, listener=listener, address=address) as serving:
        snapshots = serving.gateway.snapshots
        configure_logging(
            lambda: snapshots.snapshot.deployment.secrets.elsewhere,
            deployment.settings.telemetry.log_format,
            lambda text: snapshots.snapshot.redactor.text(text),
        )
        if worker:
            worker.started(stop)
        log.info("The console is at %s/console", serving.url)
        log.info("Serving on %s", serving.url)
        await stop.wait()
        log.info("Stopping once the calls in flight have ended")
