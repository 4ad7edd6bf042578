"""The gateway in this process, or in several on one port. This loads server code, so import it inside the command."""

import asyncio
import gc
import logging
import multiprocessing
import signal
import sys
import time
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from socket import socket

import uvloop

from callgate_gateway import app
from callgate_gateway.cli.audit_log import as_failure
from callgate_gateway.cli.files import count_problems, print_problems, without_secrets
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.signals import stop_event
from callgate_gateway.config.deployment import Deployment, InvalidDeployment, load_deployment
from callgate_gateway.config.state_location import State
from callgate_gateway.telemetry.logs import configure_logging

log = logging.getLogger("callgate")

_RESTART_SECONDS = 1
_SPAWN = multiprocessing.get_context("spawn")


def run_gateway(deployment: Deployment, where: str | socket, supervisor: Connection | None = None) -> None:
    """`where` is an address, or a worker's share of the port."""
    try:
        with as_failure():
            uvloop.run(_serve_until_stopped(deployment, where, supervisor))
    except InvalidDeployment as invalid:
        print_problems(without_secrets(invalid.problems, deployment), stderr=True)
        raise Failure(f"not started: the deployment has {count_problems(invalid.problems)}") from None


async def _serve_until_stopped(deployment: Deployment, where: str | socket, supervisor: Connection | None) -> None:
    stop, log_format = stop_event(), deployment.settings.telemetry.log_format
    configure_logging(lambda: deployment.secrets.elsewhere, log_format)
    # Each full collection would walk every imported module, while calls wait and their time limit for Redis runs out.
    gc.freeze()
    gc.set_threshold(20_000)  # A call leaves few cycles, so frequent collections would find nothing.
    sys.setswitchinterval(0.0005)  # A call takes the GIL back dozens of times from a thread that checks a large one.
    server = app.serve(deployment, address=where) if isinstance(where, str) else app.serve(deployment, listener=where)
    async with server as serving:
        snapshots = serving.gateway.snapshots
        configure_logging(
            lambda: snapshots.snapshot.deployment.secrets.elsewhere,
            log_format,
            lambda text: snapshots.snapshot.redactor.text(text),
        )
        if supervisor:
            _report_started(supervisor, stop)
        log.info("The console is at %s/console", serving.url)
        log.info("Serving on %s", serving.url)
        await stop.wait()
        log.info("Stopping once the calls in flight have ended")


def _report_started(supervisor: Connection, stop: asyncio.Event) -> None:
    """Sets `stop` when the supervisor closes its end, on purpose or by dying."""
    loop, descriptor = asyncio.get_running_loop(), supervisor.fileno()

    def hang_up() -> None:
        loop.remove_reader(descriptor)
        stop.set()

    with suppress(OSError):
        supervisor.send(None)
    loop.add_reader(descriptor, hang_up)


def supervise(count: int, deployment: Deployment, state: State, address: str) -> None:
    """Replaces a worker that dies. Returns after SIGINT or SIGTERM, once every worker has ended."""
    configure_logging(lambda: deployment.secrets.elsewhere, deployment.settings.telemetry.log_format)
    listener = app.listen(address)
    workers: dict[BaseProcess, Connection] = {}

    def start() -> Connection:
        ours, theirs = _SPAWN.Pipe()
        process = _SPAWN.Process(target=_work, args=(state, listener, theirs))
        process.start()
        theirs.close()
        workers[process] = ours
        return ours

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The first starts alone, so that a fault in the files is reported once.
        try:
            start().recv()
        except EOFError:
            sys.exit(1)
        state = replace(state, checked=True)
        while True:
            while len(workers) < count:
                start()
            wait([process.sentinel for process in workers])
            time.sleep(_RESTART_SECONDS)
            for process in [process for process in workers if not process.is_alive()]:
                log.error("Worker %s ended with status %s; starting another", process.pid, process.exitcode)
                workers.pop(process).close()
    except KeyboardInterrupt:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
    finally:
        listener.close()
        for connection in workers.values():
            connection.close()
        for process in workers:
            process.join()


def _work(state: State, listener: socket, supervisor: Connection) -> None:
    try:
        run_gateway(replace(load_deployment(state.config), opens=state), listener, supervisor)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
