"""Reading a deployment's files so that every fault can be reported with its file and line."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from callgate_registry.json_text import read_json
from callgate_registry.parsed import Location as Location
from callgate_registry.parsed import Unreadable
from callgate_registry.yaml_text import read_yaml

T = TypeVar("T")

SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True, order=True, slots=True)
class Problem:
    file: str
    line: int
    message: str
    warning: bool = False

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {'warning' if self.warning else 'error'}: {self.message}"


class ByLocation(Generic[T]):
    """Something about places in a file, found by a location's hash. A dict would be twice the size of the values."""

    def __init__(self, entries: Mapping[Location, T], pack: Callable[[Iterable[T]], Sequence[T]] = tuple) -> None:
        locations = sorted(entries, key=hash)
        self._hashes = array("q", map(hash, locations))
        self._values = pack(map(entries.__getitem__, locations))

    def get(self, location: Location) -> T | None:
        at = bisect_left(self._hashes, wanted := hash(location))
        return self._values[at] if at < len(self._hashes) and self._hashes[at] == wanted else None


_NOTHING = ByLocation[Any]({})


@dataclass(frozen=True, slots=True)
class Source:
    """A place in a file. `source.at("http", "path")` is a place inside it."""

    file: str
    lines: ByLocation[int] = field(default=_NOTHING, compare=False, repr=False)
    location: Location = ()
    # How each number and boolean was typed, which matters for such as 3.10 and 022.
    spellings: ByLocation[str] = field(default=_NOTHING, compare=False, repr=False)

    def at(self, *steps: str | int) -> "Source":
        location = self.location
        for step in steps:
            # A single value may stand for a list, and is then its own first item.
            if step != 0 or self.lines.get((*location, 0)):
                location = (*location, step)
        return Source(self.file, self.lines, location, self.spellings)

    @property
    def spelling(self) -> str | None:
        return self.spellings.get(self.location)

    def check_leading_zeros(self, value: Any) -> Iterator[Problem]:
        """For a value whose type nothing states, where 01234 may be a number or a postcode."""
        if isinstance(value, dict | list):
            for step, member in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self.at(step).check_leading_zeros(member)
        elif type(value) is int and (typed := self.spelling or "").isdigit() and typed != str(value):
            yield self.error(f"{typed} would be read as the number {value}; put it in quotes, or write {value}")

    @property
    def line(self) -> int:
        """The line of this place, or of the nearest thing around it that the file has."""
        enclosing = (self.location[:length] for length in range(len(self.location), -1, -1))
        return next(filter(None, map(self.lines.get, enclosing)), 0)

    def error(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)

    def warning(self, message: str) -> Problem:
        return Problem(self.file, self.line, message, warning=True)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def has_errors(problems: Sequence[Problem]) -> bool:
    return any(not problem.warning for problem in problems)


def parse_documents(content: bytes, name: str, problems: list[Problem]) -> list[tuple[Any, Source]]:
    """Each document that is not empty, as JSON values."""
    is_json = name.lower().endswith(".json") and content.strip()
    try:
        parsed = [read_json(content)] if is_json else read_yaml(content, hand_written=True)
    except Unreadable as fault:
        problems.append(Problem(name, fault.line, str(fault)))
        return []
    for each in parsed:
        problems += [Problem(name, line, message) for line, message in each.errors]
        problems += [Problem(name, line, message, warning=True) for line, message in each.warnings]
        for entry in each.value if isinstance(each.value, list) else [each.value]:
            if isinstance(entry, dict):
                entry.pop("$schema", None)  # It is for editors.
    return [
        (each.value, Source(name, ByLocation(each.lines, partial(array, "I")), (), ByLocation(each.spellings)))
        for each in parsed
        if each.value is not None
    ]
