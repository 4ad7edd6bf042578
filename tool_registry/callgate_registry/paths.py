"""Path templates such as /pets/{id}, and finding those that fit a path."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Generic, TypeVar
from urllib.parse import parse_qsl, quote, unquote

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
# As Express, Rails, Flask, Next.js, shells and template languages write one. A colon after a word is a real one.
_FOREIGN = re.compile(
    r"(?<=[/=.(-]):([A-Za-z_]\w*)|<(?:\w+:)?([\w-]+)>|(?<=/)\[+\.*([\w-]+)\]|[$#%]\{([\w-]+)\}|\{\{ *([\w-]+) *\}\}"
    r"|%\((\w+)\)s|%s\b"
)

Literals = tuple[str, ...]  # The text around the placeholders of one segment: "{id}.json" has ("", ".json").
_Route = tuple[tuple[float, ...], tuple[tuple[str, str], ...]]  # A template's precision, and the fixed query.
T = TypeVar("T")


def foreign_placeholder(template: str) -> str | None:
    """What to write in place of a placeholder that would be sent as it stands."""
    if not (found := _FOREIGN.search(template)):
        return None
    if "?" in template[: found.start()]:
        return f"{found[0]} would be sent as it stands; leave it out, since other arguments go in the query or body"
    name = next(filter(None, found.groups()), "name")
    return f"{found[0]} would be sent as it stands; write {{{name}}} for an argument, or percent-encode real text"


class Template:
    def __init__(self, text: str, decode: Callable[[str], str] = unquote) -> None:
        self.text = text
        self.names: list[str] = PLACEHOLDER.findall(text)
        split = [PLACEHOLDER.split(segment) for segment in text.split("/")]
        self.segments = [(tuple(map(decode, parts[::2])), tuple(parts[1::2])) for parts in split]
        # For each segment, how much of it is fixed. Of two templates that fit a path, the greater is meant.
        self.precision = tuple(sum(map(len, literals)) if names else inf for literals, names in self.segments)
        self.shared_segments = tuple(segment for segment in self.segments if len(segment[1]) > 1)

    @cached_property
    def pattern(self) -> str:
        """Percent-encoded, for `str.format`."""
        return "{}".join(quote(part, safe="/%:@!$&'()*+,;=") for part in PLACEHOLDER.split(self.text)[::2])

    def values(self, segments: Sequence[str]) -> list[tuple[str, str]]:
        """Each placeholder with its text, from the decoded segments of a path that fits."""
        return [
            pair
            for (literals, names), segment in zip(self.segments, segments, strict=True)
            if names
            for pair in zip(names, _split(literals, segment) or (), strict=True)
        ]

    def ambiguous(self, encoded: dict[str, str]) -> str | None:
        """A placeholder that shares its segment, where a server could divide that segment in another way."""
        for literals, names in self.shared_segments:
            given = [unquote(encoded[name]) for name in names]
            segment = "".join(text + value for text, value in zip(literals, [*given, ""], strict=True))
            backwards = _split(tuple(text[::-1] for text in reversed(literals)), segment[::-1]) or []
            for reading in (_split(literals, segment) or [], [value[::-1] for value in reversed(backwards)]):
                for name, value, read in zip(names, given, reading, strict=True):
                    if len(read) < len(value):
                        return name
        return None


def _split(literals: Literals, segment: str) -> list[str] | None:
    """The placeholders' values, each as short as it can be. A regular expression would backtrack."""
    first, *middle, last = literals
    if not (segment.startswith(first) and segment.endswith(last)):
        return None
    values, start, end = [], len(first), len(segment) - len(last)
    for literal in middle:
        at = segment.find(literal, start + 1, end)
        if at < 0:
            return None
        values.append(segment[start:at])
        start = at + len(literal)
    return [*values, segment[start:end]] if start < end else None


@dataclass(slots=True)
class PathIndex(Generic[T]):
    """A tree with a level for each segment, so that a look-up does not grow with the number of routes."""

    _exact: dict[str, "PathIndex[T]"] = field(default_factory=dict)
    _patterns: dict[Literals, "PathIndex[T]"] = field(default_factory=dict)
    _entries: list[T] = field(default_factory=list)

    def add(self, template: Template, entry: T) -> None:
        node = self
        for literals, names in template.segments:
            if names:
                node = node._patterns.setdefault(literals, PathIndex())
            else:
                node = node._exact.setdefault(literals[0], PathIndex())
        node._entries.append(entry)

    def find(self, segments: Sequence[str | None]) -> list[T]:
        """None stands for any segment."""
        nodes = [self]
        for segment in segments:
            nodes = [child for node in nodes for child in node._children(segment)]
        return [entry for node in nodes for entry in node._entries]

    def _children(self, segment: str | None) -> list["PathIndex[T]"]:
        if segment is None:
            return [*self._exact.values(), *self._patterns.values()]
        exact = [self._exact[segment]] if segment in self._exact else []
        return exact + [child for literals, child in self._patterns.items() if _split(literals, segment)]


class Siblings:
    """All of a service's routes, compared as loosely as some servers do: in any case, with no `;x` or last `/`."""

    def __init__(self, routes: Iterable[str]) -> None:
        self._index: PathIndex[_Route] = PathIndex()
        for route in dict.fromkeys(routes):
            path, _, query = route.partition("?")
            path = path.rstrip("/")
            self._index.add(
                Template(path, _loosely), (Template(path).precision, (*parse_qsl(query, keep_blank_values=True),))
            )

    def contests(self, template: Template) -> bool:
        """Whether any values could take this template's path to another route. For most routes none can."""
        fixed = [
            None if names or ";" in literals[0] else literals[0]
            for literals, names in Template(template.text.rstrip("/"), _loosely).segments
        ]
        return _outdone(template, self._index.find(fixed)) is not None

    def captor(self, template: Template, path: str) -> str | None:
        """The placeholder whose value could take this encoded path to another route.

        Any segment counts, not only the first that differs: many routers take the first route that fits.
        """
        return _outdone(template, self._fitting(path))

    def selectors(self, path: str) -> dict[str, set[str]]:
        """The folded names and values by which routes on this encoded path are told apart, as in `?action=wipe`."""
        found: dict[str, set[str]] = {}
        for _, query in self._fitting(path):
            for name, value in query:
                found.setdefault(name.casefold(), set()).add(value.casefold())
        return found

    def _fitting(self, path: str) -> Iterator[_Route]:
        whole = [_loosely(segment) for segment in path.rstrip("/").split("/")]
        yield from self._index.find(whole)
        if (bare := [segment.partition(";")[0] for segment in whole]) != whole:
            yield from self._index.find(bare)


def _outdone(template: Template, others: Iterable[_Route]) -> str | None:
    """The first placeholder in whose segment another route is more precise."""
    for precision, _ in others:
        for (_, names), own, theirs in zip(template.segments, template.precision, precision, strict=False):
            if theirs > own:
                return names[0]
    return None


def _loosely(encoded: str) -> str:
    """Some servers compare in upper case, where a dotless i is an I."""
    return unquote(encoded).upper().casefold()
