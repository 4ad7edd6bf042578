"""MCP over the standard streams of a child process."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import msgspec

from callgate_gateway.config.settings import McpSettings
from callgate_gateway.upstreams.delivery import Attempt, Fault
from callgate_gateway.upstreams.mcp.channel import ChannelError, Message
from callgate_gateway.upstreams.mcp.inboxes import Inbox, InboxChannel
from callgate_gateway.upstreams.mcp.process import Process


class StdioChannel(InboxChannel):
    def __init__(self, name: str, server: McpSettings, folder: Path) -> None:
        super().__init__()
        self.stateful = True  # Whatever the revision, nothing stops a process from remembering.
        self._new_process = partial(Process, name, server, folder, self._receive, self._end)
        self._process = self._new_process()
        self._on_trial = False

    async def open(self) -> None:
        await self._process.start()
        if self.problem:
            raise ChannelError(self.problem, Fault.UNREACHABLE)

    async def close(self) -> None:
        await self._process.stop()
        self.lose("The server was stopped.")

    @contextmanager
    def on_trial(self) -> Iterator[None]:
        """If the process ends in here, and so fails a request, the channel is kept for a `restart`."""
        self._on_trial = True
        try:
            yield
        finally:
            self._on_trial = False
        if self._process.problem:
            self.lose(self._process.problem)

    async def restart(self) -> None:
        self._on_trial = True
        await self._process.stop()
        self._process, self._on_trial = self._new_process(), False
        await self.open()

    def _send_soon(self, message: Message) -> None:
        self._process.write(msgspec.json.encode(message) + b"\n")

    async def _exchange(self, request: Message, headers: Mapping[str, str], attempt: Attempt) -> Message:
        process = self._process
        while process.problem is None and not process.writable.is_set():
            await process.writable.wait()
        if self.problem or not process.write(msgspec.json.encode(request) + b"\n"):
            raise ChannelError(self.problem or process.problem or "The server closed its input.", Fault.UNREACHABLE)
        attempt.sent = True
        inbox = self._inboxes[request["id"]] = Inbox()
        try:
            return await self._await_answer(inbox, attempt)
        except asyncio.CancelledError:
            self._cancel(request)
            raise
        finally:
            del self._inboxes[request["id"]]

    def _end(self, problem: str) -> None:
        if not self._on_trial:
            self.lose(problem)
        self._drop_all(self.problem or problem)
