"""Bounding the calls that are open to each upstream, so that a slow one holds up only its own callers."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from gateway.errors import Refused, unavailable
from gateway.snapshot import Snapshot
from tool_registry.tool import Tool

TOOL_SHARE = 0.75


class Capacity:
    def __init__(self) -> None:
        self._by_upstream: defaultdict[str, int] = defaultdict(int)
        self._by_tool: defaultdict[str, int] = defaultdict(int)

    @contextmanager
    def place_for(self, tool: Tool, snapshot: Snapshot) -> Iterator[None]:
        """Raises Refused at once: a queue would only turn overload into timeouts."""
        if tool.route and self._is_full(tool, snapshot):
            raise Refused(unavailable(f"too many calls are already waiting for {tool.name} or its service"))
        self._by_upstream[tool.upstream] += 1
        self._by_tool[tool.name] += 1
        try:
            yield
        finally:
            self._by_upstream[tool.upstream] -= 1
            self._by_tool[tool.name] -= 1

    def _is_full(self, tool: Tool, snapshot: Snapshot) -> bool:
        most = snapshot.deployment.settings.upstreams[tool.upstream].concurrency
        if self._by_tool[tool.name] < TOOL_SHARE * most:
            return self._by_upstream[tool.upstream] >= most
        has_others = any(other.upstream == tool.upstream and other is not tool for other in snapshot.tools.values())
        return has_others or self._by_upstream[tool.upstream] >= most
