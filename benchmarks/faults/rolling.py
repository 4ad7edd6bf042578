"""A rolling restart under load."""

import asyncio
import random
import time
from itertools import count, product

from benchmarks.faults import deployment
from benchmarks.faults.balancer import Balancer
from benchmarks.faults.client import DOORS, Client, Work, open_session
from benchmarks.faults.evidence import Evidence, Outage
from benchmarks.faults.fleet import REPLICAS, Fleet, open_fleet
from benchmarks.faults.upstream import Upstream, serving
from tests.support.waiting import until

KINDS_OF_CALL = list(product(DOORS, ("look_up", "note")))
_QUICK_AGENTS = 6
_SLOW_EVERY_SECONDS = 0.1
_PAST_LINGER_SECONDS = 1  # So that slow calls are still running when their replica stops listening.


class Load:
    def __init__(self, client: Client, url: str, seed: int) -> None:
        self._client = client
        self._url = url
        self._random = random.Random(f"{seed} load")
        self._refs = count()
        self.wanted = True

    async def quick(self) -> None:
        while self.wanted:
            await self._call(*self._random.choice(KINDS_OF_CALL), self._random.random() / 20)

    async def slow(self, seconds: float) -> None:
        async with asyncio.TaskGroup() as group:
            while self.wanted:
                for door, tool in self._random.sample(KINDS_OF_CALL, len(KINDS_OF_CALL)):
                    group.create_task(self._call(door, tool, seconds))
                await asyncio.sleep(_SLOW_EVERY_SECONDS)

    async def _call(self, door: str, tool: str, seconds: float) -> None:
        ref = next(self._refs)
        arguments = {"ref": str(ref), "agent": "alice", "run": f"run-{ref // 20}", "seconds": seconds}
        await self._client.call(self._url, door, Work(tool, arguments))


async def run_rolling_restart(seed: int, linger: int) -> Evidence:
    """Each outage is named by its replica's number, and lasts from SIGTERM until that process has ended."""
    evidence = Evidence()
    async with (
        serving(Upstream(evidence.receipts, seed).handle) as upstream_url,
        open_fleet(evidence, linger=linger, **deployment.files(upstream_url, [], timeout=30)) as fleet,
        open_session() as session,
        serving((balancer := Balancer(fleet.replicas, session)).handle) as url,
    ):
        load = Load(Client(session, evidence.answers), url, seed)
        async with asyncio.TaskGroup() as group:
            watches = [group.create_task(balancer.watch(number)) for number in range(REPLICAS)]
            await until(lambda: len(balancer.ready) == REPLICAS)
            agents = [load.slow(linger + _PAST_LINGER_SECONDS), *(load.quick() for _ in range(_QUICK_AGENTS))]
            working = [group.create_task(agent) for agent in agents]
            await _restart_each(fleet, balancer)
            load.wanted = False
            await asyncio.wait(working)
            for watch in watches:
                watch.cancel()
        await fleet.stop_and_read_log()
    return evidence


async def _restart_each(fleet: Fleet, balancer: Balancer) -> None:
    await asyncio.sleep(_PAST_LINGER_SECONDS)  # For slow calls to gather.
    for number, replica in enumerate(fleet.replicas):
        began = time.monotonic()
        await fleet.terminate(replica)
        fleet.evidence.outages.append(Outage(str(number), began, time.monotonic()))
        await replica.restart()
        await until(lambda: len(balancer.ready) == REPLICAS)
