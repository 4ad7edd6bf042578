"""Storing a long value cut, in its own shape, so that its short parts can still be read and judged."""

from typing import Any, Self

from callgate_gateway.audit.records import CUT

_MAX_DEPTH = 70
_TOP_LEVEL_KEYS = 100
_SHORT_CHARS = 200  # This much of a top-level value is kept even when an earlier one has used up the room,
_OVERDRAFT_CHARS = 3000  # until this much more is used,
_TINY_CHARS = 40  # and then only values this short.
MARGIN_CHARS = 1024


class Head(str):
    """The start of a long text, with a margin to drop after redaction: half of a secret would not be recognised."""

    __slots__ = ("length", "margin")
    length: int
    margin: int

    def __new__(cls, text: str, length: int, margin: int) -> Self:
        head = super().__new__(cls, text)
        head.length, head.margin = length, margin
        return head

    def finished(self) -> str:
        return f"{self[: max(0, len(self) - self.margin)]}{CUT}: {self.length:,} characters in all]"


def cut(value: Any, max_chars: int, margin: int) -> Any:
    """The work, and the size of the answer, are bounded by `max_chars`, however long the value is."""
    return _Cutter(max_chars, margin).cut(value, 0)


class _Cutter:
    def __init__(self, room: int, margin: int) -> None:
        self._room = room
        self._overdraft = _OVERDRAFT_CHARS
        self._margin = margin

    def cut(self, value: Any, depth: int) -> Any:
        self._room -= 8
        if isinstance(value, str):
            return self._text(value, self._room if depth == 0 else self._room // 2)
        if not isinstance(value, dict | list):
            self._room -= len(str(value))
            return value
        kept: list[tuple[str, Any]] = []
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            wanted = isinstance(key, str) and depth == 0 and len(kept) < _TOP_LEVEL_KEYS
            if (self._room <= 0 and not wanted) or depth > _MAX_DEPTH:
                kept.append((f"{CUT}]", f"{CUT}: {len(value) - len(kept):,} more]"))
                break
            if self._room <= 0 < self._overdraft:
                self._overdraft += self._room - _SHORT_CHARS
                self._room = _SHORT_CHARS
            kept.append((self._text(key, 0) if isinstance(key, str) else "", self.cut(item, depth + 1)))
        return dict(kept) if isinstance(value, dict) else [item for _, item in kept]

    def _text(self, text: str, room: int) -> str:
        if self._overdraft <= 0 and len(text) > _TINY_CHARS:
            return Head("", len(text), 0)
        read = max(room, _SHORT_CHARS) + self._margin
        self._room -= min(len(text), read)
        return Head(text[:read], len(text), self._margin) if len(text) > read else text
