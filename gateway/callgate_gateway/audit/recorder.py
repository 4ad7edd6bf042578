"""Turning a call into its audit records."""

from hashlib import sha256
from typing import Any

import msgspec

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.records import RUNNING, CallRecord, Whole
from callgate_gateway.audit.redaction import Redaction, without_texts
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Executed, shorten
from callgate_gateway.core.secrets import REDACTED
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_registry.definition import Effect

_MAX_TOLD_BYTES = 8192


class Recorder:
    def __init__(self, log: AuditLog, call: Call, snapshot: Snapshot) -> None:
        self._log = log
        self._call = call
        self._snapshot = snapshot
        self._redaction = Redaction(snapshot.redactor)
        self._arguments: Any = None
        self._arguments_cut: Whole | None = None
        self._intent: CallRecord | None = None

    def arguments(self) -> Any:
        """Redacted and cut once, however many ask. Not to be called before they are repaired."""
        if self._arguments is None:
            arguments, tool, redaction = self._call.arguments, self._call.tool, self._redaction
            if tool:
                redaction.scrubber = self._snapshot.deployment.secrets.for_record(tool.upstream)
            encoded = msgspec.json.encode(arguments)
            if too_long := len(encoded) > self._snapshot.redactor.max_bytes:
                redaction.search(encoded)
            self._arguments = redaction.value(arguments, tool.schema if tool else None, too_long=too_long)
            if redaction.lost_track:
                self._arguments = without_texts(self._arguments)
            if too_long:  # A hash would let a reader of the log test guesses at a secret.
                self._arguments_cut = Whole(len(encoded), "") if redaction.found else _whole(encoded)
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
        room, unsafe = self._snapshot.redactor.max_bytes, redaction.lost_track
        if call.result and (call.error is None or call.error.code is Code.INVALID_OUTPUT):
            if too_long := len(call.result.data) > room:
                record.result_cut = _whole(call.result.data)
            schema = call.tool.output_schema if call.tool else None
            record.result = REDACTED if unsafe else redaction.value(call.result.value, schema, too_long=too_long)
        if call.error:
            record.rule = call.error.rule or record.rule
            told = call.error.to_json()
            told.pop("example", None)
            told.pop("suggested_arguments", None)  # A guess at the arguments holds their secrets in a new shape.
            if unsafe:
                told = {key: item for key, item in told.items() if key not in ("detail", "violations")}
                told["message"] = REDACTED
            record.error = redaction.value(told, too_long=len(msgspec.json.encode(told)) > max(room, _MAX_TOLD_BYTES))
        if call.notes:
            notes = [REDACTED] if unsafe else call.notes[:]
            record.notes = redaction.value(notes, too_long=sum(map(len, notes)) > _MAX_TOLD_BYTES)
        await self._log.end(record)
        return record

    def _describe(self) -> CallRecord:
        call, tool, arguments = self._call, self._call.tool, self.arguments()
        return CallRecord(
            kind="intent",
            call_id=call.id,
            time=timestamp(call.started),
            agent=call.agent.name,
            run_id=self._snapshot.redactor.scrubber.text(call.run_id),
            tool=tool.name if tool else printable(self._snapshot.redactor.text(call.tool_name[:_MAX_TOLD_BYTES])),
            arguments=arguments,
            arguments_cut=self._arguments_cut,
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
