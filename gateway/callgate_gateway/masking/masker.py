"""Masking any JSON value. All of its strings are searched as one text, so many small ones cost no more than one."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import compress, count
from operator import ne
from time import thread_time
from typing import Any

import msgspec

from callgate_gateway.core.offload import decode_in_pieces
from callgate_gateway.masking import fields, kinds, tables
from callgate_gateway.masking.settings import Hidden
from callgate_gateway.masking.text import MASKED, Span, Text, Unexaminable

__all__ = ["COST", "MASKED", "Masker", "Unexaminable", "rewritten"]

COST = 8  # Of masking a byte, against reading it.

_SECONDS, _SECONDS_PER_BYTE = 2, 3e-6  # Of processor time.
_BATCH_CHARS = 1 << 18  # What fits the processor's cache, and holds the GIL only briefly.
_MAX_LAYERS = 8  # Of JSON in a string in JSON.
_SMALLEST_CARD = 10**12
_BREAK = "\udcff"  # Is encoded as 0xFF.
_BETWEEN = f"\n{_BREAK}\n"  # So that `^` and `$` match at the ends of each string.
_STARTS_OF_JSON = frozenset(
    ('{"', "{\n", "{ ", "{\r", '["', "[{", "[[", "[\n", "[ ", "[\r", *(f"[{n}" for n in range(10)))
)
_MASKED = MASKED.encode()

_exact = msgspec.json.Decoder(float_hook=msgspec.Raw)  # Keeps every digit.
_Finder = Callable[[Text], Iterator[Span]]


class Masker:
    """Serves one result, in one thread."""

    def __init__(self, masks: Sequence[Hidden]) -> None:
        self.used: set[str] = set()  # The ids of the masks that have hidden something.
        self.field_values: list[Any] = []  # Those hidden by name.
        self._fields = {name.casefold(): mask.id for mask in masks for name in mask.fields}
        self._finders = [(mask.id, finder) for mask in masks for finder in _finders(mask)]
        self._deadline = thread_time() + _SECONDS
        self._layers = 0
        has_cards, has_patterns = any("card" in mask.kinds for mask in masks), any(mask.patterns for mask in masks)
        self.has_fields = bool(self._fields)
        self.reads_numbers = has_cards or has_patterns
        self._smallest_number = 0 if has_patterns else _SMALLEST_CARD

    def names(self, field: str) -> str | None:
        """The id of a mask that hides this field."""
        return self._fields.get(field.casefold())

    def value(self, value: Any, *, by_name: bool = True) -> Any:
        """A masked copy. Raises Unexaminable."""
        root = [value]
        nodes: list[Any] = [root]
        objects: list[dict[str, Any]] = []
        keys: set[str] = set()
        texts: list[str] = []
        owners: list[Any] = []
        places: list[Any] = []
        reads_numbers, smallest = self.reads_numbers, self._smallest_number
        for node in nodes:  # It grows, so that no depth is too great.
            if type(node) is dict:
                objects.append(node)
                keys.update(node)
            for place, item in node.items() if type(node) is dict else enumerate(node):
                kind = type(item)
                if kind is not str:
                    if kind is dict or kind is list:
                        node[place] = item = item.copy()
                        nodes.append(item)
                        continue
                    if not reads_numbers or item is None or kind is bool:
                        continue
                    if kind is msgspec.Raw:
                        item = str(item, "ascii")
                    elif abs(item) < smallest:
                        continue
                    else:
                        item = str(item)
                texts.append(item)
                owners.append(node)
                places.append(place)
        for index, masked in self._changes(texts):
            owners[index][places[index]] = masked
        if by_name and self._fields:
            self._hide_fields(objects, {key: mask for key in keys if (mask := self.names(key))})
            self._hide_columns(nodes)
        listed = list(keys)
        if renamed := {listed[index]: masked for index, masked in self._changes(listed)}:
            _rename(objects, renamed)
        return root[0]

    def json(self, text: str) -> str:
        """The same text if it has nothing to hide."""
        return dict(self._documents({0: text}))[0]

    def _hide_fields(self, objects: list[dict[str, Any]], named: dict[str, str]) -> None:
        for node in objects if named else ():
            for key in named if len(named) < len(node) else node:
                if key in named and node.get(key) is not None:
                    self.field_values.append(node[key])
                    self.used.add(named[key])
                    node[key] = MASKED

    def _hide_columns(self, nodes: list[Any]) -> None:
        for heads, rows in tables.grids(nodes):
            named = {
                place: mask for place, head in enumerate(heads) if type(head) is str and (mask := self.names(head))
            }
            for row in rows if named else ():
                for place, cell in enumerate(row) if type(row) is list else ():
                    if place in named and cell is not None:
                        self.field_values.append(cell)
                        self.used.add(named[place])
                        row[place] = MASKED

    def _changes(self, texts: list[str]) -> Iterator[tuple[int, str]]:
        """Each text that has something to hide, by its index."""
        documents = {index: texts[index] for index, text in enumerate(texts) if text[:2] in _STARTS_OF_JSON}
        if documents:
            texts = texts[:]
            for index, masked in self._documents(documents):
                texts[index] = ""
                if masked is not documents[index]:
                    yield index, masked
        step = max(1, len(texts) * _BATCH_CHARS // (sum(map(len, texts)) + 1))
        for first in range(0, len(texts), step):
            batch = texts[first : first + step]
            if (searched := self._search(batch)) is not batch:
                yield from compress(zip(count(first), searched), map(ne, batch, searched))

    def _documents(self, documents: dict[int, str]) -> Iterator[tuple[int, str]]:
        """Those that are JSON, masked as such."""
        parsed: dict[int, list[Any]] = {}
        for index, text in documents.items():
            try:
                parsed[index] = _parse(text)
            except ValueError:
                continue
            except RecursionError:
                raise Unexaminable("it is nested too deeply") from None
        if not parsed:
            return
        if self._layers >= _MAX_LAYERS:
            raise Unexaminable("it is nested too deeply")
        self._layers += 1
        masked = self.value(list(parsed.values()))
        self._layers -= 1
        for (index, values), each in zip(parsed.items(), masked, strict=True):
            yield index, rewritten(documents[index], values, each)

    def _search(self, texts: list[str]) -> list[str]:
        data = _BETWEEN.join(texts).encode(errors="surrogateescape")
        self._deadline += len(data) * _SECONDS_PER_BYTE
        text, spans = Text(data, self._deadline), list[Span]()
        for mask, finder in self._finders:
            before = len(spans)
            spans += finder(text)
            if len(spans) > before:
                self.used.add(mask)
        if not spans:
            return texts
        spans.sort()
        kept, done = [], 0
        for start, end in spans:
            if start >= done:
                kept.append(data[done:start])
            if end > done:
                done = end
        kept.append(data[done:])
        whole = _MASKED.join(kept).decode(errors="surrogateescape")
        if len(parts := whole.split(_BETWEEN)) < len(texts):  # A match took in one of the line ends that were added.
            parts = [part.removeprefix("\n").removesuffix("\n") for part in f"\n{whole}\n".split(_BREAK)]
        if len(parts) != len(texts):
            raise Unexaminable("a pattern matched across its values")
        return parts


def _parse(text: str) -> list[Any]:
    """One JSON value, or one on each line."""
    try:
        return [decode_in_pieces(text, _exact.decode)]
    except ValueError:
        return _exact.decode_lines(text)


def rewritten(text: str, values: list[Any], masked: list[Any]) -> str:
    """The text of masked JSON: the same text, if nothing in it was hidden."""
    encoded = b"\n".join(map(msgspec.json.encode, masked)).decode()
    # With a repeated key, the text holds more than was examined.
    if masked == values and text.count('"') == encoded.count('"') and "\\u0022" not in text:
        return text
    return encoded + "\n" if text.endswith("\n") else encoded


def _finders(mask: Hidden) -> Iterator[_Finder]:
    phones = partial(kinds.phones, regions=mask.regions)
    by_kind: dict[str, _Finder] = {"email": kinds.emails, "card": kinds.cards, "iban": kinds.ibans, "phone": phones}
    yield from (by_kind[kind] for kind in mask.kinds)
    yield from (partial(kinds.matches, pattern=pattern) for pattern in mask.patterns)
    by_name = (fields.values, tables.cells, tables.quoted_rows)
    yield from (partial(find, name=name) for name in mask.fields for find in by_name)


def _rename(objects: list[dict[str, Any]], renamed: dict[str, str]) -> None:
    """Keys that come out alike are numbered, so that no entry is lost."""
    for node in objects:
        if not renamed.keys().isdisjoint(node):
            entries, numbers = list(node.items()), count(2)
            taken = {key for key in node if key not in renamed}
            node.clear()
            for key, item in entries:
                name = renamed.get(key, key)
                while key in renamed and name in taken:
                    name = f"{renamed[key]} {next(numbers)}"
                taken.add(name)
                node[name] = item
