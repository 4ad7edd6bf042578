"""Recording requests that had no valid key, without letting a flood of them fill the disk."""

from collections.abc import Callable

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.recorder import printable
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.audit.redaction import Redactor
from callgate_gateway.core.call import new_id
from callgate_gateway.core.clock import Clock, timestamp
from callgate_gateway.core.errors import Code, Executed

RECORDS_PER_MINUTE = 30


class UnauthenticatedLog:
    def __init__(self, log: AuditLog, current: Callable[[], tuple[Redactor, str]], clock: Clock) -> None:
        """`current` gives the redactor and the version of the files in force."""
        self._current = current
        self._log = log
        self._clock = clock
        self._minute = 0
        self._recorded = 0
        self._skipped = 0

    async def record(self, door: str, tool: str | None, address: str) -> str:
        now, (redactor, version) = self._clock.now(), self._current()
        call_id = new_id(now)
        if self._minute != now // 60:
            self._minute, self._recorded = int(now // 60), 0
        if self._recorded >= RECORDS_PER_MINUTE:
            self._skipped += 1
            return call_id
        notes = [f"From {address}."]
        if self._skipped:
            notes.append(f"{self._skipped} more came before it, and were only counted.")
        self._recorded, self._skipped = self._recorded + 1, 0
        record = CallRecord(
            kind="call",
            call_id=call_id,
            time=timestamp(now),
            agent=None,
            run_id=None,
            tool=tool and printable(redactor.text(tool)),
            arguments=None,
            outcome=Code.UNAUTHENTICATED.value,
            executed=Executed.NO.value,
            door=door,
            version=version,
            duration_ms=0,
            notes=notes,
        )
        await self._log.end(record)
        return call_id
