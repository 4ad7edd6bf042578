"""Several gateway processes on one port. One that dies is replaced, and none outlives its supervisor."""

import asyncio
import logging
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from socket import socket

from callgate_gateway.cli.output import Failure
from callgate_gateway.config.state import State

log = logging.getLogger("callgate")

_RESTART_SECONDS = 1
_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Worker:
    _supervisor: Connection

    def started(self, stop: asyncio.Event) -> None:
        """Sets `stop` when the supervisor closes its end, on purpose or by dying."""
        loop, descriptor = asyncio.get_running_loop(), self._supervisor.fileno()

        def hang_up() -> None:
            loop.remove_reader(descriptor)
            stop.set()

        with suppress(OSError):
            self._supervisor.send(None)
        loop.add_reader(descriptor, hang_up)


Work = Callable[[Worker, State, socket], None]


def supervise(count: int, work: Work, state: State, listener: socket) -> None:
    """Returns after SIGINT or SIGTERM, once every worker has ended."""
    workers: dict[BaseProcess, Connection] = {}

    def start() -> Connection:
        ours, theirs = _SPAWN.Pipe()
        process = _SPAWN.Process(target=_run, args=(work, Worker(theirs), state, listener))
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


def _run(work: Work, worker: Worker, state: State, listener: socket) -> None:
    try:
        work(worker, state, listener)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")
