"""Path templates such as /pets/{id}, and finding those that fit a path."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Generic, TypeVar
from urllib.parse import quote, unquote

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

Literals = tuple[str, ...]  # The text around the placeholders of one segment: "{id}.json" has ("", ".json").
T = TypeVar("T")


class Template:
    def __init__(self, text: str) -> None:
        self.text = text
        self.names: list[str] = PLACEHOLDER.findall(text)
        split = [PLACEHOLDER.split(segment) for segment in text.split("/")]
        self.segments = [(tuple(map(unquote, parts[::2])), parts[1::2]) for parts in split]
        # For each segment, how much of it is fixed. Of two templates that fit a path, the greater is meant.
        self.precision = tuple(sum(map(len, literals)) if names else inf for literals, names in self.segments)

    def fill(self, encoded: dict[str, str]) -> str:
        parts = enumerate(PLACEHOLDER.split(self.text))
        return "".join(encoded[part] if at % 2 else quote(part, safe="/%:@!$&'()*+,;=") for at, part in parts)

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
        for literals, names in self.segments:
            if len(names) > 1:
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


@dataclass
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

    def find(self, segments: Sequence[str]) -> list[T]:
        nodes = [self]
        for segment in segments:
            nodes = [child for node in nodes for child in node._children(segment)]
        return [entry for node in nodes for entry in node._entries]

    def _children(self, segment: str) -> list["PathIndex[T]"]:
        exact = [self._exact[segment]] if segment in self._exact else []
        return exact + [child for literals, child in self._patterns.items() if _split(literals, segment)]


class Siblings:
    """All of a service's paths, compared as loosely as some servers do: in any case, and without `;x` or a last `/`."""

    def __init__(self, templates: Sequence[str]) -> None:
        self._index: PathIndex[Template] = PathIndex()
        for text in templates:
            loose = Template(text.rstrip("/").lower())
            self._index.add(loose, loose)

    def captor(self, template: Template, path: str) -> str | None:
        """The placeholder whose value would take this encoded path to another route."""
        whole = [unquote(segment).lower() for segment in path.rstrip("/").split("/")]
        for segments in (whole, [segment.partition(";")[0] for segment in whole]):
            for other in self._index.find(segments):
                for (_, names), own, theirs in zip(
                    template.segments, template.precision, other.precision, strict=False
                ):
                    if theirs > own:
                        return names[0]
        return None
