"""Hashes of words, each with the call that first had it, kept so that adding some rewrites only the last few."""

from array import array
from collections.abc import Iterator
from math import inf

import msgspec

from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction

MAX_WORDS = 20_000
_PAGE_WORDS = 256  # A page with fewer is added to.
_OPEN_BYTES = 3500  # What each call rewrites fits in one page of SQLite.
_YOUNG_SECONDS = 300
_IMPLICIT_SECONDS = IMPLICIT_SECONDS + _YOUNG_SECONDS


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
        # The implicit run will take results again, and must know by then what the model has written.
        if head.full_until > now and (source.call_id or not self.is_implicit):
            return
        head.started = head.started if head.recent else now
        head.recent.append(source)
        stored, seconds = _encode(head), _IMPLICIT_SECONDS if self.is_implicit else KEEP_SECONDS
        if len(stored) > _OPEN_BYTES or (self.is_implicit and now - head.started > _YOUNG_SECONDS) or not is_complete:
            if not (self._seal(head, seconds) and is_complete):
                head.full_until = now + seconds if self.is_implicit else inf
            stored = _encode(head)
        self.txn.put(self.key, stored, seconds, lazy=lazy)

    def first_sources(self, hashes: set[bytes]) -> dict[bytes, Source]:
        found: dict[bytes, Source] = {}
        head, wanted = self._head(), list(hashes)
        for page in self._stored(head.pages) if wanted else ():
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
                return _Head(full_until=inf)
            head.pages = [page for page in head.pages if page.expires > self.txn.now]
        return head

    def _stored(self, pages: list[_Page]) -> Iterator[bytes]:
        return filter(None, (self.txn.get(f"{self.key}\t{page.number}") for page in pages))

    def _seal(self, head: _Head, seconds: float) -> bool:
        """Moves what is new among the recent words to a page. False if some did not fit."""
        now = self.txn.now
        young = [page for page in head.pages if not self.is_implicit or page.expires > now + IMPLICIT_SECONDS]
        # A repeat only wastes room. Common words are on the first page, and a polled result is on the last.
        compared = young[:1] + young[1:][-1:] if len(head.recent) > 1 else young
        pages = [_decode_sources(page) for page in self._stored(compared)]
        room = MAX_WORDS - sum(page.words for page in head.pages)
        seen = set(array("Q", b"".join([source.hashes for page in pages for source in page])))
        kept, words = [], 0
        for source in head.recent:
            if fresh := set(array("Q", source.hashes)) - seen:
                seen |= fresh
                if words < room:
                    kept.append(Source(source.call_id, source.tool, array("Q", fresh)[: room - words].tobytes()))
                words += len(fresh)
        head.recent = []
        if kept:
            page = _Page(head.pages[-1].number + 1 if head.pages else 0, min(words, room), now + seconds)
            if young and len(pages) == len(compared) and young[-1].words < _PAGE_WORDS:
                last = head.pages.pop()
                page, kept = _Page(last.number, last.words + page.words, last.expires), pages[-1] + kept
            head.pages.append(page)
            self.txn.put(f"{self.key}\t{page.number}", _encode(kept), page.expires - now, lazy=True)
        return words <= room


def _find(wanted: list[bytes], sources: list[Source], found: dict[bytes, Source]) -> None:
    for each in wanted:
        for source in sources:
            if each in source.hashes:
                found[each] = source
                break
