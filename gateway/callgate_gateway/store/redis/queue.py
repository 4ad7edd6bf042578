"""One scope's transactions, sent to Redis a batch at a time.

A batch whose reply is lost is sent again until one comes, and nothing follows it meanwhile. The script knows a repeat
by its serial number. So each transaction's fate is learned in the end, even after its caller has timed out.

Only Redis's silence times a caller out. Queueing and lost races do not: the oldest transaction gets the next turn.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import Transaction
from callgate_gateway.store.redis.batch import Answer, Attempt, Batch, CommitStatus

TIMEOUT_SECONDS = 0.8
NO_ANSWER = "Redis does not answer"
_TICK_SECONDS = 0.01
_MAX_TICK_SECONDS = 0.025  # A longer tick means that this process was not listening, which is no fault of Redis.
_INSIST_SECONDS = 3600
_RETRY_SECONDS = 0.25
_TURN_POLL_SECONDS = 0.01
_CONFLICTS_BEFORE_CLAIMING = 2


@dataclass(slots=True)
class Request:
    transaction: Callable[[Transaction], Any]
    answer: Answer[Any]
    insist: bool
    began: float
    conflicts: int = 0
    queued_at: float = 0  # By the queue's count of time spent listening.

    def give_up(self, why: str) -> None:
        if not self.answer.done():
            self.answer.set_exception(Unavailable(why))

    @property
    def wanted(self) -> bool:
        return not self.answer.done() or (self.insist and time.monotonic() < self.began + _INSIST_SECONDS)


@dataclass(slots=True)
class Connections:
    """Shared by all the queues of a store."""

    free: asyncio.Semaphore
    last_reply: float = 0


# Takes the batch, the monotonic time after which it must do nothing, whether it is a repeat and, if it claims the next
# turn, the time since which it has waited. Fills in the batch, or raises Unavailable.
Deliver = Callable[[Batch, float, bool, float | None], Awaitable[None]]


class BatchQueue:
    def __init__(self, new_batch: Callable[[Batch | None], Batch], deliver: Deliver, connections: Connections) -> None:
        self._new_batch = new_batch
        self._deliver = deliver
        self._connections = connections
        self._queue: deque[Request] = deque()
        self._sending: list[Request] = []
        self._arrived = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._failing = self._needs_connection = False
        self._listened = self._silent_since = self._last_tick = 0.0

    def add(self, request: Request) -> None:
        if self._failing:
            self._queue = deque(each for each in self._queue if each.wanted)
            self._arrived.set()
        request.queued_at = self._listened
        self._queue.append(request)

    async def run_until_empty(self) -> None:
        batch = None
        while self._queue:
            batch, self._sending = self._new_batch(batch), []
            while self._queue and not batch.full:
                if (request := self._queue.popleft()).wanted:
                    self._sending.append(request)
                    batch.add(request.transaction)
            if not self._sending:
                return
            self._silent_since = self._listened
            self._listen()
            await self._send_until_answered(batch)
            self._queue.extendleft(reversed([*filter(None, map(self._conclude, self._sending, batch.attempts))]))
            batch.attempts.clear()  # Each refers to its batch, and such a cycle would wait for a full collection.
            self._silent_since = self._listened
            if batch.must_wait:
                await asyncio.sleep(_TURN_POLL_SECONDS)

    def close(self) -> None:
        """Wakes any callers that are left, as when the store closes during an outage."""
        if self._timer:
            self._timer.cancel()
        for request in chain(self._sending, self._queue):
            request.give_up(NO_ANSWER)

    def _listen(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._last_tick = time.monotonic()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._listened += min(time.monotonic() - self._last_tick, _MAX_TICK_SECONDS)
        if self._needs_connection and self._connections.last_reply > self._last_tick:
            self._silent_since = self._listened
        if self._silent_since <= (cutoff := self._listened - TIMEOUT_SECONDS):
            for request in chain(self._sending, self._queue):
                if request.queued_at <= cutoff:
                    request.give_up(NO_ANSWER)
        self._listen()

    async def _send_until_answered(self, batch: Batch) -> None:
        with suppress(Unavailable):  # Often only a connection that the server has closed, so try again at once.
            await self._send(batch, repeated=False)
            return
        self._failing = True
        while self._failing:
            self._arrived.clear()
            waiting = [*self._sending, *self._queue]
            try:
                await self._send(batch, repeated=True)
                self._failing = False
            except Unavailable as cause:
                if str(cause) != NO_ANSWER:  # The client's own timeout also fires when this process stalls.
                    for request in waiting:
                        request.give_up(str(cause))
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._arrived.wait(), _RETRY_SECONDS)

    async def _send(self, batch: Batch, *, repeated: bool) -> None:
        self._needs_connection = True
        async with self._connections.free:
            self._needs_connection = False
            # No caller times out before this, so Redis applies nothing for one that has.
            deadline = self._last_tick + TIMEOUT_SECONDS - (self._listened - self._silent_since)
            if (repeated or self._listened) and not all(each.wanted for each in self._sending):
                deadline = 0  # One gave up since the batch was built. The rest go in the next.
            losers = [each.began for each in self._sending if each.conflicts >= _CONFLICTS_BEFORE_CLAIMING]
            await self._deliver(batch, deadline, repeated, min(losers, default=None))
        self._connections.last_reply = time.monotonic()

    def _conclude(self, request: Request, attempt: Attempt) -> Request | None:
        """Returns what is left to do."""
        if attempt.status is CommitStatus.CONFLICT:
            request.conflicts += 1
            return request
        if not request.answer.done():
            if attempt.raised:
                request.answer.set_exception(attempt.raised)
            else:
                request.answer.set_result((attempt.outcome, attempt.txn))
        elif (undo := attempt.txn.undo) and attempt.status is CommitStatus.COMMITTED and not attempt.txn.dry_run:
            return Request(undo, request.answer, True, time.monotonic())
        return None
