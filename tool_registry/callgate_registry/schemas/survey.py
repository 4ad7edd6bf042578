"""Find what a schema lets through but a tool may misread. This runs on every call, valid or not."""

from typing import Any, Self

from msgspec import Struct

from callgate_registry.schemas.allowance import MOST_FAULTS
from callgate_registry.schemas.faults import Fault
from callgate_registry.schemas.shapes import Shape
from callgate_registry.schemas.values import EXACT_FLOATS, Location

_MOST_UNDECLARED = 50
_NOTEWORTHY = frozenset({dict, list, float})
_EMPTY: tuple[Any, ...] = ({}, [])


class Survey(Struct):
    collisions: list[Fault] = []
    undeclared: list[tuple[Location, Shape]] = []
    whole_floats: dict[Location, float] = {}

    def visit(self, shape: Shape, value: dict[str, Any], location: Location = ()) -> Self:
        declared = shape.declared
        for key, member in value.items():
            if declared and key not in declared:
                self._undeclared(shape, key, member, location)
            if type(member) in _NOTEWORTHY:
                self._member(shape.member(key), member, (*location, key))
        return self

    def _member(self, shape: Shape, value: Any, location: Location) -> None:
        if not shape.nodes:
            return
        if type(value) is dict:
            self.visit(shape, value, location)
        elif type(value) is list:
            for index, item in enumerate(value):
                if type(item) in _NOTEWORTHY and item not in _EMPTY:
                    self._member(shape.member(index), item, (*location, index))
        elif shape.wants_integer and value.is_integer() and abs(value) < EXACT_FLOATS:
            self.whole_floats[location] = value

    def _undeclared(self, shape: Shape, key: str, member: Any, location: Location) -> None:
        twin = shape.folded.get(key.casefold())
        if twin is None:
            if len(self.undeclared) < _MOST_UNDECLARED:
                self.undeclared.append(((*location, key), shape))
        elif len(self.collisions) < MOST_FAULTS:
            self.collisions.append(Fault((*location, key), member, "case", shape.nodes[0], related=twin))
