"""Work that runs in the background."""

import asyncio
import random
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundTasks(set[asyncio.Task[Any]]):
    """The tasks still running. The event loop holds a task weakly, so one that nobody keeps may vanish midway."""

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self.add(task)
        task.add_done_callback(self.discard)
        return task

    async def wait(self, timeout: float | None = None) -> None:
        if self:
            await asyncio.wait(self, timeout=timeout)

    async def close(self, grace_seconds: float = 0) -> None:
        """Cancels whatever has not finished in time, and waits for it to end."""
        if grace_seconds:
            await self.wait(grace_seconds)
        for task in self:
            task.cancel()
        await self.wait()


def reconnect_delays(first_seconds: float, most_seconds: float) -> Iterator[float]:
    """Exponential backoff. The jitter keeps replicas from all coming back at once."""
    while True:
        yield first_seconds * random.uniform(0.5, 1)
        first_seconds = min(first_seconds * 2, most_seconds)
