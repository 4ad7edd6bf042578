"""Cutting a byte stream into lines or server-sent events, in bounded memory and linear time."""

from codecs import BOM_UTF8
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
    """Yields the data of each server-sent event. While one is being handled, the attributes are those of that event."""

    def __init__(self, limit_bytes: int) -> None:
        self.name = "message"
        self.last_id = ""  # Of the last whole event.
        self.retry_seconds: float | None = None
        self._limit_bytes = limit_bytes
        self._lines = Lines(limit_bytes + len(b"data: "))
        self._data = bytearray()
        self._id = ""
        self._overlong = False
        self._after_carriage_return = False

    def resumed(self) -> "Events":
        """For the stream that takes this one up."""
        events = Events(self._limit_bytes)
        events.last_id, events._id, events.retry_seconds = self.last_id, self.last_id, self.retry_seconds
        return events

    def feed(self, chunk: bytes) -> Iterator[bytes | Overlong]:
        # A line may end in CR, LF or both, and a chunk may end between the two.
        if self._after_carriage_return:
            chunk = chunk.removeprefix(b"\n")
        self._after_carriage_return = chunk.endswith(b"\r")
        for line in self._lines.feed(chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
            if isinstance(line, Overlong):
                self._overlong = True
                yield Overlong(line.head.removeprefix(b"data:"), line.tail)
            elif line:
                name, _, value = line.removeprefix(BOM_UTF8).partition(b":")
                if name != b"data":
                    self._read_field(name, value.removeprefix(b" "))
                elif not self._overlong:
                    self._data += value.removeprefix(b" ")
                    if len(self._data) > self._limit_bytes:
                        self._overlong = True
                        yield Overlong(head=bytes(self._data[:EDGE_BYTES]))
                    self._data += b"\n"
            else:
                data = b"" if self._overlong else bytes(self._data[:-1])
                self._data.clear()
                self.last_id, self._overlong = self._id, False
                if data:
                    yield data
                self.name = "message"

    def finish(self) -> Iterator[bytes | Overlong]:
        """A last event that no blank line follows. It may have been cut short, so its id does not count."""
        last_id = self.last_id
        yield from self.feed(b"\n\n\n")
        self.last_id = last_id

    def _read_field(self, name: bytes, value: bytes) -> None:
        if name == b"event":
            self.name = value.decode(errors="replace").strip() or "message"
        elif name == b"id" and (text := value.decode(errors="replace")).isprintable():
            self._id = text
        elif name == b"retry" and value.isdigit() and len(value) < 10:
            self.retry_seconds = int(value) / 1000
