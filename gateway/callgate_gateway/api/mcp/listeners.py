"""What one client wants to hear of, and what it has yet to be told."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.requests import Request

from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.sessions import Session
from callgate_gateway.core.call import Agent

MAX_UNSENT = 1000

_UPDATED = "notifications/resources/updated"


class Listener:
    """A modern client's lasts as long as its stream. A legacy session's may outlast one, and be given another."""

    def __init__(self, request: Request, run_id: str, session: Session | None) -> None:
        self.request = request  # Its latest, whose key must stay valid.
        self.agent: Agent = request.state.agent
        self.run_id = run_id
        self.session = session
        self.digests: dict[str, object] = {}  # Of each list that it follows, as the client knows it.
        self.subscriptions: dict[str, Callable[[], None]] = {}  # What stops each, by URI.
        self.requests = 0  # That are using it now.
        self.last_used = 0.0
        self.is_stale = False  # Its lists or its grants may have changed.
        self.has_ended = False
        self.woken = asyncio.Event()
        self._unsent: dict[tuple[str, str | None], None] = {}  # Method and URI. A repeat adds nothing.
        self._stream: Reply | None = None
        self._tag: dict[str, Any] = {}
        self._detached = asyncio.Event()

    def look_again(self) -> None:
        self.is_stale = True
        self.woken.set()

    def speak_for(self, agent: Agent) -> None:
        """The same key may come to have other roles, and a fresh token other claims."""
        if agent != self.agent:
            self.agent = agent
            self.look_again()

    def list_changed(self, kind: str) -> None:
        self._unsent[f"notifications/{kind}/list_changed", None] = None

    def resource_updated(self, subscribed: str, uri: str) -> None:
        """A server may name a part of what was subscribed to. A client that is far behind hears only of the whole."""
        self._unsent[_UPDATED, uri if len(self._unsent) < MAX_UNSENT else subscribed] = None
        self.woken.set()

    def subscribed(self, uri: str, stop: Callable[[], None]) -> None:
        earlier, self.subscriptions[uri] = self.subscriptions.get(uri), stop
        if earlier:
            earlier()
        if self.has_ended:
            self.unsubscribe(uri)

    def unsubscribe(self, uri: str) -> None:
        if stop := self.subscriptions.pop(uri, None):
            stop()
            self._unsent.pop((_UPDATED, uri), None)

    async def tell(self, may_read: Callable[[str], bool]) -> None:
        while self._stream and self._unsent:
            method, uri = news = next(iter(self._unsent))
            del self._unsent[news]
            if uri is None or may_read(uri):
                await self._stream.notify({"method": method, "params": self._tag | ({"uri": uri} if uri else {})})

    async def stream_to(self, reply: Reply, tag: dict[str, Any]) -> None:
        """Until the client hangs up or opens another, or the listener ends. `tag` joins each message's params."""
        self.detach()
        if self.has_ended:
            return
        detached = self._detached = asyncio.Event()
        self._stream, self._tag = reply, tag
        self.woken.set()
        reply.connection.watch(detached.set)
        reply.keep_alive(acknowledge=False)
        try:
            await detached.wait()
        finally:
            reply.stop_pinging()
            reply.connection.watch(None)
            if self._stream is reply:
                self._stream = None

    def detach(self) -> None:
        self._stream = None
        self._detached.set()

    def end(self) -> None:
        self.has_ended = True
        self.detach()
        for uri in list(self.subscriptions):
            self.unsubscribe(uri)
        self.woken.set()
