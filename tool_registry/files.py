"""Reading a deployment's YAML files so that every fault can be reported with its file and line."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

Location = tuple[str | int, ...]

SUFFIXES = (".yaml", ".yml", ".json")
MAX_VALUES = 2_000_000  # Aliases can make a small file enormous.

_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?[0-9]+")
_BASED_INTEGER = re.compile(r"0o[0-7]+|0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")


@dataclass(frozen=True, order=True)
class Problem:
    file: str
    line: int
    message: str
    warning: bool = False

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {'warning' if self.warning else 'error'}: {self.message}"


@dataclass(frozen=True)
class Source:
    """A place in a file. `source.at("http", "path")` is a place inside it."""

    file: str
    lines: dict[Location, int] = field(default_factory=dict, compare=False, repr=False)
    location: Location = ()
    # Numbers that are not written the way they print, such as 3.10 and 022.
    spellings: dict[Location, str] = field(default_factory=dict, compare=False, repr=False)

    def at(self, *steps: str | int) -> "Source":
        return Source(self.file, self.lines, (*self.location, *steps), self.spellings)

    @property
    def line(self) -> int:
        """The line of this place, or of the nearest thing around it that the file has."""
        enclosing = (self.location[:length] for length in range(len(self.location), -1, -1))
        return next((self.lines[location] for location in enclosing if location in self.lines), 0)

    def error(self, message: str) -> Problem:
        return Problem(self.file, self.line, message)

    def warning(self, message: str) -> Problem:
        return Problem(self.file, self.line, message, warning=True)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


def has_errors(problems: Sequence[Problem]) -> bool:
    return any(not problem.warning for problem in problems)


def find_files(folder: Path) -> Iterator[Path]:
    """Data files at any depth. Hidden entries are passed over: editors and ConfigMaps keep copies in them."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from find_files(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path


def parse_documents(content: bytes, name: str, problems: list[Problem]) -> list[tuple[Any, Source]]:
    """Each document that is not empty, as JSON values."""
    documents = []
    try:
        for node in YAML(typ="safe", pure=True).compose_all(content):
            builder = _Builder(name, problems)
            builder.source.lines[()] = node.start_mark.line + 1
            if (value := builder.build(node, ())) is not None:
                documents.append((value, builder.source))
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        cause = getattr(error, "problem", None) or f"{getattr(error, 'reason', 'unreadable text')}; save it as UTF-8"
        hint = " (the file has no-break spaces, which YAML does not count as spaces)" * (b"\xc2\xa0" in content)
        problems.append(Problem(name, mark.line + 1 if mark else 0, f"not valid YAML: {cause}{hint}"))
    except RecursionError:
        problems.append(Problem(name, 0, "is nested too deeply, or has an alias that contains itself"))
    except ValueError as error:
        problems.append(Problem(name, 0, str(error)))
    return documents


class _Builder:
    """Turns nodes into values by YAML 1.2's core schema. ruamel's own constructor adds dates and loses lines."""

    def __init__(self, name: str, problems: list[Problem]) -> None:
        self.source = Source(name)
        self._problems = problems
        self._count = 0

    def build(self, node: Node, location: Location) -> Any:
        self._count += 1
        if self._count > MAX_VALUES:
            raise ValueError(f"holds more than {MAX_VALUES:,} values")
        if not str(node.tag).startswith("tag:yaml.org,2002:"):
            self._report(node, f"the YAML tag {node.tag} means nothing here; put quotes round text that starts with !")
        if isinstance(node, MappingNode):
            return self._mapping(node, location)
        if isinstance(node, SequenceNode):
            for index, item in enumerate(node.value):
                self.source.lines[*location, index] = item.start_mark.line + 1
            return [self.build(item, (*location, index)) for index, item in enumerate(node.value)]
        assert isinstance(node, ScalarNode)
        if node.style or (str(node.tag).endswith(":str") and node.value):
            return node.value
        value = plain_scalar(node.value)
        if type(value) in (int, float) and str(value) != node.value:
            self.source.spellings[location] = node.value
        return value

    def _mapping(self, node: MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key = key_node.value
            if not isinstance(key, str):
                self._report(key_node, "a key must be text; put quotes round a value that has braces in it")
            elif key == "<<" and not key_node.style:
                for part in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    if isinstance(part, MappingNode):
                        merged = self.build(part, location) | merged
                    else:
                        self._report(key_node, "<< merges mappings only")
            elif key in own:
                first = self.source.lines[*location, key]
                self._report(key_node, f'the key "{key}" is repeated (first on line {first})')
            else:
                self.source.lines[*location, key] = key_node.start_mark.line + 1
                own[key] = self.build(value_node, (*location, key))
        return merged | own

    def _report(self, node: Node, message: str) -> None:
        self._problems.append(Problem(self.source.file, node.start_mark.line + 1, message))


def plain_scalar(text: str) -> Any:
    if text in _CONSTANTS:
        return _CONSTANTS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    if _BASED_INTEGER.fullmatch(text):
        return int(text, 0)
    return float(text) if _FLOAT.fullmatch(text) else text
