"""What is kept of an untrusted result beyond its cut: the text around each value that a later call could aim at."""

import re
from typing import Any

from callgate_gateway.audit.filters import texts

AROUND_CHARS = 160
MAX_RESULT_BYTES = 512 * 1024  # All of it must be redacted first, which takes time.
ROOM = 8  # As a multiple of `audit.max_bytes`.

_WORD = re.compile(r"[\w.@+-]{6,320}")
_ADDRESS_OR_CODE = re.compile(r"\w[@.][^\W\d]|\d\D*\d\D*\d")


def passages(redacted: Any, kept: Any, room: int) -> list[str]:
    """Around each value's first mention, unless `kept` has that. Short of room, addresses and the ends come first."""
    text = "\n".join(texts(redacted))
    seen = set(_WORD.findall("\n".join(texts(kept))))
    wanted: list[tuple[bool, int, int, int]] = []
    for word in _WORD.finditer(text):
        if word[0] not in seen:
            seen.add(word[0])
            if _ADDRESS_OR_CODE.search(word[0]):
                start, end = word.span()
                is_address = "@" in word[0] or word[0].startswith("www.") or text.endswith("//", 0, start)
                wanted.append((not is_address, min(start, len(text) - end), start, end))
    spans = []
    for *_, start, end in sorted(wanted):
        if (room := room - (end - start + 2 * AROUND_CHARS + 2)) < 0:
            break
        spans.append((max(0, start - AROUND_CHARS), end + AROUND_CHARS))
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        merged.append((merged.pop()[0] if merged and start <= merged[-1][1] else start, end))
    return [f"…{text[start:end]}{'…' * (end < len(text))}" for start, end in merged]
