"""The scripted agent, the same in every arm. It repeats a write in doubt, and checks only when told to."""

import asyncio
from enum import Enum, auto
from typing import Any, Protocol

from benchmarks.long_runs.agent import TRIES_PER_STEP, Answer
from benchmarks.long_runs.harder.tasks import GET_RECORD, UNTOUCHED, Step, Task
from benchmarks.long_runs.tasks import Tool


class Claim(Enum):
    """What the agent reports at the end."""

    COMPLETE = auto()
    ROLLED_BACK = auto()
    CONFLICT = auto()
    STUCK = auto()


class Tools(Protocol):
    async def send(self, tool: Tool, arguments: dict[str, Any], run: str) -> Answer: ...

    async def roll_back(self, run: str) -> Claim: ...


async def work(tools: Tools, task: Task, run: str) -> Claim:
    for step in task:
        if not await _do(tools, step, run):
            return await _roll_back(tools, run)
    return Claim.COMPLETE


async def _do(tools: Tools, step: Step, run: str) -> bool:
    arguments = step.typed
    for _ in range(TRIES_PER_STEP):
        answer = await tools.send(step.tool, arguments, run)
        if answer["success"]:
            return True
        error = answer["error"]
        if "violations" in error or "violations" in (error.get("detail") or {}):
            arguments = step.meant
        elif error.get("code") in ("duplicate_call", "invalid_output"):
            record = await tools.send(GET_RECORD, {"item": step.meant["item"]}, run)
            if record["success"] and record["result"] != UNTOUCHED:
                return True
        elif error.get("retryable") or error.get("executed") == "unknown":
            await asyncio.sleep(error.get("retry_after", 0))
        else:
            return False
    return False


async def _roll_back(tools: Tools, run: str) -> Claim:
    for _ in range(TRIES_PER_STEP):
        if (claim := await tools.roll_back(run)) is not Claim.STUCK:
            break
    return claim
