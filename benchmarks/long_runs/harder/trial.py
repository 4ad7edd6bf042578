"""Running one arm on a set of tasks."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

import aiohttp

from benchmarks.long_runs.arms import open_gateway
from benchmarks.long_runs.harder import agent, gateway
from benchmarks.long_runs.harder.clients import BlindClient, CarefulClient
from benchmarks.long_runs.harder.judge import Outcome, judge
from benchmarks.long_runs.harder.service import Service
from benchmarks.long_runs.harder.tasks import Task
from benchmarks.long_runs.service import serving
from benchmarks.long_runs.trial import TASKS_AT_ONCE

Arm = Callable[[str], AbstractAsyncContextManager[agent.Tools]]  # Takes the tool service's URL.


@asynccontextmanager
async def _direct(client: Callable[[aiohttp.ClientSession], agent.Tools], url: str) -> AsyncIterator[agent.Tools]:
    async with aiohttp.ClientSession(url) as http:
        yield client(http)


@asynccontextmanager
async def _through_callgate(url: str) -> AsyncIterator[agent.Tools]:
    async with open_gateway(url, gateway.definitions()) as http:
        yield gateway.Callgate(http)


ARMS: dict[str, Arm] = {
    "Blind retries": partial(_direct, BlindClient),
    "Careful, but trusts a 200": partial(_direct, partial(CarefulClient, reads_back=False)),
    "Careful client": partial(_direct, CarefulClient),
    "Callgate": _through_callgate,
}


async def run_trial(arm: Arm, tasks: list[Task]) -> list[Outcome]:
    service, slots = Service(tasks), asyncio.Semaphore(TASKS_AT_ONCE)

    async def attempt(number: int, task: Task) -> agent.Claim:
        async with slots:
            return await agent.work(tools, task, f"task-{number}")

    async with serving(service.handle) as url, arm(url) as tools:
        claims = await asyncio.gather(*(attempt(number, task) for number, task in enumerate(tasks)))
    # Judged once the arm has stopped, so that a write which it sends late still counts.
    return [
        judge(claim, [service.records[step.meant["item"]] for step in task])
        for claim, task in zip(claims, tasks, strict=True)
    ]
