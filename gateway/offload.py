"""Work whose cost a caller chooses, kept off the event loop when it is large."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE_BYTES = 32 * 1024

# Not the loop's own threads, which sync intents. More of them would only take more of the GIL from the loop.
_threads = ThreadPoolExecutor(2, "large")


async def offload(size_bytes: int, work: Callable[[], T]) -> T:
    if size_bytes <= LARGE_BYTES:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_threads, work)
