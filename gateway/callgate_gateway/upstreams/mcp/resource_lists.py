"""Which resources an upstream lists to whom.

A tool may make a resource that exists only in its session. So the list that all agents see is read only from a session
that no agent has had to itself, and an agent's own session is asked only when that agent lists.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from callgate_gateway.upstreams.mcp.channel import log
from callgate_gateway.upstreams.mcp.listing import Resources
from callgate_gateway.upstreams.mcp.session import RELIST_SECONDS, SIDE_LIST_SECONDS, Owner, Session
from callgate_gateway.upstreams.mcp.session_pool import SessionPool

OnChange = Callable[[Owner | None], None]


class ResourceLists:
    def __init__(self, pool: SessionPool) -> None:
        self.common: Resources | None = None
        self._pool = pool
        self._fresh_until = 0.0
        self._watchers: list[OnChange] = []

    def take_common(self, resources: Resources) -> bool:
        """True if that is a change."""
        self._fresh_until = time.monotonic() + RELIST_SECONDS
        if self.common and self.common.checksum == resources.checksum:
            return False
        self.common = resources
        return True

    def own_changed(self, owner: Owner) -> None:
        self._fresh_until = 0  # The change may be everyone's.
        self.announce(owner)

    async def listed_to(self, owner: Owner | None) -> Resources:
        session = self._pool.of(owner) if owner else None
        if session and session.is_up and session.is_private and (self.common or (owner and owner.identity)):
            return await session.own_resources(self.common or Resources())
        if self.common is None:
            return Resources()
        if time.monotonic() > self._fresh_until and (spare := self._pool.spare()):
            await _briefly(spare)
        return self.common

    @contextmanager
    def watch(self, on_change: OnChange) -> Iterator[None]:
        self._watchers.append(on_change)
        try:
            yield
        finally:
            self._watchers.remove(on_change)

    def announce(self, owner: Owner | None) -> None:
        for watcher in tuple(self._watchers):
            try:
                watcher(owner)
            except Exception:
                log.exception("A change of resources could not be passed on.")


async def _briefly(spare: Session) -> None:
    """Wait for a new session's first list. After that it keeps the common list current by itself."""
    with suppress(TimeoutError):
        async with asyncio.timeout(SIDE_LIST_SECONDS):
            await spare.resources_read.wait()
