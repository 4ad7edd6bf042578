"""Turning a call into its audit records."""

from hashlib import sha256
from typing import Any, NamedTuple

import msgspec

from callgate_gateway.audit.claims import recorded_claims
from callgate_gateway.audit.held_values import held_values
from callgate_gateway.audit.passages import MAX_RESULT_BYTES, ROOM, passages
from callgate_gateway.audit.records import RUNNING, CallRecord, Whole
from callgate_gateway.audit.redaction import Redaction, Redactor, without_texts
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Error, shorten
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.result import Result
from callgate_gateway.core.secrets import REDACTED, Scrubber
from callgate_registry.tool import Tool

_MAX_TOLD_BYTES = 8192


class Recording(NamedTuple):
    """What is the same in every record of a tool's calls."""

    tool: Tool | None
    effect: str | None
    version: str
    redactor: Redactor
    scrubber: Scrubber
    untrusted: bool | tuple[str, ...] = False
    supplied: tuple[str, ...] = ()
    original: str | None = None

    @classmethod
    def of(cls, tool: Tool | None, deployment: Deployment, redactor: Redactor) -> "Recording":
        if tool is None:
            return cls(None, None, deployment.version, redactor, redactor.scrubber)
        return cls(
            tool,
            tool.effect.value,
            deployment.version,
            redactor,
            deployment.secrets.for_record(tool.upstream),
            marks_of(tool),
            tuple(tool.supplied),
            tool.first_name if tool.originals else None,
        )

    def begin(self) -> "Recorder":
        return Recorder(self, Redaction(self.redactor, self.scrubber))


class Recorder(msgspec.Struct):
    _recording: Recording
    _redaction: Redaction
    _arguments: Any = None
    _arguments_cut: Whole | None = None
    _intent: CallRecord | None = None

    def arguments(self, call: Call) -> Any:
        """Redacted and cut once, however many ask. Not to be called before they are repaired."""
        if self._arguments is None:
            arguments = call.shown_arguments if call.hidden else call.arguments
            tool, redaction, encoded = self._recording.tool, self._redaction, msgspec.json.encode(arguments)
            if too_long := len(encoded) > self._recording.redactor.max_bytes:
                redaction.search(encoded)
            self._arguments = redaction.value(arguments, tool.schema if tool else None, too_long=too_long)
            if redaction.lost_track:
                self._arguments = without_texts(self._arguments)
            if too_long:  # A hash would let a reader of the log test guesses at a secret.
                self._arguments_cut = Whole(len(encoded), "") if redaction.found else _whole(encoded)
        return self._arguments

    def intent(self, call: Call, admission: Admission) -> CallRecord:
        tool, effect, version, redactor, _, untrusted, supplied, original = self._recording
        lineage = admission.lineage
        self._intent = CallRecord(
            kind="intent",
            call_id=call.id,
            time=timestamp(call.started),
            agent=call.agent.name,
            run_id=redactor.scrubber.text(call.run_id),
            tool=tool.name if tool else printable(redactor.text(call.tool_name[:_MAX_TOLD_BYTES])),
            arguments=self.arguments(call) if self._arguments is None else self._arguments,
            arguments_cut=self._arguments_cut,
            outcome=RUNNING,
            executed="unknown",
            door=call.api.name,
            version=version,
            upstream=tool.upstream if tool else None,
            effect=effect,
            rule=admission.rule,
            verdict=admission.verdict,
            roles=call.agent.roles,
            claims=recorded_claims(call.agent, admission.facts, tool, redactor) if call.agent.jwt else None,
            user=call.user if call.agent.jwt else None,
            shadow=admission.shadow,
            allowed_by=admission.allowed_by,
            approval_id=admission.approval_id,
            approved_by=admission.approved_by,
            parent=lineage[1].id if len(lineage) > 1 else None,
            root=lineage[-1].id if len(lineage) > 1 else None,
            step=admission.step,
            stands_in_for=call.stands_in_for,
            parent_id=call.parent_id,
            purpose=call.purpose,
            trace_id=call.trace.trace_id if call.trace else None,
            repaired=call.repaired,
            untrusted=untrusted,
            original=original,
        )
        if supplied and admission.facts:  # Else they may be the agent's own, for which it was refused.
            self._intent.supplied = supplied
        if "call" in admission.facts:
            targets, arguments = admission.untrusted_targets, self._intent.arguments
            self._intent.untrusted_targets = held_values(targets, arguments, has_secrets=self._redaction.found)
        return self._intent

    def outcome(self, call: Call, outcome: Outcome, duration_seconds: float) -> CallRecord:
        record = msgspec.structs.replace(
            self._intent or self.intent(call, outcome.admission),
            kind="call",
            outcome=outcome.label,
            executed=outcome.executed,
            attempts=len(outcome.tries),
            tries=outcome.tries,
            replay_of=outcome.replay_of,
            answered_by=outcome.answered_by,
            verified=outcome.verified,
            masks=outcome.masks,
            duration_ms=round(duration_seconds * 1e5) / 100,
        )
        redaction, tool, result, error = self._redaction, self._recording.tool, outcome.result, outcome.error
        unsafe = redaction.lost_track
        if result and (error is None or error.code is Code.INVALID_OUTPUT):
            if too_long := len(result.data) > self._recording.redactor.max_bytes:
                record.result_cut = _whole(result.data)
            schema = tool.output_schema if tool else None
            record.result = REDACTED if unsafe else redaction.value(result.content, schema, too_long=too_long)
        if error:
            if call.hidden:  # These may quote an argument.
                error = msgspec.structs.replace(error, detail=None, violations=None)
            record.rule, record.error = error.rule or record.rule, self._told(error, unsafe)
            record.approved_by = record.approved_by if outcome.admission.admitted else None
        if outcome.notes and not call.hidden:
            notes = [REDACTED] if unsafe else outcome.notes[:]
            record.notes = redaction.value(notes, too_long=sum(map(len, notes)) > _MAX_TOLD_BYTES)
        return record

    def passages(self, record: CallRecord, result: Result) -> list[str]:
        """For an untrusted result that is stored cut. It reads the whole, so it belongs off the event loop."""
        if len(result.data) > MAX_RESULT_BYTES:
            return []
        tool, redactor = self._recording.tool, self._recording.redactor
        whole = self._redaction.value(result.content, tool.output_schema if tool else None)
        return [] if self._redaction.lost_track else passages(whole, record.result, ROOM * redactor.max_bytes)

    def _told(self, error: Error, unsafe: bool) -> Any:
        # A guess at the arguments holds their secrets in a new shape.
        hidden = ("example", "suggested_arguments", *(("detail", "violations") if unsafe else ()))
        told = {key: item for key, item in error.to_json().items() if key not in hidden}
        told["message"] = REDACTED if unsafe else error.message
        room = max(self._recording.redactor.max_bytes, _MAX_TOLD_BYTES)
        return self._redaction.value(told, too_long=len(msgspec.json.encode(told)) > room)


def marks_of(tool: Tool) -> bool | tuple[str, ...]:
    return tool.untrusted if isinstance(tool.untrusted, bool) else tuple(sorted(tool.untrusted))


def _whole(data: bytes) -> Whole:
    return Whole(len(data), sha256(data).hexdigest())


def printable(name: str) -> str:
    return "".join(char if char.isprintable() else "\N{REPLACEMENT CHARACTER}" for char in shorten(name, 200))
