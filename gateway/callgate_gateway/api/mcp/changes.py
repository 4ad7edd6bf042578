"""Looking for what each listener should hear of, for as long as its key and its grants last."""

import asyncio
from collections.abc import Awaitable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from hashlib import sha256

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.entries import listing_in
from callgate_gateway.api.mcp.listeners import Listener
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.sessions import Session
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.pacing import paced
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.gateway import Gateway

MAX_STREAMS_PER_AGENT = 1000
LINGER_SECONDS = 300  # For which a legacy session's subscriptions wait for it to open a stream.

_CHECK_SECONDS = 20  # A token expires with no event to say so.
_MAX_DIGESTS = 10_000  # Each token that an agent is issued makes it a new key.


class Changes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._of_agent: dict[str, set[Listener]] = {}
        self._of_session: dict[Session | None, Listener] = {}
        self._watching = BackgroundTasks()
        self._tool_digests: dict[Agent, asyncio.Task[str]] = {}  # Of the snapshot in force.
        self._closed = False
        gateway.snapshots.listeners.append(self._follow_snapshot)
        gateway.snapshots.offer_listeners.append(self._wake)

    def close(self) -> None:
        self._closed = True
        for listener in self._all():
            self.end(listener)
        for task in self._watching:  # None may be left to read a store that has closed.
            task.cancel()

    def of_session(self, session: Session | None) -> Listener | None:
        return self._of_session.get(session)

    def count_subscriptions(self, agent: Agent) -> int:
        return sum(len(listener.subscriptions) for listener in self._of_agent.get(agent.name, ()))

    @contextmanager
    def listener_for(self, request: Request, run_id: str, session: Session | None) -> Iterator[Listener]:
        """The session's, or a new one. Only a session's subscriptions outlast the block. Raises MCPError."""
        listener = self._of_session.get(session) or self._add(Listener(request, run_id, session))
        listener.request = request
        listener.speak_for(request.state.agent)
        listener.requests += 1
        try:
            yield listener
        finally:
            listener.requests -= 1
            listener.last_used = self._gateway.clock.monotonic()
            if not listener.requests and not (session and listener.subscriptions):
                self.end(listener)

    async def follow_lists(self, listener: Listener, kinds: Collection[str]) -> None:
        for kind in kinds:
            listener.digests.setdefault(kind, await self._digest(listener, kind))
        listener.look_again()  # One may have changed while it was read.

    def end(self, listener: Listener) -> None:
        if not listener.has_ended:
            listener.end()
            self._of_session.pop(listener.session, None)
            self._of_agent[listener.agent.name].remove(listener)
            if not self._of_agent[listener.agent.name]:
                del self._of_agent[listener.agent.name]

    def _add(self, listener: Listener) -> Listener:
        if len(listeners := self._of_agent.setdefault(listener.agent.name, set())) >= MAX_STREAMS_PER_AGENT:
            raise MCPError(INTERNAL_ERROR, f"This agent already has {MAX_STREAMS_PER_AGENT} subscriptions open.")
        listeners.add(listener)
        if listener.session:
            self._of_session[listener.session] = listener
        self._watching.spawn(self._watch(listener))
        if self._closed:
            self.end(listener)
        return listener

    async def _watch(self, listener: Listener) -> None:
        try:
            while not listener.has_ended:
                listener.woken.clear()
                if await self._may_hear(listener):
                    if listener.is_stale:
                        await self._look(listener)
                    await listener.tell(partial(self._may_read, listener))
                if not listener.requests and self._gateway.clock.monotonic() - listener.last_used > LINGER_SECONDS:
                    return
                with suppress(TimeoutError):
                    async with asyncio.timeout(_CHECK_SECONDS):
                        await listener.woken.wait()
        finally:
            self.end(listener)

    async def _may_hear(self, listener: Listener) -> bool:
        agent = await requests.identify(request := listener.request, self._gateway)
        if isinstance(agent, Agent) and agent.name == listener.agent.name:
            listener.speak_for(agent)
            return True
        if listener.session and hasattr(request.state, "token_fault"):
            listener.detach()  # It may come back with a fresh token, and would not know to subscribe again.
        else:
            self.end(listener)
        return False

    def _may_read(self, listener: Listener, uri: str) -> bool:
        return self._gateway.offers.may_read(listener.agent, uri)

    async def _look(self, listener: Listener) -> None:
        listener.is_stale = False
        async for uri in paced(list(listener.subscriptions)):
            if not self._may_read(listener, uri):
                listener.unsubscribe(uri)
                if not (listener.session or listener.digests or listener.subscriptions):
                    self.end(listener)
        try:
            for kind, known in list(listener.digests.items()):
                # Any other change is none of its business, and would make it drop its model's prompt cache.
                if (latest := await self._digest(listener, kind)) != known:
                    listener.digests[kind] = latest
                    listener.list_changed(kind)
        except Unavailable:
            listener.is_stale = True  # For the next check.

    def _all(self) -> list[Listener]:
        return [listener for listeners in self._of_agent.values() for listener in listeners]

    def _wake(self) -> None:
        for listener in self._all():
            listener.look_again()

    def _follow_snapshot(self) -> None:
        self._tool_digests.clear()
        self._wake()

    async def _digest(self, listener: Listener, kind: str) -> object:
        if kind == "tools":
            return await self._tool_digest(listener.agent)
        return (await self._gateway.offers.listed(listener.agent, listener.run_id)).digests[kind]

    def _tool_digest(self, agent: Agent) -> Awaitable[str]:
        """Worked out once for all of an agent's streams."""
        if agent not in self._tool_digests:
            if len(self._tool_digests) >= _MAX_DIGESTS:
                del self._tool_digests[next(iter(self._tool_digests))]
            self._tool_digests[agent] = asyncio.create_task(self._work_out(agent))
        return asyncio.shield(self._tool_digests[agent])

    async def _work_out(self, agent: Agent) -> str:
        snapshot = self._gateway.snapshots.snapshot
        tools = [tool async for tool in paced(snapshot.tools.values()) if snapshot.offers(agent, tool)]
        return sha256(bytes(await listing_in(MODERN).of(snapshot.published(agent, tools)))).hexdigest()
