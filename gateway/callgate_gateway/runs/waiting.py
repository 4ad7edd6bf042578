"""The requests that this process holds open until something happens, and the cap on them."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from callgate_gateway.config.settings import ApprovalSettings
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import Clock, timestamp
from callgate_gateway.core.errors import Unavailable, shorten
from callgate_gateway.resilience.bulkhead import HELD_PER_FREE
from callgate_gateway.store.wakeups import Wakeups

T = TypeVar("T")

BYTES_PER_PLACE = 16 << 10
RECHECK_SECONDS = 15  # A replica may die between storing a change and signalling it.
_WAITERS_AT_FULL_RATE = 1000


def run_signal(agent: str, run_id: str) -> str:
    """Sent when the run ends or is paused."""
    return f"run\n{agent}\n{run_id}"


class Waiter(Struct, eq=False):
    call: Call
    call_id: str | None
    waits_for: str
    since: float
    seconds: float

    def to_json(self) -> dict[str, Any]:
        call = self.call
        about = {"agent": call.agent.name, "run_id": call.run_id, "tool": shorten(call.tool_name, 200)}
        times = {"since": timestamp(self.since), "until": timestamp(self.since + self.seconds)}
        return {"call_id": self.call_id, **about, "waits_for": self.waits_for, **times}


class Waiting:
    def __init__(self, wakeups: Wakeups, clock: Clock, settings: Callable[[], ApprovalSettings]) -> None:
        self.wakeups = wakeups
        self.waiters: dict[Waiter, None] = {}  # The oldest is first.
        self._clock = clock
        self._settings = settings
        self._places: Counter[str] = Counter()  # By agent.
        self._taken = 0
        self._is_stopping = False

    async def until(
        self,
        call: Call,
        name: str,
        check: Callable[[], Awaitable[T | None]],
        seconds: float,
        also: Collection[str] = (),
        call_id: str | None = None,
    ) -> T | None:
        """The first thing other than None that `check` gives. It runs at once, and at each signal of `name` or `also`.

        None if the time is up, the caller has hung up, the gateway is stopping, or there is no room to wait.
        Only the first check raises Unavailable: a wait outlasts an outage.
        """
        loop, caller = asyncio.get_running_loop(), call.caller
        deadline, places = loop.time() + seconds, 1 + call.size_bytes // BYTES_PER_PLACE
        if seconds <= 0 or not self._has_room(call.agent.name, places):
            return await check()
        waiter = Waiter(call, call_id or call.id or None, name, self._clock.now(), seconds)
        self.waiters[waiter] = None
        self._count(call.agent.name, places)
        try:
            with self.wakeups.listening((name, *also)) as woken:
                caller.on_hang_up = woken.set
                found = await check()
                while found is None and not (self._is_stopping or caller.has_hung_up) and loop.time() < deadline:
                    timer = loop.call_later(min(deadline - loop.time(), self._recheck_seconds()), woken.set)
                    await woken.wait()
                    timer.cancel()
                    woken.clear()
                    if not (self._is_stopping or caller.has_hung_up):
                        with suppress(Unavailable):
                            found = await check()
                return found
        finally:
            caller.on_hang_up = None
            del self.waiters[waiter]
            self._count(call.agent.name, -places)

    def stop(self) -> None:
        """Ends every wait, and each later one after its first check."""
        self._is_stopping = True
        self.wakeups.wake_all()
        self.wakeups.close()

    def _recheck_seconds(self) -> float:
        return RECHECK_SECONDS * max(1, len(self.waiters) / _WAITERS_AT_FULL_RATE) * random.uniform(0.5, 1)

    def _has_room(self, agent: str, places: int) -> bool:
        free, held = self._settings().max_waiting - self._taken, self._places[agent]
        is_within_share = not held or held + places <= HELD_PER_FREE * (free - places)
        return places <= free and is_within_share and not self._is_stopping

    def _count(self, agent: str, places: int) -> None:
        self._taken += places
        self._places[agent] += places
        if not self._places[agent]:
            del self._places[agent]
