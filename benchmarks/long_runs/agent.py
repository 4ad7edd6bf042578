"""The scripted agent. It is the same in every arm, and does only what an answer tells it to."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from benchmarks.long_runs.tasks import CHECK, Step, Task, Tool

TRIES_PER_STEP = 4

Answer = dict[str, Any]
Send = Callable[[Tool, dict[str, Any], str], Awaitable[Answer]]


class Agent:
    def __init__(self, send: Send, run: str) -> None:
        self.extra_calls = 0  # Those after a step's first. Each would be one more turn of a model.
        self._send = send
        self._run = run

    async def work(self, task: Task) -> None:
        for step in task:
            if not await self._do(step):
                return

    async def _do(self, step: Step) -> bool:
        arguments = step.typed
        for tried in range(TRIES_PER_STEP):
            self.extra_calls += tried > 0
            answer = await self._send(step.tool, arguments, self._run)
            if answer["success"]:
                return True
            error = answer["error"]
            if "violations" in error or "violations" in (error.get("detail") or {}):
                arguments = step.meant
            elif error.get("retryable"):
                await asyncio.sleep(error.get("retry_after", 0))
            elif error.get("executed") == "unknown":
                self.extra_calls += 1
                check = await self._send(CHECK, step.meant, self._run)
                if not check["success"] or check["result"]["written"]:
                    return bool(check["success"])
            else:
                return False
        return False
