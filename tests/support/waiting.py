"""Waiting for another task or process to reach a state that it does not announce."""

import asyncio
import inspect


async def until(condition, timeout=20):
    """Return the first truthy value of `condition()`, which may be a coroutine function."""
    async with asyncio.timeout(timeout):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.01)
