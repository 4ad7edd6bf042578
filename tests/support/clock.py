import asyncio

from callgate_gateway.core.clock import Clock


class ManualClock(Clock):
    """Stands still until it is moved. Sleeping moves it at once."""

    def __init__(self, now=1_800_000_000.0):
        self.time = now
        self.sleeps = []

    def now(self):
        return self.time

    def monotonic(self):
        return self.time

    def advance(self, seconds):
        self.time += seconds

    async def sleep(self, seconds):
        self.sleeps.append(seconds)
        self.time += seconds
        await asyncio.sleep(0)
