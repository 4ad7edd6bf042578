"""Long loops that share the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from time import perf_counter
from typing import TypeVar

T = TypeVar("T")

_SLICE_SECONDS = 0.00025  # A call takes many turns of the event loop, and waits for a slice at each.


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets other tasks run between items. A thread would do worse: it keeps the GIL for 5 ms at a time."""
    due = perf_counter() + _SLICE_SECONDS
    for item in items:
        yield item
        if perf_counter() > due:
            await asyncio.sleep(0)
            due = perf_counter() + _SLICE_SECONDS
