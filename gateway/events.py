"""Things that happen beside calls: what operators do, and what the gateway wants them to know."""

from collections.abc import Callable
from typing import Any

from gateway.audit.log import AuditLog
from gateway.audit.records import EventRecord
from gateway.audit.redaction import Redaction, Redactor
from gateway.call import new_id
from gateway.clock import Clock, timestamp


class Events:
    def __init__(self, log: AuditLog, redactor: Callable[[], Redactor], clock: Clock) -> None:
        self._log = log
        self._redactor = redactor
        self._clock = clock

    async def record(self, action: str, operator: str | None, detail: dict[str, Any]) -> None:
        now = self._clock.now()
        detail = Redaction(self._redactor()).value(detail)
        await self._log.end(
            EventRecord(event_id=new_id(now), time=timestamp(now), operator=operator, action=action, detail=detail)
        )
