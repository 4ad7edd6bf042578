"""The event loop's timers, which the passed-in clock does not move."""

import asyncio
from types import SimpleNamespace

import uvicorn.server


class Timers:
    def __init__(self, monkeypatch):
        loop = asyncio.get_running_loop()
        self._hurried = {}
        self._call_later = loop.call_later
        monkeypatch.setattr(loop, "call_later", self._set)  # uvloop's `call_at` comes here too.

    def hurry(self, seconds, to=0.01):
        """From now on, a timer of this length ends early. The result's `count` is how many have been set."""
        self._hurried[seconds] = SimpleNamespace(seconds=to, count=0)
        return self._hurried[seconds]

    def _set(self, seconds, *arguments, **options):
        if hurried := self._hurried.get(round(seconds, 2)):
            hurried.count += 1
            seconds = hurried.seconds
        return self._call_later(seconds, *arguments, **options)


def hurry_uvicorn(monkeypatch):
    """It sleeps for a tenth of a second twice as it stops, which is longer than most tests take."""
    hurried = {**vars(asyncio), "sleep": lambda seconds: asyncio.sleep(seconds / 10)}
    monkeypatch.setattr(uvicorn.server, "asyncio", SimpleNamespace(**hurried))
