"""How much of a client's own context a legacy server is offered."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from callgate_gateway.config.deployment import Deployment
from callgate_gateway.config.env_file import env_file
from callgate_gateway.config.settings import McpSettings, UpstreamSettings
from callgate_gateway.config.state_location import state_folder

_MAX_PATH_CHARS = 1024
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
    "Set `roots: true` to pass them."
)


class Context(NamedTuple):
    questions: bool  # Elicitation and sampling.
    roots: bool
    guard_folders: bool = False  # Roots are still withheld if the running server shows that it has folders.
    left_out: str | None = None  # For the operator.
    off_limits: tuple[Path, ...] = ()  # No root of a filesystem server may hold one of these, or lie in one.

    def safe_root(self, uri: str) -> str | None:
        """The root as it was checked, so that the server cannot read it otherwise. None if it is off limits."""
        written = unquote(uri.removeprefix("file://"))
        if not uri.startswith("file:///") or "\0" in written or len(written) > _MAX_PATH_CHARS:
            return None
        root = Path(os.path.realpath(written))
        if any(root.is_relative_to(path) or path.is_relative_to(root) for path in self.off_limits):
            return None
        return root.as_uri()


def gateway_files(deployment: Deployment) -> list[Path]:
    """Whoever can read or write these has the gateway's keys, or its policy."""
    settings, folder = deployment.settings, deployment.folder
    state = state_folder(deployment.path, settings.state_dir)
    files = [deployment.path, env_file(deployment.path)]
    return [*files, state, folder / settings.tools, folder / settings.policies, Path("/proc")]


def context_for(settings: UpstreamSettings, folder: Path, own_files: Sequence[Path] = ()) -> Context:
    assert settings.mcp
    if settings.session == "shared":
        return Context(questions=False, roots=False, left_out=_SHARED)
    if settings.roots is not None:
        return Context(questions=True, roots=settings.roots, left_out=None if settings.roots else _TURNED_OFF)
    if _names_a_folder(settings.mcp, folder / os.path.expanduser(settings.mcp.cwd or "")):
        return Context(questions=True, roots=False, left_out=HAS_FOLDERS)
    # A file that is a link is guarded at both ends.
    ends = (end for path in own_files for end in (path.parent.resolve() / path.name, Path(os.path.realpath(path))))
    return Context(questions=True, roots=True, guard_folders=True, off_limits=tuple(ends))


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
