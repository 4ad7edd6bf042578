"""Cutting a byte stream into lines or server-sent events, in bounded memory and linear time."""

from collections.abc import Iterator
from dataclasses import dataclass

EDGE_BYTES = 256


@dataclass(frozen=True, slots=True)
class Overlong:
    """What is kept of a line or event past the limit. A line is reported twice: at the limit, and at its end."""

    head: bytes = b""
    tail: bytes = b""


class Lines:
    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._line = bytearray()
        self._skipping = False

    def feed(self, chunk: bytes) -> Iterator[bytes | Overlong]:
        *ended, rest = chunk.split(b"\n")
        for piece in ended:
            if self._line or len(piece) > self._limit_bytes:
                yield from self._extend(piece)
                piece, self._line = bytes(self._line), bytearray()
            skipped, self._skipping = self._skipping, False
            yield Overlong(tail=piece) if skipped else piece
        if rest:
            yield from self._extend(rest)

    def _extend(self, piece: bytes) -> Iterator[Overlong]:
        self._line += piece
        if not self._skipping and len(self._line) > self._limit_bytes:
            self._skipping = True
            yield Overlong(head=bytes(self._line[:EDGE_BYTES]))
        if self._skipping:
            self._line = self._line[-EDGE_BYTES:]


class Events:
    """Yields the data of each server-sent event. The stream is of no use after an `Overlong`."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._lines = Lines(limit_bytes + len(b"data: "))
        self._data = bytearray()
        self._after_carriage_return = False

    def feed(self, chunk: bytes) -> Iterator[bytes | Overlong]:
        # A line may end in CR, LF or both, and a chunk may end between the two.
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        for line in self._lines.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
            if isinstance(line, Overlong):
                yield line
            elif line.startswith(b"data:"):
                self._data += line[len(b"data:") :].removeprefix(b" ")
                if len(self._data) > self._limit_bytes:
                    yield Overlong()
                self._data += b"\n"
            elif not line:
                data = bytes(self._data[:-1])
                self._data.clear()
                if data:
                    yield data
