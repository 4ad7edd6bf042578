"""Storing a long value cut, in its own shape, so that its short parts can still be read and judged."""

from collections.abc import Callable
from typing import Any

from gateway.audit.records import CUT

_MAX_DEPTH = 70
_SHORT_CHARS = 200  # This much of a value is kept even when an earlier one has used up the room.
_TOP_LEVEL_KEYS = 100
# Text is cleaned with this much beyond the cut, which is then dropped: half of a secret would not be recognised.
_MARGIN_CHARS = 1024


def cut(value: Any, max_chars: int, clean: Callable[[str], str]) -> Any:
    """The work is bounded by `max_chars`, however long the value is."""
    return _Cutter(max_chars, clean).cut(value, 0)


class _Cutter:
    def __init__(self, room: int, clean: Callable[[str], str]) -> None:
        self._room = room
        self._clean = clean

    def cut(self, value: Any, depth: int) -> Any:
        self._room -= 8
        if isinstance(value, str):
            return self._text(value, self._room if depth == 0 else self._room // 2)
        if not isinstance(value, dict | list):
            return value
        kept: list[tuple[str, Any]] = []
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            wanted = isinstance(key, str) and depth == 0 and len(kept) < _TOP_LEVEL_KEYS
            if (self._room <= 0 and not wanted) or depth > _MAX_DEPTH:
                kept.append((f"{CUT}]", f"{CUT}: {len(value) - len(kept):,} more]"))
                break
            kept.append((self._text(key, 0) if isinstance(key, str) else "", self.cut(item, depth + 1)))
        return dict(kept) if isinstance(value, dict) else [item for _, item in kept]

    def _text(self, text: str, room: int) -> str:
        room = max(room, _SHORT_CHARS)
        if len(text) > room + _MARGIN_CHARS:
            head = self._clean(text[: room + _MARGIN_CHARS])[:-_MARGIN_CHARS]
            text = f"{head}{CUT}: {len(text):,} characters in all]"
        self._room -= len(text)
        return text
