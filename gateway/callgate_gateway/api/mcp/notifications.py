"""What a tool says while it works, on its way to the caller: progress and log messages."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callgate_gateway.core.call import Call, Caller, LogListener
from callgate_gateway.core.secrets import Scrubber
from callgate_gateway.pipeline.gateway import Gateway

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
MAX_WAITING = 256
MAX_WAITING_CHARS = 1024 * 1024
_LEAST_STEP = 1e-6


Message = dict[str, Any]


class Notifications:
    """A queue that drops rather than waits: a caller that reads slowly must not make a healthy tool time out."""

    def __init__(
        self, scrubber: Scrubber, progress_token: object, log_level: object, send: Callable[[Message], Awaitable[None]]
    ) -> None:
        self._scrubber = scrubber
        self.address(progress_token, log_level, send)
        self._furthest = -math.inf
        self._total: float | None = None
        self._has_reported = False  # Since the last `keep_alive`.
        self._waiting: deque[tuple[Message, int]] = deque()
        self._room = MAX_WAITING_CHARS
        self._sending: asyncio.Task[None] | None = None

    def address(self, progress_token: object, log_level: object, send: Callable[[Message], Awaitable[None]]) -> None:
        """A held call is heard on one request after another."""
        self._progress_token = progress_token
        self._log_levels = LOG_LEVELS[LOG_LEVELS.index(log_level) :] if log_level in LOG_LEVELS else ()
        self._send = send

    def follow(self, caller: Caller) -> None:
        if self._progress_token is not None:
            caller.on_progress = self._progress
        if self._log_levels:
            caller.log_listener = LogListener(self._log_levels[0], self._log)

    async def flush(self) -> None:
        if self._sending:
            await self._sending

    async def finish(self) -> None:
        """Sends what waits, and takes nothing more for this request."""
        self._progress_token, self._log_levels = None, ()
        await self.flush()

    def tell(self, method: str, params: Message) -> None:
        self._add(method, self._scrubber.value(params))

    def keep_alive(self) -> None:
        """Progress for a silent tool, as some clients count nothing else. It leaves room for the tool's own."""
        if self._progress_token is not None and not self._has_reported:
            self._furthest = max(0, self._furthest + _LEAST_STEP, math.nextafter(self._furthest, math.inf))
            report = {"progressToken": self._progress_token, "progress": self._furthest}
            self._add("notifications/progress", report, total=self._total, message="Still running.")
        self._has_reported = False

    async def _progress(self, progress: float, total: float | None, message: str | None) -> None:
        # Progress must increase, so a retry that starts again is heard once it passes the attempt before it.
        if progress > self._furthest and self._progress_token is not None:
            self._furthest, self._total, self._has_reported = progress, total, True
            report = {"progressToken": self._progress_token, "progress": progress}
            self._add("notifications/progress", report, total=total, message=message and self._scrubber.text(message))

    def _log(self, level: str, logger: str | None, data: Any) -> None:
        if level in self._log_levels:
            said = {"level": level, "data": self._scrubber.value(data)}
            self._add("notifications/message", said, logger=logger and self._scrubber.text(logger))

    def _add(self, method: str, params: Message, **optional: object) -> None:
        if len(self._waiting) < MAX_WAITING and self._room > 0:
            params |= {name: value for name, value in optional.items() if value is not None}
            self._room -= (chars := len(msgspec.json.encode(params)))
            self._waiting.append(({"method": method, "params": params}, chars))
            if self._sending is None or self._sending.done():
                self._sending = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        while self._waiting:
            notification, chars = self._waiting.popleft()
            self._room += chars
            await self._send(notification)


def notifications_for(
    gateway: Gateway, call: Call, progress_token: object, log_level: object, send: Callable[[Message], Awaitable[None]]
) -> Notifications:
    """They lose what that upstream's errors lose, or every secret if it is not yet known which upstream that is."""
    snapshot = gateway.snapshots.snapshot
    tool, secrets = snapshot.tools.get(call.tool_name), snapshot.deployment.secrets
    scrubber = secrets.for_reply(tool.upstream, failed=True) if tool and not call.method else secrets.elsewhere
    return Notifications(scrubber, progress_token, log_level, send)
