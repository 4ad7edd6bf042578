"""Telling an agent that its list of tools has changed."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from gateway.doors import requests
from gateway.doors.mcp.translate import describe
from gateway.identity import Agent
from gateway.service import Gateway

MAX_STREAMS_PER_AGENT = 1000


class TooManyStreams(Exception):
    pass


class ListChanges:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._streams: Counter[str] = Counter()
        self._digests: dict[Agent, str] = {}  # Of the snapshot in force.
        self._changed = asyncio.Event()
        self._closed = False
        gateway.live.listeners.append(self._wake)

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
            changed, known = self._changed, self._digest(request.state.agent)
            await on_start()
            while not self._closed:
                await changed.wait()
                changed = self._changed
                agent = await requests.identify(request, self._gateway)
                if not isinstance(agent, Agent):
                    return
                # Any other change is none of its business, and would make it drop its model's prompt cache.
                if (latest := self._digest(agent)) != known:
                    known = latest
                    await on_change()
        finally:
            self._streams[name] -= 1

    def _wake(self) -> None:
        self._digests.clear()
        self._changed.set()
        self._changed = asyncio.Event()

    def _digest(self, agent: Agent) -> str:
        key = agent
        if key not in self._digests:
            tools = self._gateway.live.snapshot.tools_for(agent)
            self._digests[key] = self._gateway.fingerprints.of([describe(tool) for tool in tools])
        return self._digests[key]
