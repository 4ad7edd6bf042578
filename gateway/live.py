"""The snapshot in force, and the upstreams behind it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gateway.config.deployment import Deployment, InvalidDeployment
from gateway.errors import Unavailable
from gateway.pins import Pins
from gateway.snapshot import Snapshot, build_snapshot
from gateway.upstreams.upstream import Upstream
from tool_registry.files import Problem, has_errors

log = logging.getLogger("callgate")

FIRST_LISTING_SECONDS = 5
_INSPECT_SECONDS = 15
_RETRY_SECONDS = 1


class Live:
    def __init__(self, deployment: Deployment) -> None:
        self.listeners: list[Callable[[], None]] = []
        self.pins: Pins | None = None  # Without them, as for `check`, every listing is taken as it is.
        self._reported: set[Problem] | None = None
        self._patience_ends = asyncio.get_running_loop().time() + FIRST_LISTING_SECONDS
        self._relisted: set[str] = set()
        self._relisting: asyncio.Task[None] | None = None
        upstreams = {name: self._connect(name, deployment) for name in deployment.settings.upstreams}
        self.snapshot = build_snapshot(deployment, upstreams, None)

    def require_sound(self) -> None:
        if has_errors(self.snapshot.problems):
            raise InvalidDeployment(self.snapshot.problems)
        self._reported = set()
        self._report()

    async def first_listings(self, until: float | None = None) -> None:
        """Just after the start, gives upstreams a moment to say what tools they have."""
        until = until or self._patience_ends
        if asyncio.get_running_loop().time() < until:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    for upstream in self.snapshot.upstreams.values():
                        await upstream.first_contact()
                    if self._relisting:
                        await asyncio.shield(self._relisting)

    def rebuild(self) -> None:
        self._swap(build_snapshot(self.snapshot.deployment, self.snapshot.upstreams, self.pins))

    async def close(self) -> None:
        if self._relisting:
            self._relisting.cancel()
        await asyncio.gather(*(upstream.close() for upstream in self.snapshot.upstreams.values()))

    def _connect(self, name: str, deployment: Deployment) -> Upstream:
        def on_listing() -> None:
            # At once, so that no call reaches a changed tool while the store is being asked.
            self.rebuild()
            self._relisted.add(name)
            self._relisting = self._relisting or asyncio.create_task(self._load_pins())

        return Upstream(name, deployment.settings.upstreams[name], deployment.folder, on_listing)

    async def _load_pins(self) -> None:
        while self._relisted:
            name = self._relisted.pop()
            upstream = self.snapshot.upstreams.get(name)
            if self.pins and upstream and upstream.mcp and upstream.mcp.tools is not None and upstream.settings.pin:
                try:
                    await self.pins.load(name, upstream.mcp.tools)
                    self.rebuild()
                except Unavailable:
                    self._relisted.add(name)
                    await asyncio.sleep(_RETRY_SECONDS)
        self._relisting = None

    def _swap(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._report()
        for listener in self.listeners:
            listener()

    def _report(self) -> None:
        if self._reported is not None:
            for problem in self.snapshot.problems:
                if problem not in self._reported:
                    log.log(logging.WARNING if problem.warning else logging.ERROR, "%s", problem)
            self._reported = set(self.snapshot.problems)


async def inspect(deployment: Deployment) -> Snapshot:
    """What the deployment would serve, with its upstreams asked for their tools and then let go."""
    live = Live(deployment)
    try:
        await live.first_listings(asyncio.get_running_loop().time() + _INSPECT_SECONDS)
        unreached = [
            deployment.source.at("upstreams", name).warning(
                f"the tools of {name} could not be checked: {upstream.problem or 'it did not answer'}"
            )
            for name, upstream in live.snapshot.upstreams.items()
            if upstream.settings.imports and upstream.imported() is None
        ]
        return replace(live.snapshot, problems=sorted(live.snapshot.problems + unreached))
    finally:
        await live.close()
