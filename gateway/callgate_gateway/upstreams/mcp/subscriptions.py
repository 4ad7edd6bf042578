"""The resources that one session watches. The server is asked once for each, however many listen."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

from mcp.shared.exceptions import MCPError

from callgate_gateway.core.tasks import BackgroundTasks, reconnect_delays
from callgate_gateway.upstreams.mcp.channel import ChannelError, Message, describe, log

MAX_SUBSCRIPTIONS = 1000
SUBSCRIBE_SECONDS = 30.0
LISTEN_AGAIN_SECONDS = 1.0

OnUpdate = Callable[[str], None]


class NotSubscribed(Exception):
    """The message is a clause for the agent."""


class Server(Protocol):
    modern_version: str | None

    def fetch(self, method: str, params: Message) -> Coroutine[Any, Any, Message]: ...

    async def listen(self, wanted: Message, on_start: Callable[[Message], None]) -> None: ...


@dataclass
class _Watch:
    listeners: list[OnUpdate] = field(default_factory=list)
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: str | None = None
    unwanted: asyncio.Event = field(default_factory=asyncio.Event)


class Subscriptions:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._watches: dict[str, _Watch] = {}
        self._last_task: dict[str, asyncio.Task[None]] = {}
        self._tasks = BackgroundTasks()

    @property
    def active(self) -> bool:
        return bool(self._watches)

    @asynccontextmanager
    async def watch(self, uri: str, on_update: OnUpdate) -> AsyncIterator[None]:
        watch = self._watches.get(uri) or self._start(uri)
        watch.listeners.append(on_update)
        try:
            await watch.settled.wait()
            if watch.refusal:
                raise NotSubscribed(watch.refusal)
            yield
        finally:
            watch.listeners.remove(on_update)
            if not watch.listeners:
                del self._watches[uri]
                watch.unwanted.set()

    def updated(self, uri: str) -> None:
        """A server may name a part of the resource that was subscribed to."""
        for watched, watch in self._watches.items():
            if uri == watched or uri.startswith((watched.removesuffix("/") + "/", watched + "#", watched + "?")):
                _tell(watch, uri)

    async def close(self) -> None:
        await self._tasks.close()
        for watch in self._watches.values():
            _refuse(watch, "the session ended")

    def _start(self, uri: str) -> _Watch:
        if len(self._watches) >= MAX_SUBSCRIPTIONS:
            raise NotSubscribed(f"the session already watches {MAX_SUBSCRIPTIONS} resources")
        watch = self._watches[uri] = _Watch()
        task = self._last_task[uri] = self._tasks.spawn(self._hold(uri, watch, self._last_task.get(uri)))
        task.add_done_callback(lambda _: self._last_task.get(uri) is task and self._last_task.pop(uri))
        return watch

    async def _hold(self, uri: str, watch: _Watch, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])  # Its unsubscribing must not undo this.
        try:
            await (self._hold_modern if self._server.modern_version else self._hold_legacy)(uri, watch)
        except (ChannelError, MCPError, TimeoutError) as error:
            _refuse(watch, f"the subscription failed ({describe(error).removesuffix('.')})")

    async def _hold_legacy(self, uri: str, watch: _Watch) -> None:
        async with asyncio.timeout(SUBSCRIBE_SECONDS):
            await self._server.fetch("resources/subscribe", {"uri": uri})
        watch.settled.set()
        await watch.unwanted.wait()
        async with asyncio.timeout(SUBSCRIBE_SECONDS):
            await self._server.fetch("resources/unsubscribe", {"uri": uri})

    async def _hold_modern(self, uri: str, watch: _Watch) -> None:
        listening = self._tasks.spawn(self._keep_listening(uri, watch))
        try:
            async with asyncio.timeout(SUBSCRIBE_SECONDS):
                await watch.settled.wait()
            await watch.unwanted.wait()
        finally:
            listening.cancel()

    async def _keep_listening(self, uri: str, watch: _Watch) -> None:
        def on_start(granted: Message) -> None:
            if watch.settled.is_set():
                _tell(watch, uri)  # It may have changed while the stream was down.
            elif not granted.get("resourceSubscriptions"):
                _refuse(watch, "the server does not send updates of it")
            watch.settled.set()

        for delay_seconds in reconnect_delays(LISTEN_AGAIN_SECONDS, 60):
            with suppress(ChannelError, MCPError):
                await self._server.listen({"resourceSubscriptions": [uri]}, on_start)
            _refuse(watch, "the server turned the subscription down")
            await asyncio.sleep(delay_seconds)


def _refuse(watch: _Watch, reason: str) -> None:
    """Does nothing to a subscription that has begun."""
    if not watch.settled.is_set():
        watch.refusal = reason
        watch.settled.set()


def _tell(watch: _Watch, uri: str) -> None:
    for listener in tuple(watch.listeners):
        try:
            listener(uri)
        except Exception:
            log.exception("A resource's update could not be passed on.")
