"""A receiver's undelivered messages, kept in the store so that they outlive a process.

Each is leased to the one process that is to send it. Another may take it once the lease has ended.
"""

from collections.abc import Callable, Container
from functools import partial

import msgspec

from callgate_gateway.core.clock import Clock
from callgate_gateway.store.protocol import Store, T, Ticket, Transaction
from callgate_gateway.telemetry.messages import Message

KEEP_SECONDS = 7 * 86_400
LEASE_SECONDS = 30  # Longer than an attempt.

_SCOPE = "*webhooks"  # No agent can have this name.

Leases = dict[str, tuple[str, int]]  # The holder and the end, by message.
_decode = msgspec.json.Decoder(Leases).decode


class Outbox:
    """Every method raises Unavailable."""

    def __init__(self, store: Store, receiver: str, holder: str, clock: Clock) -> None:
        self._store = store
        self._key = f"outbox:{receiver}"
        self._holder = holder
        self._clock = clock

    async def add(self, message: Message, most: int) -> bool:
        """False if it is full."""

        def change(txn: Transaction, leases: Leases) -> bool:
            if len(leases) >= most:
                return False
            leases[message.id] = self._lease()
            txn.put(f"{self._key}:{message.id}", message.body, KEEP_SECONDS)
            return True

        return await self._change(change, sync=True)

    async def renew(self, message: Message, wait_seconds: float = 0) -> bool:
        """False if another process has taken it."""

        def change(_: Transaction, leases: Leases) -> bool:
            if held := message.id in leases and leases[message.id][0] == self._holder:
                leases[message.id] = self._lease(wait_seconds)
            return held

        return await self._change(change)

    async def remove(self, message: Message) -> None:
        def change(txn: Transaction, leases: Leases) -> None:
            leases.pop(message.id, None)
            txn.delete(f"{self._key}:{message.id}")

        await self._store.finish(Ticket(_SCOPE), partial(self._with_leases, change))

    async def take(self, known: Container[str]) -> list[Message]:
        """Those that nobody holds, and those of this holder's earlier process, less the `known`."""

        def change(txn: Transaction, leases: Leases) -> list[Message]:
            taken, now = [], self._clock.now()
            for name, (holder, ends) in list(leases.items()):
                if name in known or (holder != self._holder and ends > now):
                    continue
                if body := txn.get(f"{self._key}:{name}"):
                    leases[name] = self._lease()
                    taken.append(Message(name, body))
                else:
                    del leases[name]
            return taken

        return await self._change(change)

    async def release(self) -> None:
        def change(_: Transaction, leases: Leases) -> None:
            leases.update({name: ("", 0) for name, (holder, _) in leases.items() if holder == self._holder})

        await self._change(change)

    def _lease(self, wait_seconds: float = 0) -> tuple[str, int]:
        return self._holder, int(self._clock.now() + min(wait_seconds, KEEP_SECONDS) + LEASE_SECONDS)

    async def _change(self, change: Callable[[Transaction, Leases], T], *, sync: bool = False) -> T:
        return await self._store.transact(_SCOPE, partial(self._with_leases, change), sync=sync)

    def _with_leases(self, change: Callable[[Transaction, Leases], T], txn: Transaction) -> T:
        leases = _decode(stored := txn.get(self._key) or b"{}")
        outcome = change(txn, leases)
        if (changed := msgspec.json.encode(leases)) != stored:
            txn.put(self._key, changed, KEEP_SECONDS)
        return outcome
