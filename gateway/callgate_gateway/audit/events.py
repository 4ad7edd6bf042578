"""Things that happen beside calls: what operators do, and what the gateway wants them to know."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.audit.redaction import Redaction, Redactor
from callgate_gateway.core.call import new_id
from callgate_gateway.core.clock import Clock, timestamp
from callgate_gateway.core.tasks import BackgroundTasks

log = logging.getLogger("callgate")


class Events:
    def __init__(self, audit: AuditLog, redactor: Callable[[], Redactor], clock: Clock) -> None:
        self.listeners: list[Callable[[EventRecord], Awaitable[None]]] = []  # Each hears an event, redacted.
        self._audit = audit
        self._redactor = redactor
        self._clock = clock
        self._recording = BackgroundTasks()

    async def record(self, action: str, operator: str | None, detail: dict[str, Any]) -> None:
        now = self._clock.now()
        redactor = self._redactor()
        detail = Redaction(redactor, redactor.scrubber).event(detail)
        event = EventRecord(event_id=new_id(now), time=timestamp(now), operator=operator, action=action, detail=detail)
        await asyncio.gather(self._tell(event), self._audit.end(event))

    def record_soon(self, action: str, detail: dict[str, Any]) -> None:
        """For code that cannot wait."""
        self._recording.spawn(self.record(action, None, detail))

    async def close(self) -> None:
        await asyncio.gather(*self._recording)

    async def _tell(self, event: EventRecord) -> None:
        for listener in self.listeners:
            try:
                await listener(event)
            except Exception:
                log.exception("The event %s could not be passed on", event.action)
