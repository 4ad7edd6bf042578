"""A rolling restart under load."""

import asyncio
import random
import time
from itertools import count, product

from benchmarks.faults import deployment
from benchmarks.faults.balancer import Balancer
from benchmarks.faults.client import PROTOCOLS, Client, Work, open_session
from benchmarks.faults.evidence import Evidence, Outage, Receipt
from benchmarks.faults.fleet import REPLICAS, Fleet, open_fleet
from benchmarks.faults.upstream import Upstream, serving
from tests.support.waiting import until

KINDS_OF_CALL = list(product(PROTOCOLS, ("look_up", "note")))
_QUICK_AGENTS = 8
_PAST_LINGER_SECONDS = 1  # So that slow calls are still running when their replica stops listening.


class Load:
    def __init__(self, client: Client, url: str, receipts: list[Receipt], seed: int) -> None:
        self._receipts = receipts
        self._client = client
        self._url = url
        self._random = random.Random(f"{seed} load")
        self._refs = count()
        self.wanted = True

    async def quick(self) -> None:
        while self.wanted:
            await self._call(*self._random.choice(KINDS_OF_CALL), self._random.random() / 20)

    async def start_slow(self, group: asyncio.TaskGroup, seconds: float) -> None:
        """Several of each kind in a row, so that every replica gets some. Returns once they are all under way."""
        receipts, seen = self._receipts, len(self._receipts)
        calls = [group.create_task(self._call(*kind, seconds)) for kind in KINDS_OF_CALL for _ in range(2 * REPLICAS)]

        def under_way() -> bool:
            arrived = sum(receipt.arguments["seconds"] == seconds for receipt in receipts[seen:])
            return arrived + sum(call.done() for call in calls) >= len(calls)

        await until(under_way)

    async def _call(self, protocol: str, tool: str, seconds: float) -> None:
        ref = next(self._refs)
        arguments = {"ref": str(ref), "agent": "alice", "run": f"run-{ref // 20}", "seconds": seconds}
        await self._client.call(self._url, protocol, Work(tool, arguments))


async def run_rolling_restart(seed: int, linger: int) -> Evidence:
    """Each outage is named by its replica's number, and lasts from SIGTERM until that process has ended."""
    evidence = Evidence()
    async with (
        serving(Upstream(evidence.receipts, seed).handle) as upstream_url,
        open_fleet(evidence, linger=linger, **deployment.files(upstream_url, [], timeout=30)) as fleet,
        open_session() as session,
        serving((balancer := Balancer(fleet.replicas, session)).handle) as url,
    ):
        load = Load(Client(session, evidence.answers), url, evidence.receipts, seed)
        async with asyncio.TaskGroup() as group:
            watches = [group.create_task(balancer.watch(number)) for number in range(REPLICAS)]
            await until(lambda: len(balancer.ready) == REPLICAS)
            working = [group.create_task(load.quick()) for _ in range(_QUICK_AGENTS)]
            for number in range(REPLICAS):
                await load.start_slow(group, linger + _PAST_LINGER_SECONDS)
                await _restart(fleet, number)
                await until(lambda: len(balancer.ready) == REPLICAS)
            load.wanted = False
            await asyncio.wait(working)
            for watch in watches:
                watch.cancel()
        await fleet.stop_and_read_log()
    return evidence


async def _restart(fleet: Fleet, number: int) -> None:
    began = time.monotonic()
    await fleet.terminate(fleet.replicas[number])
    fleet.evidence.outages.append(Outage(str(number), began, time.monotonic()))
    await fleet.replicas[number].restart()
