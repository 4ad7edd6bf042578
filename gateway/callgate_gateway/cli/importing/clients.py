"""Finding the servers in each client's settings, with what the client has switched off."""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonc

from callgate_gateway.cli.output import Failure

MAX_BYTES = 64 << 20

# Clients have the names that `callgate connect` takes.
_BY_FILE = {"claude_desktop_config.json": "claude-desktop", ".mcp.json": "claude-code", ".claude.json": "claude-code"}
_BY_FOLDER = {".vscode": "vscode", ".cursor": "cursor", ".gemini": "gemini", ".codex": "codex"}
_GEMINI_KEYS = {"httpUrl", "includeTools", "excludeTools", "trust"}


@dataclass
class Entry:
    """One server, as its client has it."""

    name: str
    keys: Any
    file: Path
    client: str | None  # None if the file could be any of several clients'.
    project: Path | None  # Where the client starts it. None for a server that is used in every project.
    disabled: str | None = None  # By what.
    excluded_tools: list[str] = field(default_factory=list)  # By settings outside the entry.
    inputs: dict[str, Any] = field(default_factory=dict)  # VS Code's, by id.


def read_entries(path: Path) -> list[Entry]:
    path = Path(os.path.abspath(path.expanduser()))
    document = _parse(path)
    try:
        entries = list(_entries(path, document))
    except _WrongType as error:
        raise Failure(f"{path}, or a settings file that goes with it: {error}") from None
    if not entries:
        raise Failure(f"{path} has no MCP servers under mcpServers, servers, mcp.servers or mcp_servers")
    return entries


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise Failure(f"{path} is larger than {MAX_BYTES >> 20} MiB")
    try:
        text = content.decode(json.detect_encoding(content))
        is_toml = path.suffix.lower() == ".toml" or re.search(r"(?m)^\[mcp_servers\b", text)
        document = tomllib.loads(text) if is_toml else jsonc.loads(text if text.strip() else "{}")
    except UnicodeDecodeError:
        raise Failure(f"{path} is not in UTF-8 or UTF-16; save it as UTF-8") from None
    except json.JSONDecodeError as error:
        raise Failure(f"{path} is not valid JSON: {error.msg.removesuffix(' at')} {_place(error, text)}") from None
    except (ValueError, RecursionError) as error:
        raise Failure(f"{path} cannot be parsed: {error}") from None
    if not isinstance(document, dict):
        raise Failure(f"{path} should hold an object, as an MCP client's settings do")
    return document


def _place(error: json.JSONDecodeError, text: str) -> str:
    """The parser counts lines once it has dropped the comments, so past one only a key can give the place."""
    before = error.doc[: error.pos]
    if text.startswith(before):
        return f"at line {error.lineno}"
    keys = re.findall(r'"([\w .-]+)"\s*:', before)
    return f"after {', '.join(map(json.dumps, keys[-3:]))}" if keys else "before the first key"


def _entries(path: Path, document: dict[str, Any]) -> Iterator[Entry]:
    client = _client(path, document)
    project = path.parent if path.name == ".mcp.json" else None
    if path.parent.name in _BY_FOLDER and path.parent.parent != Path.home():
        project = path.parent.parent
    # VS Code has them in mcp.json, in a section of settings.json, or in a workspace file's settings.
    sections = (document, _table(document, "mcp"), _table(_table(document, "settings"), "mcp"))
    inputs = {str(each.get("id")): each for section in sections for each in _list(section, "inputs", dict)}
    tables = [_table(document, key) for key in ("mcpServers", "mcp_servers", "mcp.servers")]
    tables += [_table(section, "servers") for section in sections]
    entries = [Entry(name, keys, path, client, project, inputs=inputs) for t in tables for name, keys in t.items()]
    if client == "claude-code":
        for folder, settings in _projects(document).items():
            own = _table(settings, "mcpServers").items()
            entries += [Entry(name, keys, path, client, Path(folder)) for name, keys in own]
        _restrict_as_claude_code(entries, _optional(Path.home() / ".claude.json") if project else document)
    elif client == "gemini":
        _restrict_as_gemini(entries, path, document)
    yield from entries


def _client(path: Path, document: dict[str, Any]) -> str | None:
    if known := _BY_FILE.get(path.name) or _BY_FOLDER.get(path.parent.name):
        return known
    if "mcp_servers" in document:
        return "codex"
    if "projects" in document:
        return "claude-code"
    if "mcpServers" not in document:
        return "vscode"
    used = {key for keys in _table(document, "mcpServers").values() if isinstance(keys, dict) for key in keys}
    is_gemini = path.name == "settings.json" and path.parent.name != ".claude"
    has_gemini_keys = used & _GEMINI_KEYS or document.keys() & {"mcp", "allowMCPServers", "excludeMCPServers"}
    return "gemini" if is_gemini or has_gemini_keys else None


def _restrict_as_claude_code(entries: list[Entry], state: dict[str, Any]) -> None:
    """A gateway serves every project, so a server of the user's that any project has switched off stays off."""
    projects = _projects(state)
    for entry in entries:
        files = [Path.home() / ".claude/settings.json"]
        if entry.project:
            files += [entry.project / ".claude" / name for name in ("settings.json", "settings.local.json")]
        places = {str(file): _optional(file) for file in files} | {".claude.json": state}
        places |= {f"the project {at}": each for at, each in projects.items() if entry.project in (None, Path(at))}
        lists = ["disabledMcpServers", *(["disabledMcpjsonServers"] if entry.file.name == ".mcp.json" else [])]
        server = "mcp__" + re.sub(r"[^A-Za-z0-9_-]", "_", entry.name)
        for place, settings in places.items():
            denied = _list(_table(settings, "permissions"), "deny")
            if any(entry.name in _list(settings, key) for key in lists) or {server, f"{server}__*"} & {*denied}:
                entry.disabled = place
            entry.excluded_tools += _without_prefix(f"{server}__", denied)


def _restrict_as_gemini(entries: list[Entry], path: Path, document: dict[str, Any]) -> None:
    user_folder = Path.home() / ".gemini"
    switches = _optional(user_folder / "mcp-server-enablement.json")
    switches |= _optional(path.with_name("mcp-server-enablement.json"))
    mcp = _table(document, "mcp")
    allowed = _list(mcp, "allowed") + _list(document, "allowMCPServers")
    excluded = _list(mcp, "excluded") + _list(document, "excludeMCPServers")
    tools = _list(_table(document, "tools"), "exclude") + _list(document, "excludeTools")
    for entry in entries:
        name = entry.name.lower().strip()
        if name in map(str.lower, excluded) or (allowed and name not in map(str.lower, allowed)):
            entry.disabled = "the lists of allowed and excluded servers"
        elif _table(switches, name).get("enabled") is False:
            entry.disabled = "mcp-server-enablement.json"
        # A server's tool goes by its own name, or by that with the server's in front.
        entry.excluded_tools += [tool for tool in tools if re.fullmatch(r"(?!mcp_|.*__)[\w.-]+", tool)]
        for prefix in (f"{entry.name}__", f"mcp_{entry.name}_"):
            entry.excluded_tools += _without_prefix(prefix, tools)


def _without_prefix(prefix: str, names: list[str]) -> list[str]:
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]


def _projects(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    projects = _table(state, "projects")
    return {folder: _table(projects, folder) for folder in projects}


def _optional(path: Path) -> dict[str, Any]:
    return _parse(path) if path.exists() else {}


class _WrongType(Exception):
    pass


def _table(parent: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(value := parent.get(key) or {}, dict):
        raise _WrongType(f'"{key}" should be an object')
    return value


def _list(parent: dict[str, Any], key: str, kind: type = str) -> list[Any]:
    if not isinstance(value := parent.get(key) or [], list) or not all(isinstance(each, kind) for each in value):
        raise _WrongType(f'"{key}" should be a list of {"names" if kind is str else "objects"}')
    return value
