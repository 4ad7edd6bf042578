"""A server as an entry of `upstreams`, with its secrets moved to variables."""

import re
from collections.abc import Collection, Container, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from callgate_gateway.cli.importing.servers import Reference, Server, Value, outline, variable_name
from callgate_gateway.config.environment import Expander
from callgate_gateway.config.secrets import in_command
from callgate_gateway.core.secret_names import is_secret_name, is_words, looks_random
from callgate_registry.files import Problem, Source

# It rewrites one file whole, so two of its processes would lose each other's writes.
_ONE_PROCESS = re.compile(r"server-memory\b|\bmcp/memory\b")
_URL_WITH_EXTRAS = re.compile(r"://[^\s/]*@|://\S*[?#;]")
# An assignment, JSON, a header in one word, or a login as in `user:password@host` and `scott/tiger@db`.
_CARRIES_VALUES = re.compile(r"""(^|\s|^-e|^--env=)[A-Z][A-Z0-9_]+=|\{\s*["']|^--header=|^[\w.-]+[:/][^\s/@]+@""")
# Letters with a digit or a symbol, and none of the separators that packages, files and hosts have.
_LIKE_A_PASSWORD = re.compile(r"(?!python\d)(-p)?(?=.*[A-Za-z])((?=.*\d)[^\W_]{6,}|(?!-)(?=.*[!#%&^+])[^\s/]{6,})")
_MAY_PRECEDE_SECRET = ("-p", "-P", "-k", "--key")  # Or a port, a package or a file.
_SWITCH = re.compile(r"(?i)true|false|yes|no|on|off|debug|info|warn(ing)?|error|\d{1,3}")
_JOINS_VARIABLES = re.compile(r"(?i)(bearer|basic|token) |\W*")


def numbered(name: str, separator: str) -> Iterator[str]:
    yield name
    yield from (f"{name}{separator}{number}" for number in count(2))


def unused(name: str, separator: str, taken: Container[str]) -> str:
    return next(each for each in numbered(name, separator) if each not in taken)


class Draft:
    """`settings` go in callgate.yaml, and `variables` in the environment file."""

    def __init__(
        self, name: str, server: Server, folder: Path, taken: Collection[str], free_to_set: Container[str]
    ) -> None:
        """`taken` are the variables' names in use. `free_to_set` are those that only this default would be given to."""
        self._name, self._taken, self._free_to_set = name, taken, free_to_set
        self.variables: dict[str, str] = {}
        self.notes = list(dict.fromkeys(server.notes))
        mcp: dict[str, Any] = {}
        if server.command:
            mcp["command"] = self._command(server.command)
        if server.url:
            mcp["url"] = self._text(server.url, "url", private=_may_hold_secret(outline(server.url)))
        if server.env:
            mcp["env"] = {key: self._text(value, key, private=True) for key, value in server.env.items()}
        if server.cwd and server.cwd != [str(folder)]:
            mcp["cwd"] = self._text(server.cwd, "cwd", private=False)
        if server.startup_timeout:
            mcp["startup_timeout"] = _duration(server.startup_timeout)
        settings = {
            "mcp": mcp,
            "headers": {key: self._text(value, key, private=True) for key, value in server.headers.items()} or None,
            "repeat_prefix": False,
            "include_tools": server.include_tools,
            "exclude_tools": server.exclude_tools or None,
            "timeout": server.timeout and _duration(server.timeout),
            "session": "shared" if _ONE_PROCESS.search(" ".join(map(outline, server.command))) else None,
        }
        self.settings = {key: value for key, value in settings.items() if value is not None}

    def _command(self, command: list[Value]) -> list[str]:
        words = [outline(word) for word in command]
        secrets = [secret.value for secret in in_command(words) if secret.sure and len(secret.value) > 1]
        written = []
        for index, (word, before) in enumerate(zip(words, ["", *words], strict=False)):
            # What `docker -e` and `mcp-remote --header` are given is an environment value or a header too.
            passed_on = before in ("-e", "--env", "-H", "--header") and re.search("[=:]", word)
            suspect = index and (_CARRIES_VALUES.search(word) or _LIKE_A_PASSWORD.fullmatch(word))
            private = passed_on or suspect or _may_hold_secret(word) or any(secret in word for secret in secrets)
            named = before.startswith("-") and is_secret_name(before)
            named = named or (before in _MAY_PRECEDE_SECRET and word.isalpha())
            written.append(self._text(command[index], f"arg_{index}", private=bool(private or named)))
        return written

    def _text(self, value: Value, label: str, *, private: bool) -> str:
        """The value as callgate.yaml spells it."""
        pieces = []
        for part in value:
            if isinstance(part, Reference):
                pieces.append(self._reference(part, label, private=private))
            elif len(value) == 1:
                literal = part.replace("${", "$${")
                keep = not part.strip() or (not private and expanded(literal, {}) == (part, []))
                pieces.append(literal if keep else self._variable(label, part))
            elif "$" in part or (private and not _JOINS_VARIABLES.fullmatch(part)):
                pieces.append(self._variable(f"{label}_part", part))
            else:
                pieces.append(part)
        return "".join(pieces)

    def _reference(self, reference: Reference, label: str, *, private: bool) -> str:
        name, default = reference.name, reference.default
        if reference.omit_if_unset and not default:
            return f"${{{name}?}}"
        if default is None:
            return f"${{{name}}}"
        is_secret = (private and not _SWITCH.fullmatch(default)) or is_secret_name(name) or _may_hold_secret(default)
        if not default.strip() or not (is_secret or re.search("[{}]", default)):
            return f"${{{name}:-{default}}}"
        if name in self._free_to_set:
            self.variables[name] = default  # The process's environment wins over the file, as over a default.
            return f"${{{name}}}"
        self.notes.append(f"{name} has other uses, and its default may be a secret, so the default is always used")
        return self._variable(label, default)

    def _variable(self, label: str, value: str) -> str:
        name = unused(variable_name(self._name, label), "_", {*self._taken, *self.variables})
        self.variables[name] = value
        return f"${{{name}}}"


def expanded(upstream: Any, environ: Mapping[str, str]) -> tuple[Any, list[Problem]]:
    """An upstream's entry, or one text of it, as the gateway would read it."""
    problems: list[Problem] = []
    document = Expander(environ, problems).expand({"upstreams": {"one": upstream}}, Source(""))
    return document["upstreams"]["one"], problems


def _may_hold_secret(text: str) -> bool:
    """Errs towards yes, which costs only some readability."""
    tokens = re.split(r"[^\w+-]+", text)
    if _URL_WITH_EXTRAS.search(text) or any(secret.sure for secret in in_command([text])):
        return True
    steps = re.findall(r"/([\w-]{8,})", text.partition("://")[2])
    return any(map(looks_random, tokens)) or not all(map(is_words, steps))


def _duration(seconds: float) -> str:
    return f"{seconds:.3f}".rstrip("0").rstrip(".") + "s"
