"""What the benchmark's commands share."""

import argparse
import asyncio
import math
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import uvloop

from benchmarks.speed.load import BenchmarkError


def at_least(least: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"should be at least {least}")
        return value

    return number


def run(work: Coroutine[Any, Any, None]) -> None:
    """A signal cancels the work, so that its servers are stopped."""

    async def until_signalled() -> None:
        task = asyncio.ensure_future(work)
        for number in signal.SIGINT, signal.SIGTERM:
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        await task

    try:
        uvloop.run(until_signalled())
    except (BenchmarkError, OSError) as error:
        sys.exit(f"error: {error}")
    except asyncio.CancelledError:
        sys.exit("stopped")
