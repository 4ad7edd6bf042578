"""One scope's transactions, sent to Redis a batch at a time.

A batch whose reply is lost is sent again until one comes, and nothing follows it meanwhile. The script knows a repeat
by its serial number. So each transaction's fate is learned in the end, though its caller waits less than a second.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import Transaction
from callgate_gateway.store.redis.batch import Batch, Draft, Entry, Verdict

PATIENCE_SECONDS = 0.8
_INSIST_SECONDS = 3600
_RETRY_SECONDS = 0.25
_LOSSES_BEFORE_CLAIMING = 2


@dataclass(slots=True)
class Request:
    plan: Callable[[Transaction], Any]
    answer: asyncio.Future[tuple[Any, Transaction]]
    insist: bool
    undo: Callable[[Transaction, Any], None] | None
    began: float
    losses: int = 0

    def give_up(self, why: str = "Redis does not answer") -> None:
        if not self.answer.done():
            self.answer.set_exception(Unavailable(why))

    @property
    def wanted(self) -> bool:
        return not self.answer.done() or (self.insist and time.monotonic() < self.began + _INSIST_SECONDS)


# Takes the batch, its serial number, the monotonic time after which it must do nothing, whether it is a repeat and
# whether it claims the next turn. Returns the entries that were guessed wrong, or raises Unavailable.
Deliver = Callable[[Batch, int, float, bool, bool], Awaitable[dict[str, Entry]]]


class BatchQueue:
    def __init__(
        self, new_batch: Callable[[dict[str, Entry]], Batch], deliver: Deliver, serial: Callable[[], int]
    ) -> None:
        self._new_batch = new_batch
        self._deliver = deliver
        self._serial = serial
        self._queue: deque[Request] = deque()
        self._arrived = asyncio.Event()
        self._failing = False

    def add(self, request: Request) -> None:
        if self._failing:
            self._queue = deque(each for each in self._queue if each.wanted)
            self._arrived.set()
        self._queue.append(request)

    async def run_until_empty(self) -> None:
        learned: dict[str, Entry] = {}
        while self._queue:
            batch, requests = self._new_batch(learned), []
            while self._queue and not batch.full:
                if (request := self._queue.popleft()).wanted:
                    requests.append(request)
                    batch.add(request.plan)
            if not requests:
                return
            learned = await self._send(batch, requests)
            self._queue.extendleft(reversed([*filter(None, map(self._conclude, requests, batch.drafts))]))

    async def _send(self, batch: Batch, requests: list[Request]) -> dict[str, Entry]:
        deadline = min(time.monotonic() if each.insist else each.began for each in requests) + PATIENCE_SECONDS
        wants_turn = any(each.losses >= _LOSSES_BEFORE_CLAIMING for each in requests)
        send = partial(self._deliver, batch, self._serial(), deadline)
        with suppress(Unavailable):  # Often only a connection that the server has closed, so try again at once.
            return await send(False, wants_turn)
        self._failing = True
        while True:
            self._arrived.clear()
            waiting = [*requests, *self._queue]
            try:
                learned = await send(True, wants_turn)
            except Unavailable as cause:
                for request in waiting:
                    request.give_up(str(cause))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._arrived.wait(), _RETRY_SECONDS)
            else:
                self._failing = False
                return learned

    def _conclude(self, request: Request, draft: Draft) -> Request | None:
        """Returns what is left to do."""
        if draft.verdict is Verdict.AGAIN:
            request.losses += 1
            return request
        if not request.answer.done():
            if draft.raised:
                request.answer.set_exception(draft.raised)
            else:
                request.answer.set_result((draft.outcome, draft.txn))
        elif (undo := request.undo) and draft.verdict is Verdict.DONE and not draft.raised:
            return Request(lambda txn: undo(txn, draft.outcome), request.answer, True, None, time.monotonic())
        return None
