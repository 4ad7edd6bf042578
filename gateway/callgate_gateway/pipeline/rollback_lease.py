"""One rollback at a time in a family of runs, on any replica. While it holds the lease, its runs admit no write."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar

from callgate_gateway.core.call import new_id
from callgate_gateway.core.errors import Code, Error, Refused, Unavailable
from callgate_gateway.core.run import Run
from callgate_gateway.runs import journal, undo_log
from callgate_gateway.store.protocol import Store, Transaction

T = TypeVar("T")

LEASE_SECONDS = 5  # How long a replica that dies keeps the others waiting.
WAIT_SECONDS = 10
_POLL_SECONDS = 0.05


class Hold:
    def __init__(self, store: Store, agent: str, lineage: list[Run], now: float) -> None:
        self._store, self._agent, self._id = store, agent, new_id(now)
        self._run_id, self._root = lineage[0].id, lineage[-1]

    @asynccontextmanager
    async def taken(self) -> AsyncIterator[None]:
        await patiently(lambda: self._store.transact(self._agent, self._take), "another rollback is under way")
        renewing = asyncio.create_task(self._keep_renewing())
        try:
            yield
        finally:
            renewing.cancel()
            await asyncio.wait([renewing])
            with suppress(Unavailable):  # It then runs out.
                await self._store.transact(self._agent, self._release)

    def require(self, txn: Transaction) -> None:
        """A replica that stalled for longer than its lease must change nothing more."""
        lease = undo_log.head_of(txn, self._root).lease
        if lease is None or lease.call_id != self._id:
            raise _busy("it stalled, and another rollback or a write has taken its place")

    def _take(self, txn: Transaction) -> bool:
        head = undo_log.head_of(txn, self._root)
        if head.lease and journal.still_running(head.lease, txn.now, shared=self._store.shared):
            return False
        head.lease = undo_log.Lease(self._id, txn.now + LEASE_SECONDS, self._run_id)
        undo_log.save_head(txn, self._root, head)
        return True

    def _renew(self, txn: Transaction, seconds: float = LEASE_SECONDS) -> None:
        head = undo_log.head_of(txn, self._root)
        if head.lease and head.lease.call_id == self._id:
            head.lease = undo_log.Lease(self._id, txn.now + seconds, self._run_id) if seconds else None
            undo_log.save_head(txn, self._root, head)

    def _release(self, txn: Transaction) -> None:
        self._renew(txn, 0)

    async def _keep_renewing(self) -> None:
        while True:
            await asyncio.sleep(LEASE_SECONDS / 4)
            with suppress(Unavailable):
                await self._store.transact(self._agent, self._renew)


async def patiently(ask: Callable[[], Awaitable[T | None]], otherwise: str) -> T:
    """What ends these waits may be a deadline on a dead replica, which signals nobody."""
    loop = asyncio.get_running_loop()
    until = loop.time() + WAIT_SECONDS
    while not (answer := await ask()):
        if loop.time() >= until:
            raise _busy(otherwise)
        await asyncio.sleep(_POLL_SECONDS)
    return answer


def _busy(cause: str) -> Refused:
    advice = "Wait, then ask again. Nothing is undone twice."
    return Refused(
        Error(Code.IN_PROGRESS, f"The run is not rolled back yet: {cause}.", advice, retryable=True, retry_after=1)
    )
