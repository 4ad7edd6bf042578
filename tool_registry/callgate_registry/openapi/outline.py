"""What a document says of each operation, for pinning.

It is taken from the document's own words, so a release that imports them better changes no pin.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any

import msgspec

_REFERENCE = re.compile(rb'"\$ref":("(?:[^"\\]|\\.)*")')


class Outline:
    """Each part is kept once, as JSON, however many operations refer to it."""

    def __init__(self, operations: dict[str, bytes], targets: dict[str, bytes]) -> None:
        self.digests: dict[str, str] = {}  # By operation. Each covers all that it refers to, at any depth.
        self._operations = operations
        self._targets = targets
        self._links = {reference: self._references(text) for reference, text in targets.items()}

    @classmethod
    def of(cls, operations: Mapping[str, Any], targets: Mapping[str, Any]) -> "Outline":
        outline = cls(_encoded(operations), _encoded(targets))
        outline.digests = outline._digests()
        return outline

    @classmethod
    def decode(cls, content: bytes) -> "Outline":
        """Good for `describe` only."""
        parts = msgspec.json.decode(zlib.decompress(content), type=list[dict[str, msgspec.Raw]])
        return cls(*({key: bytes(text) for key, text in part.items()} for part in parts))

    @cached_property
    def compressed(self) -> bytes:
        parts = self._operations, self._targets
        whole = [{key: msgspec.Raw(text) for key, text in part.items()} for part in parts]
        return zlib.compress(msgspec.json.encode(whole))

    @cached_property
    def version(self) -> str:
        return sha256(msgspec.json.encode(self.digests, order="sorted")).hexdigest()[:16]

    def _digests(self) -> dict[str, str]:
        hashes = {key: sha256(msgspec.json.encode(key) + text).digest() for key, text in self._targets.items()}
        return {
            name: sha256(text + b"".join(map(hashes.__getitem__, sorted(self._reached(name))))).hexdigest()[:32]
            for name, text in self._operations.items()
        }

    def describe(self, name: str, unlike: "Outline | None") -> dict[str, Any]:
        """An operation, with each value in the parts it refers to that the other outline does not have just so."""
        known, values = unlike._targets if unlike else {}, {}
        for key in self._reached(name):
            if known.get(key) != self._targets[key]:
                values.update(_differences(key, self._targets[key], known.get(key)))
        return {**msgspec.json.decode(self._operations[name]), **({"refers to": values} if values else {})}

    def _references(self, text: bytes) -> set[str]:
        return {found for found in map(msgspec.json.decode, _REFERENCE.findall(text)) if found in self._targets}

    def _reached(self, name: str) -> set[str]:
        reached: set[str] = set()
        latest = self._references(self._operations[name])
        while latest:
            reached |= latest
            links: Iterable[set[str]] = map(self._links.__getitem__, latest)
            latest = set().union(*links) - reached
        return reached


def _encoded(parts: Mapping[str, Any]) -> dict[str, bytes]:
    return {key: msgspec.json.encode(part, order="sorted") for key, part in parts.items()}


@lru_cache(maxsize=4096)  # Hundreds of operations may share a part.
def _differences(key: str, text: bytes, other: bytes | None) -> dict[str, Any]:
    known = dict(_values(msgspec.json.decode(other), key)) if other else {}
    return {
        at: value
        for at, value in _values(msgspec.json.decode(text), key)
        if at not in known or repr(known[at]) != repr(value)  # To Python, True is 1.
    }


def _values(value: Any, at: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list) and value:
        for step, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _values(each, f"{at}/{str(step).replace('~', '~0').replace('/', '~1')}")
    else:
        yield at, value
