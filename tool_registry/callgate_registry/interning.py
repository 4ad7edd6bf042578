"""Holding once the small sets that thousands of tools have alike. Even an empty one takes 216 bytes."""

from collections.abc import Iterable
from functools import lru_cache


def interned(names: Iterable[str]) -> frozenset[str]:
    return _first_seen(frozenset(names))


@lru_cache(maxsize=1024)
def _first_seen(names: frozenset[str]) -> frozenset[str]:
    return names
