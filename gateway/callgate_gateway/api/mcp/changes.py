"""Telling an agent that its list of tools has changed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.entries import listing_in
from callgate_gateway.core.call import Agent
from callgate_gateway.core.pacing import paced
from callgate_gateway.pipeline.gateway import Gateway

MAX_STREAMS_PER_AGENT = 1000


class TooManyStreams(Exception):
    pass


class ListChanges:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._streams: Counter[str] = Counter()
        self._digests: dict[Agent, asyncio.Task[str]] = {}  # Of the snapshot in force.
        self._changed = asyncio.Event()
        self._closed = False
        gateway.snapshots.listeners.append(self._wake)

    def close(self) -> None:
        self._closed = True
        self._wake()

    async def follow(
        self, request: Request, on_start: Callable[[], Awaitable[None]], on_change: Callable[[], Awaitable[None]]
    ) -> None:
        """Returns when the gateway stops, or the request's key stops working. Raises TooManyStreams."""
        name = request.state.agent.name
        if self._streams[name] >= MAX_STREAMS_PER_AGENT:
            raise TooManyStreams
        self._streams[name] += 1
        try:
            changed, known = self._changed, await self._digest(request.state.agent)
            await on_start()
            while not self._closed:
                await changed.wait()
                changed = self._changed
                agent = await requests.identify(request, self._gateway)
                if not isinstance(agent, Agent):
                    return
                # Any other change is none of its business, and would make it drop its model's prompt cache.
                if (latest := await self._digest(agent)) != known:
                    known = latest
                    await on_change()
        finally:
            self._streams[name] -= 1

    def _wake(self) -> None:
        self._digests.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def _digest(self, agent: Agent) -> Awaitable[str]:
        """Worked out once for all of an agent's streams."""
        if agent not in self._digests:
            self._digests[agent] = asyncio.create_task(self._work_out(agent))
        return asyncio.shield(self._digests[agent])

    async def _work_out(self, agent: Agent) -> str:
        snapshot = self._gateway.snapshots.snapshot
        tools = [tool async for tool in paced(snapshot.tools.values()) if snapshot.offers(agent, tool)]
        return self._gateway.fingerprints.of_bytes(bytes(await listing_in(MODERN_PROTOCOL_VERSIONS[-1]).of(tools)))
