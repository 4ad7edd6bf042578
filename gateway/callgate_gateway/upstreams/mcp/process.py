"""A server's process, which `reaper` starts and sees to its end."""

import asyncio
import errno
import json
import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import cast

from mcp.client.stdio import get_default_environment

from callgate_gateway.config.settings import McpSettings
from callgate_gateway.core.proxies import variables_for_child
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES
from callgate_gateway.upstreams.mcp.framing import Lines, Overlong

log = logging.getLogger("callgate.upstream")

EXIT_GRACE_SECONDS = 1.0
LAST_OUTPUT_SECONDS = 0.05
MAX_LOG_LINE_BYTES = 8192

# Not imported: it is a program.
_REAPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")))
_REAPER_SECONDS = 3.0  # It takes at most two, and then kills itself.
_STDIN, _STDOUT, _STDERR = 0, 1, 2
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class Process(asyncio.SubprocessProtocol):
    def __init__(
        self,
        name: str,
        server: McpSettings,
        folder: Path,
        on_line: Callable[[bytes | Overlong], None],
        on_end: Callable[[str], None],
    ) -> None:
        self.problem: str | None = None  # Why it has ended.
        self.writable = asyncio.Event()  # Or ended.
        self.writable.set()
        self._on_line = on_line
        self._on_end = on_end
        self._name = name
        self._server = server
        self._folder = folder / os.path.expanduser(server.cwd or "")
        self._process: asyncio.SubprocessTransport | None = None
        self._sockets = ExitStack()
        self._spawning: asyncio.Task[None] | None = None
        self._ending: str | None = None  # As the reaper reports it.
        self._output = Lines(MAX_RESULT_BYTES)
        self._errors = Lines(MAX_LOG_LINE_BYTES)
        self._exited = asyncio.Event()

    async def start(self) -> None:
        # Shielded, so that `stop` always learns of a child that was started.
        self._spawning = asyncio.create_task(self._spawn())
        await asyncio.shield(self._spawning)

    async def _spawn(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            self._reaper, theirs = map(self._sockets.enter_context, socket.socketpair())
            self._reaper.setblocking(False)
            with theirs:
                self._process, _ = await loop.subprocess_exec(
                    lambda: self,
                    *_REAPER,
                    str(theirs.fileno()),
                    pass_fds=[theirs.fileno()],
                    cwd=self._folder,
                    start_new_session=True,
                )
        except OSError as error:
            no_folder = "The command could not be started: its `cwd` is not a folder."
            self._end(_describe_ending(f"errno {error.errno}") if os.path.isdir(self._folder) else no_folder)
        else:
            self._stdin = cast(asyncio.WriteTransport, self._process.get_pipe_transport(_STDIN))
            self._running = asyncio.create_task(self._run_server())

    async def _run_server(self) -> None:
        loop = asyncio.get_running_loop()
        own = self._server.env
        order = [self._server.command, {**get_default_environment(), **variables_for_child(own), **own}]
        with suppress(OSError):
            await loop.sock_sendall(self._reaper, json.dumps(order).encode() + b"\n")
            self._ending = _describe_ending((await loop.sock_recv(self._reaper, 64)).decode())
        self._end_soon()

    async def stop(self) -> None:
        if self._spawning:
            await self._spawning
        self._end("The server was stopped.")
        if self._process:
            self._stdin.close()
            await asyncio.wait([self._running], timeout=EXIT_GRACE_SECONDS)
            with suppress(OSError):
                self._reaper.shutdown(socket.SHUT_RDWR)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._exited.wait(), _REAPER_SECONDS)
            with suppress(ProcessLookupError, PermissionError):  # In case the reaper was itself killed.
                os.killpg(self._process.get_pid(), signal.SIGKILL)
            await self._running
            self._process.close()
        self._sockets.close()

    def write(self, data: bytes) -> bool:
        """False if it takes no more input."""
        if self.problem or self._stdin.is_closing():
            return False
        self._stdin.write(data)
        return True

    def _log(self, line: bytes | Overlong) -> None:
        if isinstance(line, bytes):
            if text := _CONTROL_CHARACTERS.sub(" ", line.decode(errors="replace")).rstrip():
                log.info("%s: %s", self._name, text)
        elif line.head:  # Left out whole: half of a secret would slip past redaction.
            log.info("%s: (a line of more than %d bytes)", self._name, MAX_LOG_LINE_BYTES)

    def _end(self, problem: str) -> None:
        self.writable.set()
        if self.problem is None:
            self.problem = problem
            self._on_end(problem)

    def pipe_data_received(self, fd: int, data: bytes | str) -> None:
        lines, handle = (self._output, self._on_line) if fd == _STDOUT else (self._errors, self._log)
        for line in lines.feed(cast(bytes, data)):
            handle(line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == _STDERR:
            self.pipe_data_received(fd, b"\n")
        else:
            if fd == _STDOUT:
                self.pipe_data_received(fd, b"\n")  # Its last line may have no end.
            self._end_soon()

    def process_exited(self) -> None:
        self._exited.set()

    def _end_soon(self) -> None:
        # The exit status, the last output and the end of each pipe arrive in any order. A pipe that a
        # grandchild holds does not end at all.
        asyncio.get_running_loop().call_later(
            LAST_OUTPUT_SECONDS, lambda: self._end(self._ending or "The server closed its input or output.")
        )
        self.writable.clear()

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()


def _describe_ending(report: str) -> str:
    match report.split():
        case ["status", status]:
            how = f"died of signal {status[1:]}" if status.startswith("-") else f"exited with status {status}"
            return f"The server {how}."
        case ["errno", number]:
            missing = "its program is not on the PATH, nor at that path" if int(number) == errno.ENOENT else None
            return f"The command could not be started: {missing or os.strerror(int(number))}."
        case ["malformed"]:
            return "The command could not be started: it or its environment is malformed."
    return "The server was stopped."
