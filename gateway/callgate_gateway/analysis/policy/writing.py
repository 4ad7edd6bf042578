"""Writing CEL and YAML around text that agents chose, so that it stays text."""

import re
from textwrap import indent
from typing import Any

from callgate_registry.yaml_text import write_yaml

_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package|namespace|return|var|void"
    "|while"
)


def cel_literal(value: str | bool) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return '"' + _printable(value.replace("\\", "\\\\").replace('"', '\\"').replace("${", "\\x24{")) + '"'


def cel_argument(name: str) -> tuple[str, str]:
    """CEL for an argument's value, and for whether it was given."""
    if name.isascii() and name.isidentifier() and not _RESERVED.fullmatch(name):
        return f"args.{name}", f"has(args.{name})"
    return f"args[{cel_literal(name)}]", f"({cel_literal(name)} in args)"


def comment(text: str) -> str:
    return f"# {_printable(text)}".rstrip()


def list_item(entry: dict[str, Any], *remarks: str) -> str:
    """One entry of a file's `rules` or `limits`, under its comments."""
    return indent("".join(f"{comment(remark)}\n" for remark in remarks) + write_yaml([entry]), "  ")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else _escape(ord(char)) for char in text)


def _escape(code: int) -> str:
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
