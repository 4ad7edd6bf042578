"""A document's bytes as JSON values.

Documents run to megabytes, too much for the reader of a deployment's own files, which keeps the line of every key.
Here libyaml finds the structure, and scalars are read by the same YAML 1.2 rules.
"""

from contextlib import suppress
from typing import Any

import msgspec
import yaml

from tool_registry.files import MAX_VALUES, plain_scalar

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
MAX_DEPTH = 200


class BadDocument(Exception):
    """Nothing can be imported from it. The text completes "the document ..."."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def parse(content: bytes) -> Any:
    if len(content) > MAX_DOCUMENT_BYTES:
        raise BadDocument(f"is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    with suppress(ValueError, RecursionError):
        return msgspec.json.decode(content)
    try:
        return _Builder(content).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 0
        raise BadDocument(f"is not valid YAML or JSON: {error.problem}", line) from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadDocument(f"is not valid YAML or JSON: {getattr(error, 'reason', error)}") from None


class _Builder:
    def __init__(self, content: bytes) -> None:
        self._next: Any = yaml.CSafeLoader(content).get_event
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._count = 0  # As if each alias were written out.

    def document(self) -> Any:
        self._next()
        if isinstance(self._next(), yaml.StreamEndEvent):
            return None
        value = self._value(self._next(), 0)
        self._next()
        if not isinstance(event := self._next(), yaml.StreamEndEvent):
            raise _fault("holds more than one YAML document", event)
        return value

    def _value(self, event: Any, depth: int) -> Any:
        kind, before = type(event), self._count
        self._count += 1
        if depth > MAX_DEPTH or before > MAX_VALUES:
            raise _fault(f"is over {MAX_DEPTH} levels deep, or holds more than {MAX_VALUES:,} values", event)
        if kind is yaml.ScalarEvent:
            is_text = event.style or event.tag in ("!", "tag:yaml.org,2002:str")
            value = event.value if is_text else plain_scalar(event.value)
        elif kind is yaml.MappingStartEvent:
            value = self._mapping(depth + 1)
        elif kind is yaml.SequenceStartEvent:
            value = []
            while type(item := self._next()) is not yaml.SequenceEndEvent:
                value.append(self._value(item, depth + 1))
        elif event.anchor in self._anchors:
            value, size = self._anchors[event.anchor]
            self._count += size
            return value
        else:
            raise _fault("has an alias that is undefined or contains itself", event)
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _mapping(self, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        while type(key := self._next()) is not yaml.MappingEndEvent:
            if type(key) is not yaml.ScalarEvent:
                raise _fault("has a key that is not text", key)
            value = self._value(self._next(), depth)
            if key.value == "<<" and not key.style:
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise _fault("merges something that is not a mapping", key)
                    merged = part | merged
            elif key.value in own:
                raise _fault(f'repeats the key "{key.value}"', key)
            else:
                own[key.value] = value
        return merged | own if merged else own


def _fault(message: str, event: Any) -> BadDocument:
    return BadDocument(message, event.start_mark.line + 1)
