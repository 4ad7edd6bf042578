"""Bounding the calls that are open, so that a slow upstream or a greedy agent holds up nobody else."""

from collections import defaultdict
from math import ceil

from callgate_gateway.config.settings import Settings
from callgate_gateway.core.errors import Refused, unavailable
from callgate_registry.tool import Tool

TOOL_SHARE = 0.75
HELD_PER_FREE = 3  # So an agent may take three quarters of what the others leave.
_EVERYONE = ""


class Pools:
    """The places that one agent's call of one tool takes while the block runs."""

    def __init__(self, agent: str, pools: list[tuple[str, int, dict[str, int]]], *, shared: bool) -> None:
        self._agent = agent
        self._pools = pools  # Each with its name, its size, and its open calls by agent.
        self._shared = shared

    def __enter__(self) -> None:
        """Raises Refused at once: a queue would only turn overload into timeouts."""
        agent = self._agent
        for name, most, calls in self._pools:
            free, held = most - calls[_EVERYONE], calls.get(agent, 0)
            if free <= 0:
                raise Refused(unavailable(f"too many calls are already waiting for {name}"))
            if held and self._shared and (free == 1 or held >= HELD_PER_FREE * free):
                raise Refused(unavailable(f"{held} of your calls are already waiting for {name}, which is your share"))
        for _, _, calls in self._pools:
            calls[_EVERYONE] += 1
            calls[agent] = calls.get(agent, 0) + 1

    def __exit__(self, *_: object) -> None:
        for _name, _most, calls in self._pools:
            calls[_EVERYONE] -= 1
            if held := calls.pop(self._agent) - 1:
                calls[self._agent] = held


NO_POOLS = Pools("", [], shared=False)


class Bulkhead:
    """Outlives a reload, as the calls that it counts may."""

    def __init__(self) -> None:
        self._open: defaultdict[str, dict[str, int]] = defaultdict(lambda: {_EVERYONE: 0})

    def pools(self, agent: str, tool: Tool, settings: Settings, *, has_siblings: bool) -> Pools:
        sizes = {"the gateway": settings.concurrency}
        if tool.route:
            most = sizes[f"the service {tool.upstream}"] = settings.upstreams[tool.upstream].concurrency
            if has_siblings:
                sizes[tool.first_name] = ceil(TOOL_SHARE * most)
        pools = [(name, most, self._open[name]) for name, most in sizes.items()]
        return Pools(agent, pools, shared=len(settings.agents) > 1 or settings.jwt is not None)
