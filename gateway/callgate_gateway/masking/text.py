"""A text that is being searched, and the views of it that make searching quick."""

import re
import string
from collections.abc import Iterator
from functools import cached_property
from time import thread_time

MASKED = "[masked]"
Span = tuple[int, int]

_SHAPES = bytes.maketrans(f"{string.digits}{string.ascii_letters}-".encode(), b"0" * 10 + b"a" * 52 + b" ")
# No-break and thin spaces, and typographers' hyphens.
_SEPARATORS = [each.encode() for each in "\u00a0\u2009\u202f\u2010\u2011\u2013"]


_WINDOW, _OVERLAP = 1 << 18, 1024


def scan(pattern: re.Pattern[bytes], view: bytes) -> Iterator[re.Match[bytes]]:
    """For short matches. One search of all of a long text would hold the GIL, and so the event loop."""
    for start in range(0, len(view), _WINDOW):
        end = start + _WINDOW
        for found in pattern.finditer(view, start, end + _OVERLAP):
            if found.start() >= end:
                break
            yield found


class Unexaminable(Exception):
    """Its text ends the sentence "The result was withheld, because"."""


class Text:
    """UTF-8, in which the byte 0xFF parts one string from the next. No match includes that byte.

    `re` skips quickly only to a literal start. So each search is for one, in a view that has the same offsets.
    """

    def __init__(self, data: bytes, deadline: float) -> None:
        self.data = data
        self._deadline = deadline

    @cached_property
    def plain(self) -> bytes:
        """Each byte of an unusual separator is a space."""
        data = self.data
        for separator in _SEPARATORS:
            if separator[0] in data:
                data = data.replace(separator, b" " * len(separator))
        return data

    @cached_property
    def shape(self) -> bytes:
        """Each digit is `0`, each letter `a`, and a hyphen a space."""
        return self.plain.translate(_SHAPES)

    @cached_property
    def lower(self) -> bytes:
        return self.data.lower()

    def check_time(self) -> None:
        if thread_time() > self._deadline:
            raise Unexaminable("searching it took too long")
