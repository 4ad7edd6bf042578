"""The snapshot in force, and the upstreams behind it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from gateway.config.deployment import Deployment, InvalidDeployment
from gateway.snapshot import Snapshot, build_snapshot
from gateway.upstreams.upstream import Upstream
from tool_registry.files import Problem, has_errors

log = logging.getLogger("callgate")

FIRST_LISTING_SECONDS = 5
_INSPECT_SECONDS = 15


class Live:
    def __init__(self, deployment: Deployment) -> None:
        self.listeners: list[Callable[[], None]] = []
        self._reported: set[Problem] | None = None
        self._patience_ends = asyncio.get_running_loop().time() + FIRST_LISTING_SECONDS
        upstreams = {
            name: Upstream(name, settings, deployment.folder, self._relist)
            for name, settings in deployment.settings.upstreams.items()
        }
        self.snapshot = build_snapshot(deployment, upstreams)

    def require_sound(self) -> None:
        if has_errors(self.snapshot.problems):
            raise InvalidDeployment(self.snapshot.problems)
        self._reported = set()
        self._report()

    async def first_listings(self, until: float | None = None) -> None:
        """Just after the start, gives MCP upstreams a moment to say what tools they have."""
        until = until or self._patience_ends
        if asyncio.get_running_loop().time() < until:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    for upstream in self.snapshot.upstreams.values():
                        await upstream.first_contact()

    async def close(self) -> None:
        await asyncio.gather(*(upstream.close() for upstream in self.snapshot.upstreams.values()))

    def _relist(self) -> None:
        self.snapshot = build_snapshot(self.snapshot.deployment, self.snapshot.upstreams)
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
    """What the deployment would serve, with its MCP upstreams asked for their tools and then let go."""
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
