"""Being asked to stop."""

import asyncio
import signal


def stop_event() -> asyncio.Event:
    """From now on SIGINT and SIGTERM only set this event, so that calls in flight end and are recorded."""
    event = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, event.set)
    return event
