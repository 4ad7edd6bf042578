"""Running a whole suite."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from callgate_gateway.analysis.evaluation.conversation import Conversation, check_plan
from callgate_gateway.analysis.evaluation.figures import Trial
from callgate_gateway.analysis.evaluation.gateway import Gateway, accepted, writes_among
from callgate_gateway.analysis.evaluation.marks import Mark
from callgate_gateway.analysis.evaluation.model import Fatal, Json, Model, Outage
from callgate_gateway.analysis.evaluation.suite import Task
from callgate_gateway.core.errors import shorten
from callgate_gateway.policy.matching import matches
from callgate_registry.files import Problem, Source
from callgate_registry.schemas import Schema, SchemaError, pointer_steps

_OUTAGES_IN_A_ROW = 3
_KEPT_CHARS = 10_000


@dataclass(frozen=True)
class Result:
    mark: Mark
    trial: Trial
    detail: str | None  # Why it failed, or was not judged.
    answer: str
    calls: list[Json]  # Without their results, which the audit log has.


@dataclass
class Evaluation:
    name: str
    tasks: list[Task]
    tools: dict[str, Json]  # What the key could call when the user agreed to begin.
    repeats: int = 1
    parallel: int = 1
    max_turns: int = 30
    seed: int | None = None

    results: list[Result] = field(default_factory=list)
    stopped: str | None = None  # Why it ended early.
    _outages: int = 0
    _schemas: dict[str, Schema | None] = field(default_factory=dict)

    async def review(self, gateway: Gateway) -> list[Problem]:
        """Has the gateway check each plan and check, in runs that make no call."""
        if await gateway.has_run(Mark(self.name, self.tasks[0].id, 1).run_id):
            raise Fatal(f'there is already an evaluation named "{self.name}"; choose another --name')
        problems: list[Problem] = []
        for task in self.tasks:
            # Never the same twice, since a suite that is corrected runs again under its name.
            run_id = f"{Mark(self.name, task.id, 0).check_run_id}:{secrets.token_hex(4)}"
            if task.plan:
                problems += await _faults(gateway, f"{run_id}p", task.plan, task.tools, task.source, 0)
            if task.check:
                problems += await _faults(gateway, f"{run_id}c", check_plan(task), None, task.source, 2)
        return problems

    async def run(self, gateway: Gateway, model: Model, on_result: Callable[[Result], None]) -> None:
        """Every task runs once before any runs again, so an evaluation that is cut short is still a fair sample."""
        offered = await gateway.tools("openai")
        waiting = ((task, repeat) for repeat in range(1, self.repeats + 1) for task in self.tasks)
        async with asyncio.TaskGroup() as workers:
            for _ in range(self.parallel):
                workers.create_task(self._work(waiting, gateway, model, offered, on_result))

    async def _work(
        self,
        waiting: Iterator[tuple[Task, int]],
        gateway: Gateway,
        model: Model,
        offered: list[Json],
        on_result: Callable[[Result], None],
    ) -> None:
        for task, repeat in waiting:
            if self.stopped:
                return
            mark, seed = Mark(self.name, task.id, repeat), None if self.seed is None else self.seed + repeat - 1
            tools = [tool for tool in offered if task.tools is None or matches(task.tools, tool["function"]["name"])]
            talk = Conversation(
                gateway, model, task, mark, tools, lambda name: self._schema_of(gateway, name), self.max_turns, seed
            )
            try:
                await talk.run()
                self._outages = 0
            except Outage as outage:
                self._outages += 1
                talk.detail, talk.cause = str(outage), None
                if isinstance(outage, Fatal) or self._outages >= _OUTAGES_IN_A_ROW:
                    self.stopped = str(outage)
            calls = [{key: call[key] for key in ("tool", "args", "outcome")} for call in talk.calls]
            self.results.append(Result(mark, talk.trial(), talk.detail, shorten(talk.answer, _KEPT_CHARS), calls))
            on_result(self.results[-1])

    async def _schema_of(self, gateway: Gateway, name: str) -> Schema | None:
        # The files may have changed while the model was thinking: a tool may be new, or no longer a read.
        was_write = name in self.tools and writes_among({name: self.tools[name]})
        if not was_write and await gateway.is_write(name):
            raise Fatal(f"the model asked for {name}, a write that the key could not make when this began")
        if name in self.tools and name not in self._schemas:
            self._schemas[name] = None
            with suppress(SchemaError):
                self._schemas[name] = Schema(self.tools[name]["input_schema"])
        return self._schemas.get(name)


async def _faults(
    gateway: Gateway, run_id: str, plan: list[Json], tools: tuple[str, ...] | None, task: Source, depth: int
) -> list[Problem]:
    """`depth` is how many steps of a fault's path lead only to the plan that was made around a check."""
    answer = await gateway.open_run(run_id, plan=plan, tools=tools)
    problems = []
    for violation in answer.get("error", {}).get("violations", ()):
        steps = list(pointer_steps(violation["path"]))[depth:]
        place = task.at(*(int(step) if step.isdecimal() else step for step in steps))
        problems.append(place.error(f"{'.'.join(steps) or 'check'}: {violation['message']}"))
    if not problems:
        accepted(answer)
        await gateway.end(run_id, "cancelled")
    return problems
