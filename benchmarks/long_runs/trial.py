"""Running one arm on a set of tasks, and judging it."""

import asyncio
from dataclasses import dataclass

from benchmarks.long_runs.agent import Agent
from benchmarks.long_runs.arms import Arm
from benchmarks.long_runs.service import Service, serving
from benchmarks.long_runs.tasks import Task

TASKS_AT_ONCE = 50


@dataclass(frozen=True)
class Outcome:
    finished: bool
    duplicates: int
    wasted_calls: int
    extra_calls: int

    @property
    def clean(self) -> bool:
        return self.finished and not self.duplicates


async def run_trial(arm: Arm, tasks: list[Task]) -> list[Outcome]:
    service, slots = Service(tasks), asyncio.Semaphore(TASKS_AT_ONCE)

    async def attempt(number: int, task: Task) -> Outcome:
        agent = Agent(send, f"task-{number}")
        async with slots:
            await agent.work(task)
        done = [(step, service.done[step.meant["item"]]) for step in task]
        finished = all(times for _, times in done)
        return Outcome(
            finished,
            duplicates=sum(times - 1 for step, times in done if step.tool.writes and times),
            wasted_calls=service.requests[number] - (len(task) if finished else 0),
            extra_calls=agent.extra_calls,
        )

    async with serving(service.handle) as url, arm(url) as send:
        return await asyncio.gather(*(attempt(number, task) for number, task in enumerate(tasks)))
