"""Adding entries to callgate.yaml as text, so that its comments and layout stay."""

import json
import sys
from typing import Any

import yaml

from callgate_gateway.cli.output import Failure
from callgate_registry.files import Problem, parse_documents


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    """Quotes round whatever some version of YAML might not take for text."""
    is_word = text[:1].isalpha() and text.isascii() and text.isprintable() and "$" not in text
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, None if is_word else '"')


def _list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    on_one_line = not any(isinstance(item, dict) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, on_one_line)


_Dumper.add_representer(str, _text)
_Dumper.add_representer(list, _list)


def to_yaml(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def read_settings(text: str, name: str) -> dict[str, Any]:
    """As written, with no variable read."""
    problems: list[Problem] = []
    documents = [document for document, _ in parse_documents(text.encode(), name, problems)] or [{}]
    if errors := [problem for problem in problems if not problem.warning]:
        raise Failure(f"nothing was imported; fix this first: {errors[0]}")
    if len(documents) > 1 or not isinstance(documents[0], dict):
        raise Failure(f"nothing was imported, since {name} is not one mapping of settings")
    return documents[0]


def with_entries(text: str, name: str, section: str, entries: dict[str, Any]) -> str:
    """The result is read back, and must be the same settings with only these entries more."""
    before = read_settings(text, name)
    body = text.removeprefix("\ufeff")
    try:
        edited = text.removesuffix(body) + _insert(body, section, entries)
        if read_settings(edited, name) == {**before, section: {**(before.get(section) or {}), **entries}}:
            return edited
    except (Failure, yaml.YAMLError, TypeError):
        pass
    raise Failure(f"nothing was imported: write `{section}` in {name} as a plain mapping, with one entry to a line")


def _insert(text: str, section: str, entries: dict[str, Any]) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    root = yaml.compose(text, yaml.SafeLoader)
    root = root if isinstance(root, yaml.MappingNode) else None
    key, node = next(((key, node) for key, node in (root.value if root else ()) if key.value == section), (None, None))
    if isinstance(node, yaml.MappingNode) and node.flow_style and (node.value or (root and root.flow_style)):
        return _into_braces(text, node, entries)
    if root and root.flow_style:
        return _into_braces(text, root, {section: entries})
    margin = root.value[0][0].start_mark.column if root else 0
    if key is None or node is None:
        end, indent = root.end_mark.index if root else len(text), margin
        block = ("\n" if text.strip() else "") + to_yaml({section: entries})
    elif isinstance(node, yaml.MappingNode) and node.value:
        end, indent, block = _end_of_block(text, node, margin), node.value[0][0].start_mark.column, to_yaml(entries)
    else:  # Nothing, `null` or `{}`, which the block replaces.
        text = text[: node.start_mark.index].rstrip(" ") + text[node.end_mark.index :]
        end, indent, block = text.find("\n", key.end_mark.index) + 1 or len(text), margin + 2, to_yaml(entries)
    head = text[:end] + (newline if end and text[end - 1] != "\n" else "")
    return head + "".join((" " * indent + line).rstrip(" ") + newline for line in block.splitlines()) + text[end:]


def _into_braces(text: str, node: yaml.MappingNode, entries: dict[str, Any]) -> str:
    start = text.index("{", node.start_mark.index) + 1
    return text[:start] + json.dumps(entries, ensure_ascii=False)[1:-1] + (", " if node.value else "") + text[start:]


def _end_of_block(text: str, node: yaml.Node, margin: int) -> int:
    """Before the blank lines and unindented comments that lead to the next key."""
    lines = text[: node.end_mark.index].splitlines(keepends=True)
    while not lines[-1].strip() or "#" in lines[-1][: margin + 1]:
        lines.pop()
    return sum(map(len, lines))
