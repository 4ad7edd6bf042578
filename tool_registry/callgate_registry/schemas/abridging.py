"""A generated schema cut down to what a model can be given. It is only published: calls meet the whole one."""

from typing import Any, NamedTuple

import msgspec

from callgate_registry.schemas.keywords import LOCAL
from callgate_registry.schemas.nodes import Document
from callgate_registry.schemas.vocabulary import LISTED_SCHEMAS, NAMED_SCHEMAS, ONE_SCHEMA

Json = dict[str, Any]

MAX_DEFINITION_BYTES = 32 * 1024  # For all those of one schema.
NOT_SHOWN = "Its form is not shown here."

_WORDS = {"description", "title", "examples"}
# Where a definition is left open, these could refuse a value that the whole schema accepts.
_NEED_THE_WHOLE = {"not", "if", "then", "else", "maxContains", "unevaluatedItems", "unevaluatedProperties"}


class Abridged(NamedTuple):
    document: Json
    whole: bool = True
    """False if more than words was left out."""


class _Definition(NamedTuple):
    bare: Any
    bare_bytes: int
    bytes: int
    names: list[str]


class Abridger:
    """For schemas in which a name always stands for the same definition."""

    def __init__(self) -> None:
        self._known: dict[str, _Definition] = {}

    def abridge(self, schema: Json) -> Abridged:
        """The definitions furthest from the root lose their descriptions first, and then their form."""
        written = schema.get("$defs", {})
        for name in written.keys() - self._known.keys():
            bare = _without(written[name], _WORDS)
            self._known[name] = _Definition(bare, _bytes(bare), _bytes(written[name]), _names_in(bare))
        if sum(self._known[name].bytes for name in written) <= MAX_DEFINITION_BYTES:
            return Abridged(schema)
        root = {key: value for key, value in schema.items() if key != "$defs"}
        shown: Json = {}
        names, room, whole = _names_in(root), MAX_DEFINITION_BYTES, True
        for name in names:
            if name in shown:
                continue
            if (definition := self._known[name]).bare_bytes <= room:
                shown[name], room = definition.bare, room - definition.bare_bytes
                names += definition.names
            else:
                shown[name], whole = {"description": NOT_SHOWN}, False
        if not whole:
            return Abridged(_without(root | {"$defs": shown}, _NEED_THE_WHOLE, any_of=True), whole=False)
        for name in shown:
            if (words := self._known[name].bytes - self._known[name].bare_bytes) <= room:
                shown[name], room = written[name], room - words
        return Abridged(root | {"$defs": shown})


def _without(schema: Any, keywords: set[str], *, any_of: bool = False) -> Any:
    if isinstance(schema, list):
        return [_without(each, keywords, any_of=any_of) for each in schema]
    if not isinstance(schema, dict):
        return schema
    kept: Json = {}
    for key, value in schema.items():
        if key in keywords:
            continue
        if key in NAMED_SCHEMAS:
            kept[key] = {name: _without(each, keywords, any_of=any_of) for name, each in value.items()}
        elif key in ONE_SCHEMA or key in LISTED_SCHEMAS:
            kept["anyOf" if any_of and key == "oneOf" else key] = _without(value, keywords, any_of=any_of)
        else:
            kept[key] = value
    return kept


def _names_in(schema: Any) -> list[str]:
    nodes = Document(schema, draft7=False).root.subtree()
    return list(dict.fromkeys(each.removeprefix(LOCAL) for node in nodes for each in node.references.values()))


def _bytes(value: Any) -> int:
    return len(msgspec.json.encode(value))
