"""Bounding the calls that are open, so that a slow upstream or a greedy agent holds up nobody else."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from callgate_gateway.core.errors import Refused, unavailable
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_registry.tool import Tool

TOOL_SHARE = 0.75
_HELD_PER_FREE = 3  # So an agent may take three quarters of what the others leave.


class Bulkhead:
    def __init__(self) -> None:
        self._open: Counter[tuple[str, str | None]] = Counter()  # By pool and agent; None counts everyone.
        self._counted: Snapshot | None = None
        self._tools: Counter[str] = Counter()  # By upstream, in that snapshot.

    @contextmanager
    def place_for(self, agent: str, tool: Tool, snapshot: Snapshot) -> Iterator[None]:
        """Raises Refused at once: a queue would only turn overload into timeouts."""
        pools = self._pools(tool, snapshot)
        for pool, most in pools.items():
            free, held = most - self._open[pool, None], self._open[pool, agent]
            if free <= 0:
                raise Refused(unavailable(f"too many calls are already waiting for {pool}"))
            if held and (free == 1 or held >= _HELD_PER_FREE * free) and _has_other_agents(snapshot):
                raise Refused(unavailable(f"{held} of your calls are already waiting for {pool}, which is your share"))
        keys = [(pool, who) for pool in pools for who in (None, agent)]
        self._open.update(keys)
        try:
            yield
        finally:
            for key in keys:
                self._open[key] -= 1
                if not self._open[key]:
                    del self._open[key]

    def _pools(self, tool: Tool, snapshot: Snapshot) -> dict[str, int]:
        settings = snapshot.deployment.settings
        pools = {"the gateway": settings.concurrency}
        if tool.route:
            most = pools[f"the service {tool.upstream}"] = settings.upstreams[tool.upstream].concurrency
            if self._counted is not snapshot:
                self._counted, self._tools = snapshot, Counter(each.upstream for each in snapshot.tools.values())
            if self._tools[tool.upstream] > 1:
                pools[tool.name] = ceil(TOOL_SHARE * most)
        return pools


def _has_other_agents(snapshot: Snapshot) -> bool:
    settings = snapshot.deployment.settings
    return len(settings.agents) > 1 or settings.jwt is not None
