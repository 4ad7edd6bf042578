"""`${NAME}` and `${NAME:-default}` in callgate.yaml."""

import re
from collections.abc import Mapping
from typing import Any

from tool_registry.files import Location, Problem, Source

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}|\$\{")


class Expander:
    """Works on parsed values, so that what a variable holds is always text and never YAML."""

    def __init__(self, environ: Mapping[str, str], problems: list[Problem]) -> None:
        self._environ = environ
        self._problems = problems
        self.used: list[tuple[Location, str, str]] = []  # Where, the variable's name, and its value.

    def expand(self, value: Any, source: Source) -> Any:
        if isinstance(value, dict):
            return {key: self.expand(item, source.at(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, source.at(index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            return _REFERENCE.sub(lambda reference: self._read(reference, source), value)
        # A version or an id that looks like a number stays as typed; a setting that wants a number reads it from that.
        return source.spellings.get(source.location, value)

    def _read(self, reference: re.Match[str], source: Source) -> str:
        name, default = reference.groups()
        if reference[0] == "$${":
            return "${"
        if name is None:
            self._problems.append(source.error("write ${NAME} or ${NAME:-default}, or $${ for the text ${"))
        elif value := self._environ.get(name):
            self.used.append((source.location, name, value))
            return value
        elif default is not None or name in self._environ:
            return default or ""
        else:
            self._problems.append(source.error(f"the environment variable {name} is not set"))
        return reference[0]
