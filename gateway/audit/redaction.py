"""Taking secrets out of a value before any of it is stored."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from gateway.config.settings import AuditSettings
from gateway.secrets import REDACTED, Scrubber, Secrets, is_secret_name, plain_name
from tool_registry.files import Location
from tool_registry.schemas import Schema

_MAX_DEPTH = 70
_MIN_ECHO_CHARS = 4
_MAX_ECHOES = 100


class Redactor:
    def __init__(self, secrets: Secrets, settings: AuditSettings) -> None:
        self.scrubber = secrets.elsewhere
        self._names = frozenset(map(plain_name, settings.redact_keys))

    def is_secret(self, name: str) -> bool:
        return is_secret_name(name) or (bool(self._names) and plain_name(name) in self._names)


class Redaction:
    """The redaction of one call. What it hid in the arguments, it also hides wherever that is echoed."""

    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self._hidden: list[str] = []
        self._echoes: Scrubber | None = None

    def arguments(self, arguments: dict[str, Any], schema: Schema | None) -> Any:
        cleaned = self.value(arguments, schema)
        if not self._hidden:
            return cleaned
        self._echoes = Scrubber(self._hidden[:_MAX_ECHOES])
        return self._clean(cleaned, 0)

    def value(self, value: Any, schema: Schema | None = None) -> Any:
        for location in schema.secret_locations(value) if schema else ():
            value = self._hide_at(value, location)
        return self._clean(value, 0)

    def text(self, text: str) -> str:
        text = self._redactor.scrubber.text(text)
        return self._echoes.text(text) if self._echoes else text

    def _clean(self, value: Any, depth: int) -> Any:
        if isinstance(value, str):
            return self._clean_text(value, depth)
        if depth > _MAX_DEPTH and isinstance(value, dict | list):
            return "…"
        if isinstance(value, dict):
            secret = self._redactor.is_secret
            return {
                self.text(key): self._hide(item) if secret(key) else self._clean(item, depth + 1)
                for key, item in value.items()
            }
        return [self._clean(item, depth + 1) for item in value] if isinstance(value, list) else value

    def _clean_text(self, text: str, depth: int) -> str:
        # MCP results, and arguments that a model encoded twice, hold JSON inside a string.
        if text.lstrip()[:1] in ("{", "["):
            with suppress(ValueError, RecursionError):
                inner = msgspec.json.decode(text)
                cleaned = self._clean(inner, depth + 1)
                return text if cleaned == inner else msgspec.json.encode(cleaned).decode()
        return self.text(text)

    def _hide(self, value: Any) -> Any:
        if value is None or isinstance(value, bool):
            return value
        self._hidden += [text for text in _scalars(value) if len(text) >= _MIN_ECHO_CHARS and text != REDACTED]
        return REDACTED

    def _hide_at(self, value: Any, location: Location) -> Any:
        if not location or not isinstance(value, dict | list):
            return self._hide(value)
        copy: Any = value.copy()
        copy[location[0]] = self._hide_at(copy[location[0]], location[1:])
        return copy


def _scalars(value: Any) -> Iterable[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
        elif item is not None and not isinstance(item, bool):
            yield str(item)
