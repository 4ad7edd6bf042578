"""Keyed hashes of calls and results. Without the key, a stored one cannot be used to guess a secret argument."""

import os
import re
from decimal import Decimal
from functools import partial
from hashlib import blake2b
from typing import Any

import msgspec

from callgate_gateway.runs.provenance_words import plain
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Store, Transaction

HASH_BYTES = 8  # Of a word.
_STOP = ord(".")
_CACHED_WORDS = 20_000
_CACHED_WORD_BYTES = 64

_canonical = msgspec.json.Encoder(order="sorted").encode
_WHOLE_FLOAT = re.compile(rb"(?:\.0|e\+?\d+)[],}]")


class WordHashes(dict[bytes, bytes]):
    """Most words have come before, and looking one up is far quicker than hashing it."""

    def __init__(self, key: bytes) -> None:
        self._keyed = blake2b(key=key, digest_size=HASH_BYTES, person=b"words").copy

    def __missing__(self, word: bytes) -> bytes:
        hasher = self._keyed()
        hasher.update(plain(word) if _STOP in word else word)
        digest = hasher.digest()
        if len(word) <= _CACHED_WORD_BYTES:
            if len(self) >= _CACHED_WORDS:
                self.clear()
            self[word] = digest
        return digest


class Fingerprints:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._take(os.urandom(32))

    async def refresh(self) -> None:
        """Takes the store's key, or gives it this one. So a fleet agrees again even after its store was emptied."""

        def body(txn: Transaction) -> bytes:
            if (key := txn.get("fingerprint-key")) is None:
                txn.put("fingerprint-key", key := self._key, FOREVER)
            return key

        if (key := await self._store.transact(GLOBAL, body, sync=True)) != self._key:
            self._take(key)

    def _take(self, key: bytes) -> None:
        self._key, self._hash = key, partial(blake2b, key=key, digest_size=16)
        self.words = WordHashes(key)

    def of_bytes(self, data: bytes) -> str:
        return self._hash(data).hexdigest()

    def of(self, *values: Any) -> str:
        text = _canonical(values)
        return self._hash(_canonical(_with_integers(values)) if _WHOLE_FLOAT.search(text) else text).hexdigest()


def _with_integers(value: Any) -> Any:
    """A payment of 10.0 repeats a payment of 10."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_integers(item) for item in value]
    return int(Decimal(repr(value))) if isinstance(value, float) and value.is_integer() else value
