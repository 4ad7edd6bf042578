"""Copying the example deployment, with keys of its own."""

import errno
import os
from dataclasses import dataclass
from pathlib import Path

from gateway.identity import hash_key, new_key
from tool_registry.files import find_files

AGENT = "analyst"
OPERATOR = "admin"

_INSTALLED = Path(__file__).parents[2]
_DEFINITIONS = "tool_registry/definitions"
# A wheel carries the checkout's top-level files here. An editable install reads them where they are.
_PACKED = Path(__file__).with_name("deployment")


@dataclass(frozen=True)
class Keys:
    agent: str
    operator: str


def write_example(config: Path) -> Keys:
    """Writes `config`, with tools/ and policies/ beside it. Raises FileExistsError first if any is in use."""
    top = _PACKED if _PACKED.is_dir() else _INSTALLED
    folders = {config.parent / "tools": _INSTALLED / _DEFINITIONS, config.parent / "policies": top / "policies"}
    for path in (config, *folders):
        empty_folder = path in folders and path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not empty_folder:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))

    keys = Keys(new_key(), new_key())
    settings = (top / "callgate.yaml").read_text("utf-8").replace(f"tools: {_DEFINITIONS}", "tools: tools")
    for variable, key in (("ANALYST_KEY", keys.agent), ("ADMIN_KEY", keys.operator)):
        settings = settings.replace(f'key: "${{{variable}}}"', f'key_sha256: "{hash_key(key)}"')
    _create(config, settings.encode())
    for target, source in folders.items():
        for path in find_files(source):
            _create(target / path.relative_to(source), path.read_bytes())
    return keys


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
