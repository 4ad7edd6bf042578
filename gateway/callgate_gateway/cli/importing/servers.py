"""One client's entry, in terms that are the same for every client."""

import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from callgate_gateway.cli.importing.clients import Entry
from callgate_gateway.config.env_file import read_variables
from callgate_registry.files import Problem

T = TypeVar("T")
Scalar = str | int | float | bool

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_PLACEHOLDER = re.compile(rf"\$\{{([^{{}}]*)\}}|\$({_NAME})")
_TRANSPORTS = ("stdio", "local", "http", "sse", "streamablehttp")


class Skipped(Exception):
    """Why a server is left out."""


class Unwanted(Skipped):
    """It is left out on purpose, and not for a fault."""


class Reference(NamedTuple):
    """A variable that the gateway is to read."""

    name: str
    default: str | None = None
    omit_if_unset: bool = False  # Its whole entry in `env` or `headers` is then left out.


Value = list[str | Reference]


@dataclass
class Server:
    command: list[Value] = field(default_factory=list)
    env: dict[str, Value] = field(default_factory=dict)
    cwd: Value = field(default_factory=list)
    url: Value = field(default_factory=list)
    headers: dict[str, Value] = field(default_factory=dict)
    timeout: float | None = None
    startup_timeout: float | None = None
    include_tools: list[str] | None = None
    exclude_tools: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def references(self) -> list[Reference]:
        values = (*self.command, *self.env.values(), self.cwd, self.url, *self.headers.values())
        return [part for value in values for part in value if isinstance(part, Reference)]


def outline(value: Value) -> str:
    """The text, with a digit in place of each variable, since one fits any part of a URL."""
    return "".join(part if isinstance(part, str) else "1" for part in value)


def variable_name(*words: str) -> str:
    return re.sub(r"[^A-Z0-9]+", "_", "_".join(("MCP", *words)).upper()).rstrip("_")


def read_server(entry: Entry) -> Server:
    """Raises Skipped."""
    if not isinstance(entry.keys, dict):
        raise Skipped("its entry is not an object")
    return _Reader(entry).read()


class _Reader:
    """Takes each key that it understands, so that those which remain can be named."""

    def __init__(self, entry: Entry) -> None:
        self._entry = entry
        self._keys = dict(entry.keys)
        self._server = Server()
        self._workspace = entry.project or Path.cwd()
        self._own_env: dict[str, Scalar | None] = {}

    def read(self) -> Server:
        entry, server = self._entry, self._server
        if self._take("disabled", bool) or self._take("enabled", bool) is False:
            raise Unwanted("it is disabled")
        if entry.disabled:
            raise Unwanted(f"it is disabled in {entry.disabled}")
        transport = self._take("type", str) or self._take("transport", str)
        if transport and re.sub("[_-]", "", transport.lower()) not in _TRANSPORTS:
            raise Skipped(f'the transport "{transport}" is not supported')
        if self._keys.get("command") and transport in (None, "stdio", "local"):
            self._read_command()
        elif url := self._take("httpUrl", str) or self._take("url", str) or self._take("serverUrl", str):
            self._read_url(url)
        else:
            raise Skipped(
                f"it has no url, which {transport} needs" if self._keys.get("command") else "it has no command or url"
            )
        self._read_tools()
        self._read_timeouts()
        if left := [key for key, value in self._keys.items() if value not in (None, [], {}, "")]:
            server.notes.append(f"not carried over: {', '.join(left)}")
        return server

    def _take(self, key: str, kind: type[T]) -> T | None:
        try:
            return None if (value := self._keys.pop(key, None)) is None else msgspec.convert(value, kind)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise Skipped(f'"{key}" is malformed: {error}') from None

    def _read_command(self) -> None:
        server = self._server
        if self._entry.project and not self._entry.project.is_dir():
            raise Skipped(f"its project's folder, {self._entry.project}, does not exist")
        self._own_env = self._take("env", dict[str, Scalar | None]) or {}
        words = [self._take("command", str) or "", *(self._take("args", list[Scalar]) or ())]
        words[0] = os.path.expanduser(program := str(words[0]))
        first = program.split(" ")[0]
        # Cursor takes a whole command line.
        if " " in program and (os.path.isfile(first) or not re.search(r"[/\\$]", first)):
            words[:1] = self._split(program)
        server.command = [self._value(word, in_command=True) for word in words]
        if file := self._take("envFile", str):
            server.env |= self._env_file(file)
        for each in self._take("env_vars", list[str | dict[str, str]]) or ():
            name = each if isinstance(each, str) else each.get("name", "")
            server.env[name] = [Reference(name, "", omit_if_unset=True)]
        for name, value in self._own_env.items():
            if value is None:
                server.env.pop(name, None)
            else:
                server.env[name] = self._value(value)
        self._read_cwd()

    @staticmethod
    def _split(line: str) -> list[str]:
        try:
            return shlex.split(line)
        except ValueError as error:
            raise Skipped(f'"command" is malformed: {error}') from None

    def _env_file(self, written: str) -> dict[str, Value]:
        path = self._workspace / os.path.expanduser(outline(self._value(written)))
        problems: list[Problem] = []
        variables = read_variables(path, problems)
        if problems:
            raise Skipped(f"its envFile, in {path.parent}, is faulty: {problems[0]}")
        self._server.notes.append(f"the values in {path} were copied, so later edits there have no effect")
        return {name: [value] for name, value in variables.items()}

    def _read_cwd(self) -> None:
        """The gateway would start the command in the deployment's folder, where a relative path means another file."""
        server, project = self._server, self._entry.project
        if written := self._take("cwd", str):
            first, *rest = self._value(written) or [""]
            if isinstance(first, str):
                first = os.path.join(self._workspace, os.path.expanduser(first))
            server.cwd = [first if rest or isinstance(first, Reference) else os.path.normpath(first), *rest]
        elif project:
            server.cwd = [str(project)]
        else:
            words = [outline(value).rpartition("=")[2] for value in (*server.command, *server.env.values())]
            words = [word for word in words[0 if "/" in words[0] else 1 :] if word and not os.path.isabs(word)]
            folders = (Path.cwd(), self._entry.file.parent)
            holding = [folder for folder in folders if any(os.path.exists(folder / word) for word in words)]
            if holding or any(word.startswith(("./", "../")) for word in words):
                server.cwd = [str(folder := (holding or folders)[0])]
                server.notes.append(f"its relative paths are taken to start at {folder}; mcp.cwd changes that")

    def _read_url(self, url: str) -> None:
        server = self._server
        server.url = self._value(url.strip())
        for key in ("headers", "http_headers"):
            server.headers |= {k: self._value(v) for k, v in (self._take(key, dict[str, Scalar]) or {}).items()}
        for header, name in (self._take("env_http_headers", dict[str, str]) or {}).items():
            server.headers[header] = [Reference(name, outline(server.headers.get(header, [])), omit_if_unset=True)]
        if token := self._take("bearer_token_env_var", str):
            server.headers["Authorization"] = ["Bearer ", Reference(token)]

    def _read_tools(self) -> None:
        server = self._server
        for key in ("includeTools", "enabled_tools", "tools"):
            # Codex's `tools` is a table of other settings; Copilot's is a list of those to include.
            if not isinstance(self._keys.get(key), dict) and (names := self._take(key, list[str])) is not None:
                server.include_tools = [name.partition("(")[0] for name in names]  # Gemini allows `name(arguments)`.
        for key in ("excludeTools", "disabled_tools", "disabledTools"):
            server.exclude_tools += self._take(key, list[str]) or ()
        server.exclude_tools = list(dict.fromkeys(server.exclude_tools + self._entry.excluded_tools))

    def _read_timeouts(self) -> None:
        server = self._server
        server.timeout = self._take("tool_timeout_sec", float)
        server.startup_timeout = self._take("startup_timeout_sec", float)
        if milliseconds := self._take("startup_timeout_ms", float):
            server.startup_timeout = server.startup_timeout or milliseconds / 1000
        # A small number was meant as seconds, by another client or by mistake. It stays, and is named.
        if isinstance(milliseconds := self._keys.get("timeout"), int | float) and milliseconds >= 1000:
            server.timeout = self._keys.pop("timeout") / 1000

    def _value(self, written: Scalar, *, in_command: bool = False) -> Value:
        text = written if isinstance(written, str) else msgspec.json.encode(written).decode()
        if re.search("[\0\ud800-\udfff]", text):
            raise Skipped("a value holds a null, or half of a character")
        value: Value = []
        for part in self._parts(text, in_command):
            if value and isinstance(part, str) and isinstance(value[-1], str):
                value[-1] += part
            elif part:
                value.append(part)
        return value

    def _parts(self, text: str, in_command: bool) -> Iterator[str | Reference]:
        position = 0
        for found in _PLACEHOLDER.finditer(text):
            if (meaning := self._meaning(found, in_command)) is not None:
                yield from (text[position : found.start()], meaning)
                position = found.end()
            elif found[0] == text and text.isupper() and not in_command:
                self._server.notes.append("a value that looks like a variable is kept as text, as the client has it")
        yield text[position:]

    def _meaning(self, found: re.Match[str], in_command: bool) -> str | Reference | None:
        """None for what this client would pass on as it is."""
        client, (braced, bare) = self._entry.client, found.groups()
        if client in ("claude-desktop", "codex"):
            return None
        if bare:
            # Gemini leaves one that is not set as it is, which is how a password such as `pa$$word` survives.
            is_variable = bare in os.environ or (
                bare.isupper() and re.search(r"(^|[\s:=/@])$", found.string[: found.start()])
            )
            return Reference(bare) if client == "gemini" and is_variable else None
        if client in ("vscode", "cursor", None) and (meaning := self._editor_variable(braced)) is not None:
            return meaning
        if client == "vscode" or not (variable := re.fullmatch(rf"(?s)({_NAME})(?::-(.*))?", braced)):
            return None
        name, default = variable.groups()
        if in_command and default is None and name in self._own_env and name not in os.environ:
            return None if found[0] not in str(self._own_env[name]) else Reference(name)  # mcp-remote fills it in.
        if name == "CLAUDE_PROJECT_DIR" and self._entry.project:
            return str(self._entry.project)
        return Reference(name, default)

    def _editor_variable(self, variable: str) -> str | Reference | None:
        kind, _, name = variable.partition(":")
        if kind == "env" and re.fullmatch(_NAME, name):
            return Reference(name, "")
        if kind == "input":
            default = self._entry.inputs.get(name, {}).get("default")
            return Reference(variable_name("input", name), str(default) if default else None)
        if kind in ("command", "config", "file", "workspaceFolder") and variable != "workspaceFolder":
            raise Skipped(f"only the editor knows the value of ${{{variable}}}")
        if variable.startswith("workspace") and not self._entry.project:
            self._server.notes.append(f"the workspace is taken to be {self._workspace}")
        return {
            **dict.fromkeys(("workspaceFolder", "workspaceRoot", "cwd"), str(self._workspace)),
            **dict.fromkeys(("pathSeparator", "/"), os.sep),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": str(Path.home()),
        }.get(variable)
