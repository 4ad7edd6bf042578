"""Copying the example deployment, with keys of its own."""

import errno
import json
import os
from dataclasses import dataclass
from pathlib import Path

from callgate_gateway.auth.identity import hash_key, new_key
from callgate_gateway.config.file_schemas import MODELS, file_schema
from callgate_gateway.config.folders import is_data, walk

AGENT = "analyst"
OPERATOR = "admin"

_CHECKOUT = Path(__file__).parents[4]
_DEFINITIONS = "tool_registry/definitions"
# A wheel carries the checkout's top-level files here. An editable install reads them where they are.
_PACKED = Path(__file__).with_name("deployment")


@dataclass(frozen=True)
class Keys:
    agent: str
    operator: str


def write_example(config: Path) -> Keys:
    """Writes `config`, with tools/, policies/ and schemas/. Raises FileExistsError first if any is in use."""
    top = _PACKED if _PACKED.is_dir() else _CHECKOUT
    folders = {config.parent / "tools": top / _DEFINITIONS, config.parent / "policies": top / "policies"}
    schemas = {kind: config.parent / "schemas" / f"callgate-{kind}.json" for kind in MODELS}
    for path in (config, *folders, *schemas.values()):
        empty_folder = path in folders and path.is_dir() and not any(path.iterdir())
        if os.path.lexists(path) and not empty_folder:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))

    keys = Keys(new_key(), new_key())
    settings = (top / "callgate.yaml").read_text("utf-8").replace(f"tools: {_DEFINITIONS}", "tools: tools")
    for variable, key in (("ANALYST_KEY", keys.agent), ("ADMIN_KEY", keys.operator)):
        settings = settings.replace(f'key: "${{{variable}}}"', f'key_sha256: "{hash_key(key)}"')
    for kind, path in schemas.items():
        _create(path, json.dumps(file_schema(kind), indent=2).encode() + b"\n")
    _create_yaml(config, settings.encode(), schemas["settings"])
    for (target, source), kind in zip(folders.items(), ("tools", "policy"), strict=True):
        for path in filter(is_data, walk(source)):
            _create_yaml(target / path.relative_to(source), path.read_bytes(), schemas[kind])
    return keys


def _create_yaml(path: Path, content: bytes, schema: Path) -> None:
    """The first line tells an editor where the file's schema is."""
    _create(path, f"# yaml-language-server: $schema={os.path.relpath(schema, path.parent)}\n".encode() + content)


def _create(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb") as file:
        file.write(content)
