"""Which tool a request to the reverse proxy is meant for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_registry.incoming import Pairs, shape_of
from callgate_registry.nearest import nearest
from callgate_registry.paths import PathIndex
from callgate_registry.routes import HttpRoute, McpRoute
from callgate_registry.schemas.shapes import Shape
from callgate_registry.tool import Tool


@dataclass(frozen=True)
class Target:
    tool: Tool
    route: HttpRoute

    @cached_property
    def shape(self) -> Shape:
        return shape_of(self.tool.schema)

    @cached_property
    def exactness(self) -> tuple[tuple[float, ...], int]:
        return self.route.template.precision, len(self.route.fixed_query)


class RouteTable:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._indexes: dict[tuple[str, str], PathIndex[Target]] = defaultdict(PathIndex)
        for tool in snapshot.tools.values():
            if tool.route is not None and not isinstance(tool.route, McpRoute):
                self._indexes[tool.upstream, tool.route.method].add(tool.route.template, Target(tool, tool.route))

    def find(
        self, upstream: str, method: str, segments: Sequence[str], query: Pairs, permitted: Callable[[Tool], bool]
    ) -> list[Target]:
        """The most exact route. Permission only chooses between tools that share it, and never widens the search.

        There are several only where paths differ after a `#`. Those are different operations, so the request decides.
        """
        index = self._indexes.get((upstream, method))
        fitting = [
            target
            for target in (index.find(segments) if index else ())
            if all(pair in query for pair in target.route.fixed_query)
        ]
        best = max((target.exactness for target in fitting), default=None)
        tied = [target for target in fitting if target.exactness == best]
        tied.sort(key=lambda target: (not permitted(target.tool), len(target.tool.originals)))
        if not any("#" in target.route.path for target in tied):
            return tied[:1]
        by_path: dict[str, Target] = {}
        for target in tied:
            by_path.setdefault(target.route.path, target)
        return list(by_path.values())

    def near(
        self, upstream: str, method: str, segments: Sequence[str], query: Pairs, permitted: Callable[[Tool], bool]
    ) -> Target | None:
        """A permitted route that differs only in a final slash, or in the spelling of its upstream."""
        paths = [segments, [*segments, ""] if segments[-1] else segments[:-1]]
        for name in nearest(upstream, self.snapshot.upstreams):
            for target in (each for path in paths for each in self.find(name, method, path, query, permitted)):
                if permitted(target.tool):
                    return target
        return None
