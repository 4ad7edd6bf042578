"""The spellings under which a caller's value could reach a service as an argument that `set` supplies."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from callgate_registry.routes import CANNOT_BE_SET
from callgate_registry.schemas import Schema, Violation
from callgate_registry.schemas.values import cut, pointer

_LONGEST_NAME = 200
_PUNCTUATION = re.compile(r"[\W_]+")
_MEMBER = re.compile(r"(?<=\w)[\[.]")


@dataclass(frozen=True)
class Rivals:
    withheld: frozenset[str]  # The supplied arguments, and those that a service could take for one of them.
    declared: Collection[str]
    folded: frozenset[str]
    spread: Collection[str]  # Arguments whose members go on the wire beside the other arguments.

    @classmethod
    def of(cls, supplied: Collection[str], schema: Schema, route: object) -> Self:
        on_wire: Mapping[str, str] = getattr(route, "wire_names", {})
        taken = {spelling for name in supplied for spelling in (name, on_wire.get(name, name))}
        cased = {name.casefold() for name in taken}
        twins = (name for name in schema.properties if {name.casefold(), on_wire.get(name, name).casefold()} & cased)
        folded = frozenset(map(_fold, taken))
        return cls(frozenset({*supplied, *twins}), schema.properties.keys(), folded, getattr(route, "spread", ()))

    def among(self, arguments: Mapping[str, Any]) -> Iterator[Violation]:
        for name, value in arguments.items():
            if name in self.withheld or (name not in self.declared and self._resembles(name)):
                yield refused(name)
            elif name in self.spread and isinstance(value, dict):
                yield from (refused(name, key) for key in value if self._resembles(key))

    def _resembles(self, name: str) -> bool:
        """Many frameworks read `shop_id`, `shopId`, `shop_id[]` and `shop_id.x` as the same parameter."""
        return _fold(name) in self.folded or _fold(_MEMBER.split(name, maxsplit=1)[0]) in self.folded


def refused(*location: str) -> Violation:
    return Violation(pointer(tuple(cut(step, _LONGEST_NAME) for step in location)), CANNOT_BE_SET)


def _fold(name: str) -> str:
    return _PUNCTUATION.sub("", unicodedata.normalize("NFKD", name).upper().casefold())
