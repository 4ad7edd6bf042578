"""Counters that all scopes share. In a cluster they are in another slot, so no script can change them with a scope.

An admission that spends from them is tried without being written. If nothing refuses it, its amounts are reserved, and
then it is written. So a shared counter is never behind, and one that refuses leaves no trace in the agent's scope.
A reservation is *pending* until its admission ends. A call that only pending amounts keep out waits to see them go.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import GLOBAL, Body, Spend, T, Transaction
from callgate_gateway.store.redis.batch import Answer, RedisTransaction

_PENDING_SECONDS = 3  # After that, as when its process has died, a reservation counts as spent.
_WAITS_SECONDS = (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.8)


class Submit(Protocol):
    def __call__(self, scope: str, body: Body[T], *, insist: bool = False) -> Answer[T]: ...


def insist_on(submit: Submit, spends: Iterable[Spend]) -> Answer[None]:
    """They are applied once, as soon as Redis can be reached, whether or not anyone waits."""
    answer = submit(GLOBAL, partial(_spend, list(spends)), insist=True)
    answer.add_done_callback(lambda done: done.cancelled() or done.exception())
    return answer


async def bring_back(submit: Submit, txn: RedisTransaction) -> None:
    """Fills in the shared counters of a transaction that reserves nothing."""
    _, found = await (txn.forwarded or submit(GLOBAL, partial(_spend, txn.shared.values(), dry_run=True)))
    txn.counters |= found.counters
    txn.overspent |= found.overspent


@dataclass
class Reservation:
    """What one admission holds of the shared counters."""

    submit: Submit
    spent: list[Spend] = field(default_factory=list)
    pending: list[Spend] = field(default_factory=list)

    async def admit(self, scope: str, body: Body[T], admitted: T, txn: RedisTransaction) -> tuple[T, RedisTransaction]:
        """Takes an admission's first run, and returns its last. `keep` or `give_back` must follow."""
        waits = iter(_WAITS_SECONDS)
        while txn.on_trial and not txn.overspent:
            found = await self._reserve(txn)
            if not found.overspent:
                admitted, txn = await self.submit(scope, partial(_run_again, body, txn))
                if txn.is_reserved:
                    txn.counters |= found.counters
                    return admitted, txn
                await self.give_back()
            elif _fits_without_pending(txn.shared.values(), found) and (seconds := next(waits, None)):
                await asyncio.sleep(seconds)
                admitted, txn = await self.submit(scope, body)
            else:
                txn.counters |= found.counters
                txn.overspent = True
                return admitted, txn
        if txn.shared:
            await bring_back(self.submit, txn)
        return admitted, txn

    def keep(self) -> None:
        if self.pending:
            insist_on(self.submit, _reversed(self.pending))

    async def give_back(self) -> None:
        spends, self.spent, self.pending = [*self.spent, *self.pending], [], []
        if spends:
            with suppress(Unavailable):
                await insist_on(self.submit, _reversed(spends))

    async def _reserve(self, trial: Transaction) -> Transaction:
        spent, second = list(trial.shared.values()), int(trial.now)
        pending = [Spend(_pending(each), second, each.amount, trial.now + _PENDING_SECONDS) for each in spent]

        def body(txn: Transaction) -> None:
            _spend([*spent, *pending], txn)
            txn.undo = partial(_spend, _reversed([*spent, *pending]))

        _, found = await self.submit(GLOBAL, body)
        if not found.overspent:
            self.spent, self.pending = spent, pending
        return found


def _run_again(body: Body[T], trial: Transaction, txn: Any) -> T:
    txn.now = trial.now  # So that it asks for the buckets that were reserved.
    admitted = body(txn)
    if txn.shared == trial.shared:
        txn.shared, txn.is_reserved = {}, True
    txn.undo = txn.undo and partial(_undo_in_scope, txn.undo)
    return admitted


def _undo_in_scope(undo: Body[None], txn: Transaction) -> None:
    """The reservation is given back by its holder, whether or not the admission was written."""
    undo(txn)
    txn.shared = {}


def _spend(spends: Iterable[Spend], txn: Transaction, *, dry_run: bool = False) -> None:
    txn.spends, txn.dry_run = {each.key: each for each in spends}, dry_run


def _reversed(spends: Iterable[Spend]) -> list[Spend]:
    return [each.reversed() for each in spends]


def _pending(spend: Spend) -> str:
    return f"pending:{spend.key}"


def _fits_without_pending(spends: Iterable[Spend], found: Transaction) -> bool:
    total = {key: sum(bucket.amount for bucket in buckets) for key, buckets in found.counters.items()}
    return all(
        each.most is None or total[each.key] - total[_pending(each)] + each.amount <= each.most for each in spends
    )
