"""Hashes of words, each with the call that first had it, kept so that adding some rewrites only the last few."""

from array import array
from collections.abc import Iterator

import msgspec

from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction

MAX_WORDS = 20_000
HASH_BYTES = 8
_PAGE_BYTES = 8192
_OPEN_BYTES = 4096


class Source(msgspec.Struct, array_like=True, gc=False):
    call_id: str  # Empty for the model's own words.
    tool: str
    hashes: bytes


class _Page(msgspec.Struct, array_like=True, gc=False):
    number: int
    words: int
    expires: float


class _Head(msgspec.Struct, array_like=True, gc=False):
    pages: list[_Page] = []
    recent: list[Source] = []  # Not yet in a page, and perhaps with repeats.
    started: float = 0  # When the first of those came.
    full_until: float = 0


_encode = msgspec.msgpack.Encoder().encode
_decode_head = msgspec.msgpack.Decoder(_Head).decode
_decode_sources = msgspec.msgpack.Decoder(list[Source]).decode


class Pages(msgspec.Struct):
    """Once a word has not fitted, none is added: a later source must not pass for the first."""

    txn: Transaction
    key: str
    is_implicit: bool  # Then a page is forgotten after an hour, which makes room again.

    def add(self, source: Source, *, lazy: bool, is_complete: bool = True) -> None:
        head, now = self._head(), self.txn.now
        if head.full_until > now and lazy:
            return
        seconds = IMPLICIT_SECONDS if self.is_implicit else KEEP_SECONDS
        if head.full_until <= now:
            head.started = head.started if head.recent else now
            head.recent.append(source)
        else:
            is_complete = False
        stored = _encode(head)
        if len(stored) > _OPEN_BYTES or now - head.started > seconds or not is_complete:
            if not (self._seal(head, seconds) and is_complete):
                head.full_until = now + seconds if self.is_implicit else float("inf")
            stored = _encode(head)
        self.txn.put(self.key, stored, seconds, lazy=lazy)

    def first_sources(self, hashes: set[bytes]) -> dict[bytes, Source]:
        found: dict[bytes, Source] = {}
        head, wanted = self._head(), list(hashes)
        for page in self._stored(head) if wanted else ():
            if present := [each for each in wanted if each in page]:
                _find(present, _decode_sources(page), found)
                if not (wanted := [each for each in wanted if each not in found]):
                    break
        _find(wanted, head.recent, found)
        return found

    def _head(self) -> _Head:
        stored = self.txn.get(self.key)
        head = _decode_head(stored) if stored else _Head()
        if head.pages and head.pages[0].expires <= self.txn.now:
            if not self.is_implicit:
                return _Head(full_until=float("inf"))
            head.pages = [page for page in head.pages if page.expires > self.txn.now]
        return head

    def _stored(self, head: _Head) -> Iterator[bytes]:
        return filter(None, (self.txn.get(f"{self.key}\t{page.number}") for page in head.pages))

    def _seal(self, head: _Head, seconds: float) -> bool:
        """Moves what is new among the recent words to a page. False if some did not fit."""
        pages = [_decode_sources(page) for page in self._stored(head)]
        room = MAX_WORDS - sum(page.words for page in head.pages)
        new = set(array("Q", b"".join(source.hashes for source in head.recent)))
        new.difference_update(array("Q", b"".join(source.hashes for page in pages for source in page)))
        fits, kept, words = len(new) <= room, [], 0
        for source in head.recent:
            if fresh := list(dict.fromkeys(filter(new.__contains__, array("Q", source.hashes))))[: room - words]:
                new.difference_update(fresh)
                kept.append(Source(source.call_id, source.tool, array("Q", fresh).tobytes()))
                words += len(fresh)
        head.recent, number = [], head.pages[-1].number + 1 if head.pages else 0
        if kept:
            if pages and not self.is_implicit and head.pages[-1].words * HASH_BYTES < _PAGE_BYTES:
                last = head.pages.pop()
                number, kept, words = last.number, pages[-1] + kept, last.words + words
            head.pages.append(_Page(number, words, self.txn.now + seconds))
            self.txn.put(f"{self.key}\t{number}", _encode(kept), seconds, lazy=True)
        return fits


def _find(wanted: list[bytes], sources: list[Source], found: dict[bytes, Source]) -> None:
    for each in wanted:
        for source in sources:
            if each in source.hashes:
                found[each] = source
                break
