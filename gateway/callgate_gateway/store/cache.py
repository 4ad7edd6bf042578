"""Recently used values, bounded by their total size."""

from collections import OrderedDict
from typing import Generic, TypeVar

V = TypeVar("V")

_OVERHEAD_BYTES = 450  # What Python spends on an entry beside its content.


class Cache(Generic[V]):
    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[str, tuple[V, int]] = OrderedDict()
        self._max_bytes = max_bytes
        self._bytes = 0

    def get(self, key: str) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def set(self, key: str, value: V, size: int) -> None:
        self.drop(key)
        self._entries[key] = value, size + _OVERHEAD_BYTES
        self._bytes += size + _OVERHEAD_BYTES
        while self._bytes > self._max_bytes:
            self._bytes -= self._entries.popitem(last=False)[1][1]

    def drop(self, key: str) -> None:
        if entry := self._entries.pop(key, None):
            self._bytes -= entry[1]
