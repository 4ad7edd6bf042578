"""Writing CEL and YAML around text that agents chose, so that it stays text."""

import io
import json
import re
from textwrap import indent
from typing import Any

from ruamel.yaml import YAML

_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package|namespace|return|var|void"
    "|while"
)


def cel_literal(value: str | bool) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return '"' + _printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def cel_argument(name: str) -> tuple[str, str]:
    """CEL for an argument's value, and for whether it was given."""
    if name.isascii() and name.isidentifier() and not _RESERVED.fullmatch(name):
        return f"args.{name}", f"has(args.{name})"
    return f"args[{cel_literal(name)}]", f"({cel_literal(name)} in args)"


def comment(text: str) -> str:
    return f"# {_printable(text)}".rstrip()


def list_item(entry: dict[str, Any], *remarks: str) -> str:
    """One entry of a file's `rules` or `limits`, under its comments."""
    yaml, written = YAML(typ="safe", pure=True), io.StringIO()
    yaml.width, yaml.default_flow_style = 1 << 30, None
    yaml.allow_unicode = json.dumps(entry, ensure_ascii=False).isprintable()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    yaml.dump([entry], written)
    return indent("".join(f"{comment(remark)}\n" for remark in remarks) + written.getvalue(), "  ")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else _escape(ord(char)) for char in text)


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
