"""Read what a schema says about a value beyond its validity: defaults and secrets."""

from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from typing import Any, TypeVar, cast

from callgate_registry.nearest import nearest
from callgate_registry.schemas.nodes import Node, closure
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import Location

Container = TypeVar("Container", dict[str, Any], list[Any])


def with_defaults(nodes: list[Node], shape: Shape, value: Container, only: Mapping[str, Any] | None) -> Container:
    """The value with the defaults of the branches that it meets; the same object if there are none to add."""
    if not shape.holds_default:
        return value
    if shape.has_branches:
        nodes = closure(nodes, lambda node: node.applied_to(value))
    else:
        nodes = [part for node in nodes for part in node.always]
    changes: dict[Any, Any] = {}
    members: Iterable[tuple[str | int, Any]]
    if only is None:
        members = value.items() if isinstance(value, dict) else enumerate(value)
    else:
        members = [(name, value[name]) for name in only if name in value] if isinstance(value, dict) else []
    for step, member in members:
        if isinstance(member, dict | list) and (below := shape.member(step)).holds_default:
            schemas = [each for node in nodes for each in node.member(step)]
            filled = with_defaults(schemas, below, cast(Any, member), only and only[str(step)])
            if filled is not member:
                changes[step] = filled
    if isinstance(value, list):
        return [changes.get(index, item) for index, item in enumerate(value)] if changes else value
    for node in nodes:
        for name, default in node.defaults.items():
            if name not in value and name not in changes:
                changes[name] = deepcopy(default) if isinstance(default, dict | list) else default
    return value | changes if changes else value


def secret_locations(shape: Shape, value: Any, location: Location = ()) -> Iterator[Location]:
    if not shape.holds_secret:
        return
    if shape.secret or _conceals_secret(shape, value):
        yield location
    elif isinstance(value, dict | list):
        for step, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from secret_locations(_meant_member(shape, step), member, (*location, step))


def is_secret(shape: Shape, location: Location, value: Any) -> bool:
    """Whether the value at this location is a secret, part of one, or may contain one."""
    for step in location:
        if shape.secret or not shape.holds_secret:
            return shape.secret
        shape = _meant_member(shape, step)
    return shape.secret or (shape.holds_secret and _conceals_secret(shape, value))


def _conceals_secret(shape: Shape, value: Any) -> bool:
    """Whether a container that has secrets arrived in some other form, in which they cannot be picked out."""
    if isinstance(value, str):
        return "string" not in shape.types or value.lstrip().startswith(("{", "["))
    if isinstance(value, dict):
        return not shape.describes_keys
    return isinstance(value, list) and not shape.describes_items


def _meant_member(shape: Shape, step: str | int) -> Shape:
    """A secret under a misspelt key, or beside the object that it belongs in, is still a secret."""
    member = shape.member(step)
    if isinstance(step, int) or step in shape.declared or member.holds_secret:
        return member
    for home in (shape.declared[name] for name in shape.secret_keys):
        if step in home.declared and (home.secret or home.declared[step].holds_secret):
            return home if home.secret else home.declared[step]
    return next((shape.declared[name] for name in nearest(step, shape.secret_keys)), member)
