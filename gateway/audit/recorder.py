"""Turning a call into its audit records."""

from hashlib import sha256
from typing import Any

import msgspec

from gateway.audit.cutting import cut
from gateway.audit.log import AuditLog
from gateway.audit.records import RUNNING, CallRecord, Whole
from gateway.audit.redaction import Redaction
from gateway.call import Call
from gateway.clock import timestamp
from gateway.errors import Code, Executed, shorten
from gateway.snapshot import Snapshot
from tool_registry.definition import Effect


class Recorder:
    def __init__(self, log: AuditLog, call: Call, snapshot: Snapshot) -> None:
        self._log = log
        self._call = call
        self._snapshot = snapshot
        self._redaction = Redaction(snapshot.redactor)
        self._arguments: Any = None
        self._intent: CallRecord | None = None

    def arguments(self) -> Any:
        """Redacted once, however many ask. Not to be called before they are repaired."""
        if self._arguments is None:
            self._arguments = self._redaction.value(
                self._call.arguments, self._call.tool.schema if self._call.tool else None
            )
        return self._arguments

    async def intent(self) -> None:
        """Raises Unavailable: no record, no call."""
        self._intent = self._describe()
        await self._log.begin(self._intent, synced=self._intent.effect != Effect.READ)

    async def outcome(self, duration_seconds: float) -> CallRecord:
        call, redaction = self._call, self._redaction
        record = msgspec.structs.replace(self._intent) if self._intent else self._describe()
        record.kind = "call"
        record.outcome = call.outcome
        record.executed = call.executed.value
        record.attempts = len(call.tries)
        record.tries = call.tries
        record.replay_of, record.answered_by = call.replay_of, call.answered_by
        record.duration_ms = round(duration_seconds * 1000, 2)
        record.notes = [redaction.text(note) for note in call.notes]
        if call.result and (call.error is None or call.error.code is Code.INVALID_OUTPUT):
            value, data, room = call.result.value, call.result.data, self._snapshot.redactor.max_bytes
            if len(data) > room:
                # Cut first, so that redaction need not read what will not be stored.
                value, record.result_cut = cut(value, room, redaction.text), _whole(data)
            record.result = redaction.value(value, call.tool.output_schema if call.tool else None)
        if call.error:
            record.rule = call.error.rule or record.rule
            told = call.error.to_json()
            told.pop("example", None)
            told.pop("suggested_arguments", None)  # A guess at the arguments holds their secrets in a new shape.
            record.error = redaction.value(told)
        await self._log.end(record)
        return record

    def _describe(self) -> CallRecord:
        call, tool, redaction = self._call, self._call.tool, self._redaction
        arguments, whole, room = self.arguments(), None, self._snapshot.redactor.max_bytes
        if len(encoded := msgspec.json.encode(arguments)) > room:
            arguments, whole = cut(arguments, room, str), _whole(encoded)
        return CallRecord(
            kind="intent",
            call_id=call.id,
            time=timestamp(call.started),
            agent=call.agent.name,
            run_id=self._snapshot.redactor.scrubber.text(call.run_id),
            tool=tool.name if tool else printable(redaction.text(call.tool_name)),
            arguments=arguments,
            arguments_cut=whole,
            outcome=RUNNING,
            executed=Executed.UNKNOWN.value,
            door=call.door,
            version=self._snapshot.deployment.version,
            upstream=tool.upstream if tool else None,
            effect=tool.effect.value if tool else None,
            rule=call.rule,
            verdict=call.verdict,
            roles=call.agent.roles,
            shadow=call.shadow,
            allowed_by=call.allowed_by,
            approval_id=call.approval_id,
            approved_by=call.approved_by,
            parent=call.lineage[1] if len(call.lineage) > 1 else None,
            root=call.lineage[-1] if len(call.lineage) > 1 else None,
            stands_in_for=call.stands_in_for,
            trace_id=call.trace.trace_id if call.trace else None,
            repaired=call.repaired,
        )


def _whole(data: bytes) -> Whole:
    return Whole(len(data), sha256(data).hexdigest())


def printable(name: str) -> str:
    return "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in shorten(name, 200))
