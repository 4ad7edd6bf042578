"""`${NAME}`, `${NAME:-default}` and `${NAME?}` in callgate.yaml."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from callgate_gateway.core.secret_names import is_words
from callgate_registry.files import Location, Problem, Source

_REFERENCE = re.compile(r"\$\$\{|\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}|\$\{")
_OPTIONAL = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\?\}")
# A whole word, as shells, Windows, Kubernetes and template languages write a variable.
_NAME = "[A-Z][A-Z0-9_]{2,}"
_FOREIGN = re.compile(rf"(?<![^\s:=/])(\$(env:)?{_NAME}|%{_NAME}%|\$\({_NAME}\)|\{{\{{ *[\w.]+ *\}}\}})(?![^\s:/@])")
_UP_TO_PATH = re.compile(r"(?:\w+://)?+[^/?]*/[^?]*")


def _is_word(value: str) -> bool:
    return len(value) >= 4 and value[:2].isalpha() and is_words(value)


class Expander:
    """Works on parsed values, so that what a variable holds is always text and never YAML."""

    def __init__(self, environ: Mapping[str, str], problems: list[Problem]) -> None:
        self._environ = environ
        self._problems = problems
        self.used: list[tuple[Location, str, str]] = []  # Where, the variable's name, and its value.

    def expand(self, value: Any, source: Source) -> Any:
        if isinstance(value, dict):
            if source.location[:1] == ("upstreams",) and source.location[2:] in (("mcp", "env"), ("headers",)):
                value = dict(self._without_unset(value))
            return {key: self.expand(item, source.at(key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item, source.at(index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            # A command may be a script, whose variables are its own.
            find = _FOREIGN.fullmatch if "command" in source.location else _FOREIGN.search
            if find(_REFERENCE.sub("_", value)):
                self._problems.append(source.error("a variable is read only when it is written ${NAME}"))
            return _REFERENCE.sub(lambda reference: self._read(reference, source), value)
        # A version or an id that looks like a number stays as typed; a setting that wants a number reads it from that.
        return value if isinstance(value, bool) or source.spelling in (None, str(value)) else source.spelling

    def _without_unset(self, entries: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """To many servers an empty variable or header is not the same as none."""
        for key, value in entries.items():
            if not (optional := isinstance(value, str) and _OPTIONAL.fullmatch(value)):
                yield key, value
            elif self._environ.get(optional[1], "").strip():
                yield key, f"${{{optional[1]}}}"

    def _read(self, reference: re.Match[str], source: Source) -> str:
        name, default = reference.groups()
        if reference[0] == "$${":
            return "${"
        if name is None:
            self._problems.append(source.error("write ${NAME} or ${NAME:-default}, or $${ for the text ${"))
        elif "${" in (default or ""):
            self._problems.append(source.error(f"the default for {name} cannot hold another variable"))
        elif (value := self._environ.get(name, "")).strip():
            self.used.append((source.location, name, value))
            is_url = source.location[:1] == ("upstreams",) and source.location[-1] == "url"
            if is_url and _UP_TO_PATH.fullmatch(reference.string, 0, reference.start()) and _is_word(value):
                advice = "it will be cut from this upstream's results; if it is no secret, write it in the URL"
                self._problems.append(source.warning(f"{name} looks like an ordinary word, but {advice}"))
            return value
        elif default is not None:
            return default
        elif name in self._environ:
            message = f"the environment variable {name} is empty; if that is meant, write ${{{name}:-}}"
            self._problems.append(source.error(message))
        else:
            self._problems.append(source.error(f"the environment variable {name} is not set"))
        return reference[0]
