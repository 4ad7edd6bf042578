"""Which tool a request to the reverse proxy is meant for."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_registry.incoming import Pairs, shape_of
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


class RouteTable:
    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self._indexes: dict[tuple[str, str], PathIndex[Target]] = defaultdict(PathIndex)
        for tool in snapshot.tools.values():
            if tool.route is not None and not isinstance(tool.route, McpRoute):
                self._indexes[tool.upstream, tool.route.method].add(tool.route.template, Target(tool, tool.route))

    def find(
        self, upstream: str, method: str, segments: Sequence[str], query: Pairs, permitted: Callable[[Tool], bool]
    ) -> Target | None:
        """The most exact route. Permission only chooses between tools that share it, and never widens the search."""
        index = self._indexes.get((upstream, method))
        fitting = [
            target
            for target in (index.find(segments) if index else ())
            if all(pair in query for pair in target.route.fixed_query)
        ]
        return max(
            fitting,
            key=lambda target: (target.route.template.precision, len(target.route.fixed_query), permitted(target.tool)),
            default=None,
        )
