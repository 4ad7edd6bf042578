"""What is done only for a request that takes a while. Most end before a task or a timer would be worth its cost."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from starlette.types import Receive

from callgate_gateway.core.call import Call

_AFTER_SECONDS = 0.05


class WhenSlow:
    """Runs these beside the block if it lasts, and cancels them when it ends."""

    __slots__ = ("_errands", "_tasks", "_timer")

    def __init__(self, *errands: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._errands = errands
        self._tasks: list[asyncio.Task[None]] = []

    def __enter__(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_AFTER_SECONDS, self._start)

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        for task in self._tasks:
            task.cancel()

    def _start(self) -> None:
        self._tasks = [asyncio.create_task(errand()) for errand in self._errands]


async def abandon_on_hang_up(receive: Receive, call: Call) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    call.abandon()
