"""The fault run."""

import asyncio

from benchmarks.faults import deployment
from benchmarks.faults.agents import Agent
from benchmarks.faults.chaos import Chaos, schedules
from benchmarks.faults.client import Client, Work, open_session
from benchmarks.faults.evidence import SUCCESS, Evidence
from benchmarks.faults.fleet import Fleet, open_fleet
from benchmarks.faults.long_work import LongWork
from benchmarks.faults.upstream import Upstream, serving
from tests.support.waiting import until

AGENTS_AT_ONCE = 24
_TOOL_TIMEOUT_SECONDS = 2
_RESUMING_SECONDS = 120


async def run_faults(seed: int, calls: int, *, sees_through: bool = True) -> Evidence:
    """Goes on until there have been that many calls and every fault has ended.

    With `sees_through`, work that a kill cut off must then end too, which waits for the dead replica's hold to lapse.
    """
    evidence = Evidence()
    service = Upstream(evidence.receipts, seed)
    async with serving(service.handle) as url, open_session() as session:
        files = deployment.files(url, deployment.limits_for(calls), _TOOL_TIMEOUT_SECONDS)
        async with open_fleet(evidence, **files) as fleet:
            client = Client(session, evidence.answers)
            async with asyncio.TaskGroup() as group:
                long_work = LongWork(seed, fleet, client, service, group)
                chaos = Chaos(fleet, service, long_work)
                faults = [group.create_task(chaos.follow(schedule)) for schedule in schedules(seed, calls)]

                def done() -> bool:
                    return len(evidence.answers) >= calls and all(task.done() for task in faults)

                for number in range(AGENTS_AT_ONCE):
                    group.create_task(Agent(number, seed, fleet, client).work_until(done))
                await until(done, timeout=None)
                await asyncio.wait(long_work.tasks, timeout=_RESUMING_SECONDS if sees_through else 0)
                long_work.wanted = False
            if not sees_through:
                evidence.unfinished.clear()
            await _check_recovery(fleet, client)
            await fleet.stop_and_read_log()
    return evidence


async def _check_recovery(fleet: Fleet, client: Client) -> None:
    for number, replica in enumerate(fleet.replicas):
        work = Work("note", {"ref": f"last-{number}", "agent": "alice", "run": "last"}, f"last-{number}")

        async def serves(url: str = replica.url, work: Work = work) -> bool:
            return (await client.call(url, "HTTP", work)).code == SUCCESS

        try:
            await until(serves)
        except TimeoutError:
            fleet.evidence.replica_problems.append(f"replica {number} did not recover: {replica.output[-2000:]}")
