"""Copying the example deployment, with keys of its own."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from callgate_gateway.auth.identity import hash_key, new_key
from callgate_gateway.cli.starter import schema_comment, starter_files, write_files
from callgate_gateway.config.folders import is_data, walk

AGENT = "analyst"
OPERATOR = "admin"
SUITE = "suite.yaml"

_CHECKOUT = Path(__file__).parents[4]
_DEFINITIONS = "tool_registry/definitions"
# A wheel carries the checkout's top-level files here. An editable install reads them where they are.
_PACKED = Path(__file__).with_name("deployment")


@dataclass(frozen=True)
class Keys:
    agent: str
    operator: str


def write_example(config: Path, sales_url: str | None = None) -> Keys:
    """Writes `config`, with tools/, policies/, schemas/ and a suite. Raises FileExistsError if a folder is in use."""
    top = _PACKED if _PACKED.is_dir() else _CHECKOUT
    folders = {config.parent / "tools": top / _DEFINITIONS, config.parent / "policies": top / "policies"}
    files = starter_files(config)
    if not os.path.lexists(suite := config.parent / SUITE):
        files[suite] = Path(__file__).with_name(SUITE).read_text("utf-8")
    keys = Keys(new_key(), new_key())
    settings = (top / "callgate.yaml").read_text("utf-8").replace(f"tools: {_DEFINITIONS}", "tools: tools")
    for variable, key in (("ANALYST_KEY", keys.agent), ("ADMIN_KEY", keys.operator)):
        settings = settings.replace(f'key: "${{{variable}}}"', f'key_sha256: "{hash_key(key)}"')
    if sales_url:  # In the file, since a reload reads variables from the real environment.
        settings = re.sub(r"\$\{SALES_URL.*?\}", sales_url, settings)
    files[config] = schema_comment(config, config, "settings") + settings
    for (target, source), kind in zip(folders.items(), ("tools", "policy"), strict=True):
        for path in filter(is_data, walk(source)):
            copy = target / path.relative_to(source)
            files[copy] = schema_comment(config, copy, kind) + path.read_text("utf-8")
    write_files(files)
    return keys
