"""What a schema may say of one place in a value, whichever of its branches holds."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from callgate_registry.schemas.nodes import Node, closure


class Shape:
    """Equal sets of nodes share a shape, so a recursive schema has finitely many."""

    def __init__(self, nodes: Iterable[Node], known: dict[frozenset[Node], Shape]) -> None:
        self.nodes = list(dict.fromkeys(each for node in nodes for each in node.possible))
        self.types = frozenset(name for node in self.nodes for name in node.own_types)
        self.wants_integer = "integer" in self.types and "number" not in self.types
        self.secret = any(map(_is_secret, self.nodes))
        self.has_branches = any(node.conditional for node in self.nodes)
        self.describes_keys = any(map(_key_schemas, self.nodes))
        self.describes_items = any(map(_item_schemas, self.nodes))
        self._known = known

    @cached_property
    def declared(self) -> dict[str, Shape]:
        """The keys that are named, in `properties` or only in `required`."""
        names = [name for node in self.nodes for name in (*node.properties, *node.keywords.get("required", ()))]
        return {name: self._member(name) for name in names}

    @cached_property
    def folded(self) -> dict[str, str]:
        return {name.casefold(): name for name in self.declared}

    @cached_property
    def first_items(self) -> list[Shape]:
        return [self._member(index) for index in range(max((len(node.first_items) for node in self.nodes), default=0))]

    @cached_property
    def other_items(self) -> Shape:
        return self._member(len(self.first_items))

    def member(self, step: str | int) -> Shape:
        if isinstance(step, int):
            return self.first_items[step] if step < len(self.first_items) else self.other_items
        return self.declared.get(step) or self._other_keys or self._member(step)

    @cached_property
    def holds_secret(self) -> bool:
        """Whether a secret may be here or anywhere below."""
        return any(map(_is_secret, self._reachable()))

    @cached_property
    def secret_keys(self) -> list[str]:
        return [name for name, member in self.declared.items() if member.holds_secret]

    @cached_property
    def holds_default(self) -> bool:
        return any("default" in node.written for node in self._reachable())

    @cached_property
    def holds_branches(self) -> bool:
        return any(node.conditional for node in self._reachable())

    @cached_property
    def _other_keys(self) -> Shape | None:
        """The shape of every undeclared key, unless patterns tell them apart."""
        if any(node.patterns for node in self.nodes):
            return None
        return self._shape_of([other for node in self.nodes if (other := _other_keys(node))])

    def _member(self, step: str | int) -> Shape:
        nodes: list[Node | None] = []
        for node in self.nodes:
            if isinstance(step, int):
                nodes += node.member(step) or [node.one("unevaluatedItems")]
                nodes.append(node.one("contains"))
            else:
                named = any(step in each.properties for each in node.possible)
                nodes += node.member(step) or [None if named else node.one("unevaluatedProperties")]
        return self._shape_of([node for node in nodes if node])

    def _shape_of(self, nodes: list[Node]) -> Shape:
        key = frozenset(nodes)
        return self._known.get(key) or self._known.setdefault(key, Shape(nodes, self._known))

    def _reachable(self) -> list[Node]:
        return closure(
            self.nodes, lambda node: node.parts + node.conditional + _key_schemas(node) + _item_schemas(node)
        )


def _is_secret(node: Node) -> bool:
    return node.written.get("writeOnly") is True or node.written.get("format") == "password"


def _other_keys(node: Node) -> Node | None:
    return node.other_keys or node.one("unevaluatedProperties")


def _key_schemas(node: Node) -> list[Node]:
    schemas = (*node.properties.values(), *node.named("patternProperties").values(), _other_keys(node))
    return [schema for schema in schemas if schema]


def _item_schemas(node: Node) -> list[Node]:
    schemas = (*node.first_items, node.other_items, node.one("unevaluatedItems"), node.one("contains"))
    return [schema for schema in schemas if schema]
