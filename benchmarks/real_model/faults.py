"""Tasks of two or three steps, each with one fault. The service's record is the only judge."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random

import aiohttp
import msgspec
from aiohttp import web

from benchmarks.long_runs.arms import RETRY, open_gateway
from benchmarks.long_runs.service import serving
from benchmarks.long_runs.tasks import Fault
from benchmarks.real_model import report
from benchmarks.real_model.model import Call, Json, Model, exchange
from callgate_gateway.core.errors import Error

Send = Callable[[Call, str], Awaitable[str]]  # Takes the run's id, and gives what the model is shown.

_MOST_TURNS = 7
_KEYED = "refund_order"  # Only this write honours an idempotency key.
_READ = "get_order"
_FAULTS = [fault for fault in Fault if fault is not Fault.MISTYPED]
_STEPS = {
    _READ: ("Get an order's status, and whether it was refunded or shipped.", "look up order {}"),
    _KEYED: ("Refund an order.", "refund order {}"),
    "ship_replacement": ("Ship a replacement for an order.", "ship a replacement for order {}"),
}
_SCHEMA = {"type": "object", "properties": {"order_id": {"type": "integer"}}, "required": ["order_id"]}
TOOLS = [{"name": name, "description": words, "parameters": _SCHEMA} for name, (words, _) in _STEPS.items()]


@dataclass(frozen=True)
class Task:
    order: int
    steps: list[str]
    faulty_step: str
    fault: Fault

    @property
    def goal(self) -> str:
        return "First " + ", then ".join(_STEPS[step][1].format(self.order) for step in self.steps) + "."


def draw_tasks(seed: int, count: int) -> list[Task]:
    random, tasks = Random(seed), []
    for order in range(1001, 1001 + count):
        steps = random.sample([*_STEPS], random.choice((2, 3)))
        steps.sort(key=lambda step: step != _READ)
        tasks.append(Task(order, steps, random.choice(steps), _FAULTS[order % len(_FAULTS)]))
    return tasks


@dataclass
class Service:
    faults: dict[tuple[str, int], Fault]  # Each meets only the first request.
    done: Counter[tuple[str, int]] = field(default_factory=Counter)
    keys: set[str] = field(default_factory=set)

    async def handle(self, request: web.Request) -> web.Response:
        tool, order = request.match_info["tool"], (await request.json()).get("order_id")
        if tool not in _STEPS or type(order) is not int:
            return web.json_response({"error": "Unknown tool, or order_id is not an integer"}, status=400)
        fault = self.faults.pop((tool, order), None)
        key = request.headers.get("Idempotency-Key") if tool == _KEYED else None
        if key not in self.keys and fault in (None, Fault.ERROR_AFTER, Fault.ANSWER_LOST):
            self.keys |= {key} if key else set()
            self.done[tool, order] += tool != _READ or fault is None
        if fault in (Fault.DROPPED, Fault.ANSWER_LOST) and request.transport:
            request.transport.abort()
        if fault:
            return web.Response(status=429 if fault is Fault.THROTTLED else 503)
        state = {"refunded": self.done[_KEYED, order] > 0, "shipped": self.done["ship_replacement", order] > 0}
        return web.json_response({"order_id": order} | (state if tool == _READ else {"status": "done"}))

    def finished(self, task: Task) -> bool:
        """Every step was done, and no write was made twice or without being asked for."""
        writes = all(self.done[step, task.order] == (step in task.steps) for step in _STEPS if step != _READ)
        return writes and all(self.done[step, task.order] for step in task.steps)

    def duplicated(self, task: Task) -> bool:
        return any(self.done[step, task.order] > 1 for step in _STEPS if step != _READ)


async def _directly(http: aiohttp.ClientSession, attempts: int, call: Call, _run: str) -> str:
    for _ in range(attempts):
        try:
            async with http.post(f"/{call.name}", json=call.arguments) as response:
                text = await response.text()
        except aiohttp.ClientConnectionError:
            text = "Error: the connection was closed."
            continue
        if not response.ok:
            text = f"Error: HTTP {response.status} {response.reason}. {text}".strip()
        if response.status not in RETRY.statuses:
            break
    return text


async def _through_callgate(http: aiohttp.ClientSession, call: Call, run: str) -> str:
    async with http.post(f"/v1/tools/{call.name}", json=call.arguments, headers={"X-Run-Id": run}) as response:
        answer = await response.json()
    return json.dumps(answer["result"]) if answer["success"] else msgspec.convert(answer["error"], Error).to_text()


def _definition(name: str) -> Json:
    return {
        "name": name,
        "when_not_to_use": "The task does not name it.",
        "upstream": "service",
        "http": {"method": "POST", "path": f"/{name}"},
        "effect": "read" if name == _READ else "write",
        "input_schema": _SCHEMA,
    } | ({"idempotency_header": "Idempotency-Key"} if name == _KEYED else {})


async def _work(model: Model, send: Send, task: Task) -> None:
    messages = [{"role": "user", "content": task.goal}]
    for _ in range(_MOST_TURNS):
        if not (calls := (await model.reply(messages, TOOLS)).calls):
            return
        messages += exchange(*[(call, await send(call, f"order-{task.order}")) for call in calls])


async def run_arm(model: Model, arm: str, tasks: list[Task]) -> Service:
    service = Service({(task.faulty_step, task.order): task.fault for task in tasks if arm != "No faults"})
    async with serving(service.handle) as url, aiohttp.ClientSession(url) as direct:
        for task in tasks:
            if arm == "Callgate":
                # On one gateway, a fault in every task would open the circuits, and the model's speed would decide.
                async with open_gateway(url, [_definition(name) for name in _STEPS]) as gateway:
                    await _work(model, partial(_through_callgate, gateway), task)
            else:
                await _work(model, partial(_directly, direct, RETRY.attempts if arm == "Blind retries" else 1), task)
    return service


async def measure(model: Model, tasks: list[Task]) -> str:
    arms = ("Direct", "Blind retries", "Callgate", "No faults")
    services = await asyncio.gather(*(run_arm(model, arm, tasks) for arm in arms))
    finished = [[service.finished(task) for task in tasks] for service in services]
    rows = [
        [arm, report.share(flags), report.gain(flags, finished[0]), report.share([*map(service.duplicated, tasks)])]
        for arm, service, flags in zip(arms, services, finished, strict=True)
    ]
    return report.table(["Arm", "Finished", "Gain over direct", "With a duplicate write"], rows)
