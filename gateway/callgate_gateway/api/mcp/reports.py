"""What a tool says while it works, on its way to the caller: progress and log messages."""

import asyncio
import math
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from callgate_gateway.core.call import Call, LogListener
from callgate_gateway.core.secrets import Secrets

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
MAX_WAITING = 256
MAX_WAITING_CHARS = 1024 * 1024


class Reports:
    """A queue that drops rather than waits: a caller that reads slowly must not make a healthy tool time out."""

    def __init__(self, secrets: Secrets, progress_token: object, log_level: object) -> None:
        self._secrets = secrets
        self._progress_token = progress_token
        self._log_levels = LOG_LEVELS[LOG_LEVELS.index(log_level) :] if log_level in LOG_LEVELS else ()
        self._furthest = -math.inf
        self._waiting: asyncio.Queue[tuple[dict[str, Any], int] | None] = asyncio.Queue()
        self._waiting_chars = 0

    def follow(self, call: Call) -> None:
        if self._progress_token is not None:
            call.on_progress = partial(self._progress, call)
        if self._log_levels:
            call.log_listener = LogListener(self._log_levels[0], partial(self._log, call))

    def end(self) -> None:
        self._waiting.put_nowait(None)

    async def notifications(self) -> AsyncIterator[dict[str, Any]]:
        while waiting := await self._waiting.get():
            notification, chars = waiting
            self._waiting_chars -= chars
            yield notification

    async def _progress(self, call: Call, progress: float, total: float | None, message: str | None) -> None:
        # Progress must increase, so a retry that starts again is heard once it passes the attempt before it.
        if progress > self._furthest:
            self._furthest = progress
            report = {"progress": progress, "total": total, "message": self._scrubbed(call, message)}
            self._add("notifications/progress", {"progressToken": self._progress_token, **report})

    def _log(self, call: Call, level: str, logger: str | None, data: Any) -> None:
        if level in self._log_levels:
            said = {"logger": self._scrubbed(call, logger), "data": self._scrubbed(call, data)}
            self._add("notifications/message", {"level": level, **said})

    def _scrubbed(self, call: Call, value: Any) -> Any:
        """It loses what that upstream's errors lose."""
        return self._secrets.for_reply(call.tool.upstream if call.tool else "", failed=True).value(value)

    def _add(self, method: str, params: dict[str, Any]) -> None:
        if self._waiting.qsize() < MAX_WAITING and self._waiting_chars < MAX_WAITING_CHARS:
            chars = len(str(params))
            self._waiting_chars += chars
            self._waiting.put_nowait(({"method": method, "params": params}, chars))
