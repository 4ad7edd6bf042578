"""What is broken, and when. Each part has a schedule of its own, so faults overlap.

A fault is due at a count of calls and not at a time, so a faster machine gets just as many.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from benchmarks.faults import upstream
from benchmarks.faults.evidence import Outage
from benchmarks.faults.fleet import Fleet
from benchmarks.faults.long_work import LongWork
from tests.support.waiting import until

REPLICA_KILLED = "replica killed"
REDIS_KILLED = "Redis killed"
REDIS_FROZEN = "Redis frozen"
POSTGRES_STOPPED = "PostgreSQL stopped"
OUTAGES = (REPLICA_KILLED, REDIS_KILLED, REDIS_FROZEN, POSTGRES_STOPPED)

CALLS_PER_ROUND = 2000


@dataclass(frozen=True)
class Strike:
    after_calls: int
    kind: str
    seconds: float
    pick: int  # Of the replica.


def schedules(seed: int, calls: int) -> list[list[Strike]]:
    """Each round has each kind of fault once."""
    draw, rounds = random.Random(f"{seed} faults"), max(1, calls // CALLS_PER_ROUND)
    parts = [
        {REPLICA_KILLED: (0, 1)},
        # A freeze outlasts a call's timeout, and some outlast the timeout of the gateway's sockets too.
        {REDIS_KILLED: (0.2, 1.5), REDIS_FROZEN: (1, 3)},
        {POSTGRES_STOPPED: (1, 4)},
        dict.fromkeys(upstream.FAULTS, (0.1, 0.4)),
    ]
    planned = []
    for lengths in parts:
        kinds = [kind for _ in range(rounds) for kind in draw.sample(list(lengths), len(lengths))]
        step = 0.9 * calls / len(kinds)
        marks = [int(0.05 * calls + (n + draw.random()) * step) for n in range(len(kinds))]
        planned.append(
            [
                Strike(mark, kind, draw.uniform(*lengths[kind]), draw.randrange(1000))
                for mark, kind in zip(marks, kinds, strict=True)
            ]
        )
    return planned


class Chaos:
    def __init__(self, fleet: Fleet, service: upstream.Upstream, long_work: LongWork) -> None:
        self._long_work = long_work
        self._fleet = fleet
        self._service = service

    async def follow(self, schedule: list[Strike]) -> None:
        evidence = self._fleet.evidence
        for strike in schedule:
            await until(lambda due=strike.after_calls: len(evidence.answers) >= due, timeout=None)
            if strike.kind in upstream.FAULTS:
                await self._flap(strike)
                continue
            begin, end = await self._ends_of(strike)
            began = time.monotonic()
            await begin()
            await asyncio.sleep(strike.seconds)
            await end()
            evidence.outages.append(Outage(strike.kind, began, time.monotonic()))

    async def _ends_of(self, strike: Strike) -> list[Callable[[], Awaitable[object]]]:
        fleet = self._fleet
        if strike.kind == REPLICA_KILLED:
            replica = fleet.replicas[strike.pick % len(fleet.replicas)]
            killed = await self._long_work.start_on(replica.url)

            async def kill() -> None:
                killed.set()  # Nothing else runs before the signal is sent.
                await fleet.kill(replica)

            return [kill, replica.restart]
        blocking = {
            REDIS_KILLED: (fleet.redis.kill, fleet.redis.start),
            REDIS_FROZEN: (fleet.redis.freeze, fleet.redis.thaw),
            POSTGRES_STOPPED: (fleet.postgres.stop, fleet.postgres.start),
        }
        return [partial(asyncio.to_thread, step) for step in blocking[strike.kind]]

    async def _flap(self, strike: Strike) -> None:
        """Timed from the first request that it hits, since none may come while Redis is out."""
        self._service.struck.clear()
        self._service.fault = strike.kind
        await until(self._service.struck.is_set, timeout=60)
        await asyncio.sleep(strike.seconds)
        self._service.fault = None
