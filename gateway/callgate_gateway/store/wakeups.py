"""Waking those who wait for something to happen, on whichever replica it does.

A signal carries only a name, and may be lost or repeated: whoever it wakes reads the store to learn what happened.
Between replicas, signals go through one short log and a count of its lines. A process that has listeners polls the
count, once for all of them, and reads the log when that has moved.
"""

import asyncio
import logging
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from typing import Self

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import GLOBAL, Append, Spend, Store, Transaction

log = logging.getLogger("callgate")

POLL_SECONDS = 0.05
KEPT_SIGNALS = 1000

_LOG, _COUNT = "signals", "signals:count"
_KEEP_SECONDS = 86_400


class Listener:
    """Within its `with` block, a signal of any of its names sets it. It is a small event, for one task."""

    __slots__ = ("_set", "_wakeups", "keys")

    def __init__(self, wakeups: "Wakeups", keys: tuple[bytes, ...]) -> None:
        self._wakeups, self.keys = wakeups, keys
        self._set: asyncio.Future[None] = asyncio.Future()

    def __enter__(self) -> Self:
        self._wakeups.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self._wakeups.remove(self)

    def wait(self) -> asyncio.Future[None]:
        if self._set.cancelled():  # With the task that last waited for it.
            self.clear()
        return self._set

    def set(self) -> None:
        if not self.wait().done():
            self._set.set_result(None)

    def clear(self) -> None:
        if self._set.done():
            self._set = asyncio.Future()


class Wakeups:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._listeners: dict[bytes, list[Listener]] = {}
        self._polling: asyncio.Task[None] | None = None

    def listening(self, names: Collection[str]) -> Listener:
        return Listener(self, tuple(map(_key, names)))

    def add(self, listener: Listener) -> None:
        for key in listener.keys:
            self._listeners.setdefault(key, []).append(listener)
        if self._store.shared and self._polling is None:
            self._polling = asyncio.create_task(self._poll())

    def remove(self, listener: Listener) -> None:
        for key in listener.keys:
            self._listeners[key].remove(listener)
            if not self._listeners[key]:
                del self._listeners[key]

    async def signal(self, name: str) -> None:
        """Call it once the change is stored. It never fails, since listeners also look again unprompted."""
        self.signal_here(name)
        if self._store.shared:
            with suppress(Unavailable):
                await self._store.transact(GLOBAL, partial(_append, _key(name)))

    def signal_here(self, name: str) -> None:
        self._wake([_key(name)])

    def wake_all(self) -> None:
        self._wake(self._listeners)

    def close(self) -> None:
        if self._polling:
            self._polling.cancel()

    def _wake(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            for woken in self._listeners.get(key, ()):
                woken.set()

    async def _poll(self) -> None:
        seen = None
        while self._listeners:
            try:
                with suppress(Unavailable):
                    seen = await self._catch_up(seen)
            except Exception:
                log.exception("The other replicas' signals could not be read")
            await asyncio.sleep(POLL_SECONDS)
        self._polling = None

    async def _catch_up(self, seen: int | None) -> int:
        if seen is not None and (await self._read(with_lines=False))[0] == seen:
            return seen
        count, lines = await self._read(with_lines=seen is not None)
        if seen is not None and 0 < count - seen <= len(lines):
            self._wake(lines[seen - count :])
        else:  # It is not known what they missed.
            self.wake_all()
        return count

    async def _read(self, *, with_lines: bool) -> tuple[int, list[bytes]]:
        def body(txn: Transaction) -> Transaction:
            txn.spends[_COUNT] = Spend(_COUNT, 0, 0, 0)  # Only reads it.
            if with_lines:
                txn.logs[_LOG] = b""
            return txn

        txn = await self._store.transact(GLOBAL, body)
        return sum(bucket.amount for bucket in txn.counters[_COUNT]), txn.logs.get(_LOG, b"").split()


def _append(key: bytes, txn: Transaction) -> None:
    txn.spends[_COUNT] = Spend(_COUNT, 0, 1, txn.now + _KEEP_SECONDS)
    txn.appends.append(Append(_LOG, key, KEPT_SIGNALS, _KEEP_SECONDS))


def _key(name: str) -> bytes:
    return blake2b(name.encode(errors="surrogatepass"), digest_size=8).hexdigest().encode()
