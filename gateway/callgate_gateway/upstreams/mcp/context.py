"""How much of a client's own context a legacy server is offered."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from callgate_gateway.config.settings import McpSettings, UpstreamSettings

_SEPARATORS = re.compile(r"""[\s=,:;'"]+""")
_URL = re.compile(r"\b(?!file:)[a-z][a-z0-9+.-]*://\S*")
_WRITTEN_AS_PATH = re.compile(r"/|~|\.\.?(/|$)")
# These say where a runtime keeps its own things, and not what the server may touch.
_RUNTIME_VARIABLE = re.compile(r"(|PYTHON|NODE_|LD_LIBRARY_)PATH|(\w+_)?HOME|TMPDIR|VIRTUAL_ENV|(XDG|UV|NPM)_.*", re.I)

_SHARED = (
    "Roots, elicitation and sampling are not passed to it, and so it may list fewer tools: under `session: shared`, "
    "one agent's client could be asked on behalf of another."
)
_TURNED_OFF = "Clients' roots are not passed to it, because of `roots: false`."
HAS_FOLDERS = (
    "Clients' roots are not passed to it: it was given folders, and an agent could replace those with its own. "
    "Set `roots: true` to pass them, or `roots: false` to confirm this."
)


class Context(NamedTuple):
    questions: bool  # Elicitation and sampling.
    roots: bool
    guard_folders: bool = False  # Roots are still withheld if the running server shows that it has folders.
    left_out: str | None = None  # For the operator.


def context_for(settings: UpstreamSettings, folder: Path) -> Context:
    assert settings.mcp
    if settings.session == "shared":
        return Context(questions=False, roots=False, left_out=_SHARED)
    if settings.roots is not None:
        return Context(questions=True, roots=settings.roots, left_out=None if settings.roots else _TURNED_OFF)
    if _names_a_folder(settings.mcp, folder / os.path.expanduser(settings.mcp.cwd or "")):
        return Context(questions=True, roots=False, left_out=HAS_FOLDERS)
    return Context(questions=True, roots=True, guard_folders=True)


def _names_a_folder(server: McpSettings, cwd: Path) -> bool:
    """A path to nothing counts too: it may be made later, or lie in a container."""
    variables = (value for name, value in server.env.items() if not _RUNTIME_VARIABLE.fullmatch(name))
    for text in (*server.command[1:], *variables):
        if not text or os.path.isfile(cwd / text):
            continue
        for word in filter(None, (text, *_SEPARATORS.split(_URL.sub("", text)))):
            path = cwd / os.path.expanduser(word)
            if os.path.isdir(path) or (_WRITTEN_AS_PATH.match(word) and not os.path.exists(path)):
                return True
    return False
