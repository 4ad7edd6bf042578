"""Make a value that meets a schema."""

import math
import re
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any

from callgate_registry.schemas.faults import distance
from callgate_registry.schemas.nodes import Node, closure, members
from callgate_registry.schemas.values import has_type

FORMATS = {
    "date": ("a date", "2024-09-01"),
    "date-time": ("a date and time", "2024-09-01T09:30:00Z"),
    "time": ("a time", "09:30:00Z"),
    "duration": ("a duration", "PT30M"),
    "email": ("an email address", "name@example.com"),
    "idn-email": ("an email address", "name@example.com"),
    "hostname": ("a host name", "example.com"),
    "idn-hostname": ("a host name", "example.com"),
    "ipv4": ("an IPv4 address", "192.0.2.1"),
    "ipv6": ("an IPv6 address", "2001:db8::1"),
    "uri": ("a URI", "https://example.com/page"),
    "iri": ("a URI", "https://example.com/page"),
    "uri-reference": ("a URI or path", "/page"),
    "iri-reference": ("a URI or path", "/page"),
    "uri-template": ("a URI template", "/pages/{id}"),
    "uuid": ("a UUID", "3f2b8c1e-5d4a-4e7b-9c60-1a2b3c4d5e6f"),
    "json-pointer": ("a JSON pointer", "/items/0"),
    "relative-json-pointer": ("a relative JSON pointer", "1/name"),
    "regex": ("a regular expression", "^a.*z$"),
}

_MOST_STEPS = 2_000
_STEPS_TO_FIX = 20
_DEEPEST = 12
_DEEPEST_SHOWN, _KEYS_SHOWN = 3, 4
_LONGEST_TRIED = 20
_LONGEST = 256
_TEXTS = ("text", "TEXT", "1", "a1", "1.0.0", "#336699", *(sample for _, sample in FORMATS.values()))
_QUOTED = re.compile(r"""(?:such as|e\.g\.|for example|example:),? ['"`]([^'"`]{1,60})['"`]""", re.IGNORECASE)
_PIECE = re.compile(r"(?P<atom>\[[^][]+\]|\\.|.)(?:\{(?P<count>\d{1,2})(?:,\d*)?\}|[*+?])?")
_TYPE_ORDER = ("object", "string", "integer", "number", "boolean", "array", "null")


def example_of(node: Node) -> list[Any]:
    """A valid value, as a list of one or none."""
    return deepcopy(_Maker().make([node]))


def arguments_like(root: Node, given: dict[str, Any]) -> list[dict[str, Any]]:
    """Valid arguments that keep what they can of those given, as a list of one or none."""
    made = _Maker().fix([root], given) if given else _Maker().make([root], "object")
    return deepcopy([each for each in made if isinstance(each, dict)])


class _Maker:
    """Proposes values, plainest first, and keeps the first that the schema accepts."""

    def __init__(self) -> None:
        self._steps = 0
        self._open: list[list[Node]] = []

    def fix(self, nodes: list[Node], given: Any) -> list[Any]:
        """The given value, with a made one in place of each part that is wrong or missing."""
        if all(node.accepts(given) for node in nodes):
            return [given]
        if isinstance(given, dict | list) and given:
            for form in self._forms(closure(nodes, lambda node: node.parts), set(), given):
                for value in self._objects(form, given) if isinstance(given, dict) else self._lists(form, given):
                    if all(node.accepts(value) for node in nodes):
                        return [value]
        return self.make(nodes, "object" if isinstance(given, dict) else "string")

    def _forms(self, nodes: list[Node], chosen: set[tuple[Node, str]], given: Any) -> Iterator[list[Node]]:
        """The nodes with one branch of each union, the nearest to the given value first."""
        self._steps += _STEPS_TO_FIX
        if self._steps > _MOST_STEPS // 2:  # The other half is kept for making values.
            return
        for node in nodes:
            for keyword, branches in node.unions.items():
                if (node, keyword) not in chosen:
                    for branch in sorted(branches, key=lambda each: distance(each, given)):
                        yield from self._forms(nodes + branch.always, chosen | {(node, keyword)}, given)
                    return
        if all(has_type(given, node.own_types) for node in nodes if node.own_types):
            yield nodes + [part for node in nodes for each in node.triggered_by(given) for part in each.always]

    def _lists(self, nodes: list[Node], given: list[Any]) -> Iterator[list[Any]]:
        longest = min(int(node.keywords.get("maxItems", len(given))) for node in nodes)
        items = [item for at, each in enumerate(given[:longest]) for item in self.fix(members(nodes, at), each)]
        yield items
        yield [item for at, item in enumerate(items) if item not in items[:at]]

    def make(self, nodes: list[Node], preferred_type: str = "string", unlike: list[Any] | None = None) -> list[Any]:
        if (nodes and nodes in self._open) or len(self._open) > _DEEPEST:
            return []
        self._open.append(nodes)
        try:
            for value in self._proposals(closure(nodes, lambda node: node.parts), set(), preferred_type):
                if value not in (unlike or ()) and all(node.accepts(value) for node in nodes):
                    return [value]
            return []
        finally:
            self._open.pop()

    def _proposals(self, nodes: list[Node], chosen: set[tuple[Node, str]], preferred_type: str) -> Iterator[Any]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            return
        for node in nodes:
            stated = (*node.keywords.get("examples", ()), node.written.get("default"))
            yield from (value for value in stated if value not in (None, {}))
            yield from node.own_options
        for node in nodes:
            for keyword, branches in node.unions.items():
                if (node, keyword) not in chosen:
                    for branch in sorted(branches, key=lambda each: each.types == {"null"}):
                        yield from self._proposals(nodes + branch.always, chosen | {(node, keyword)}, preferred_type)
                    return
        keywords = {key: value for node in reversed(nodes) for key, value in node.keywords.items()}
        implied = "object" if "properties" in keywords or "required" in keywords else preferred_type
        types = next((node.own_types for node in nodes if node.own_types), _TYPE_ORDER)
        by_type: dict[str, Iterable[Any]] = {
            "object": self._objects(nodes, {}),
            "array": self._arrays(nodes, keywords),
            "string": _strings(keywords),
            "integer": _numbers(keywords),
            "number": _numbers(keywords),
            "boolean": (False, True),
            "null": (None,),
        }
        for name in sorted(types, key=lambda each: (each != implied, _TYPE_ORDER.index(each))):
            yield from by_type[name]

    def _objects(self, nodes: list[Node], given: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """The given and required keys, and then one more at a time, for schemas that ask for more than they list."""
        required = dict.fromkeys(name for node in nodes for name in node.required)
        declared = dict.fromkeys(name for node in nodes for name in node.properties)
        folded = {name.casefold() for name in declared}
        value: dict[str, Any] = {}
        for name in given | required:
            if name in declared or name in required or name.casefold() not in folded:
                schemas = members(nodes, name)
                if made := self.fix(schemas, given[name]) if name in given else self.make(schemas):
                    value[name] = made[0]
                elif name in required:
                    return
        others = [name for name in declared if name not in value]
        if not value and len(self._open) <= _DEEPEST_SHOWN:  # An empty object shows nothing of its shape.
            names = others[:_KEYS_SHOWN] or (["key"] if nodes and nodes[0].location else [])
            shown = {name: made for name in names for made in self.make(members(nodes, name))}
            yield from [shown] if shown else []
        yield value
        for name in reversed(given) if len(given) <= _LONGEST_TRIED else ():
            yield {key: member for key, member in value.items() if key != name}  # Two keys may exclude each other.
        for name in others or ["key"]:
            for member in self.make(members(nodes, name)):
                value = value | {name: member}
                yield value

    def _arrays(self, nodes: list[Node], keywords: dict[str, Any]) -> Iterator[list[Any]]:
        length = max(int(keywords.get("minItems", 0)), 1, *(len(node.first_items) for node in nodes))
        items: list[Any] = []
        for index in range(min(length, _LONGEST)):
            schemas = members(nodes, index)
            schemas += [wanted for node in nodes if (wanted := node.one("contains"))]
            if not (made := self.make(schemas, unlike=items if keywords.get("uniqueItems") else None)):
                break
            items += made
        yield items
        yield []


def _strings(keywords: dict[str, Any]) -> Iterator[str]:
    if keywords.get("format") in FORMATS:
        yield FORMATS[keywords["format"]][1]
    yield from _QUOTED.findall(keywords.get("description", ""))
    shortest, longest = min(int(keywords.get("minLength", 0)), _LONGEST), int(keywords.get("maxLength", _LONGEST))
    for text in _TEXTS:
        yield text.ljust(shortest, text[-1])[:longest]
    for count in re.findall(r"\{(\d{1,2})[,}]", keywords.get("pattern", "")):
        yield from (letter * int(count) for letter in "1aA")
    if pattern := keywords.get("pattern"):
        yield _PIECE.sub(_spell, pattern.removeprefix("^").removesuffix("$"))[:_LONGEST]


def _spell(piece: re.Match[str]) -> str:
    """Right for a plain sequence of characters and classes. The schema turns down any other reading."""
    atom = piece["atom"].removeprefix("[")
    return {r"\d": "1", r"\w": "a", r"\s": " "}.get(atom[:2], atom.removeprefix("\\")[:1]) * int(piece["count"] or 1)


def _numbers(keywords: dict[str, Any]) -> Iterator[float]:
    yield from (1, 2, 3)
    stated = map(keywords.get, ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"))
    bounds = [bound for bound in stated if bound is not None and abs(bound) < 1e100]
    step = keywords.get("multipleOf", 1)
    for bound in bounds or [step]:
        if abs(multiples := bound / step) < 1e100:
            yield from ((math.floor(multiples) + offset) * step for offset in (0, 1, -1))
    if bounds:
        yield (min(bounds) + max(bounds)) / 2
