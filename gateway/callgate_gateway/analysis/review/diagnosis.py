"""Why a run failed: the first failure from which it never recovered, classed by plain rules."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

import msgspec

from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS, CallRecord
from callgate_gateway.core.errors import Code, shorten

Category = Literal["agent", "environment", "policy", "budget"]

CAUSES: dict[str, tuple[Category, str]] = {
    Code.INVALID_ARGUMENTS: ("agent", "arguments"),
    Code.MALFORMED_REQUEST: ("agent", "arguments"),
    Code.TOO_LARGE: ("agent", "arguments"),
    Code.IDEMPOTENCY_CONFLICT: ("agent", "arguments"),
    Code.UNKNOWN_TOOL: ("agent", "unknown tool"),
    Code.NOT_FOUND: ("agent", "arguments"),
    Code.TOOL_ERROR: ("agent", "rejected by the tool"),
    Code.LOOP_DETECTED: ("agent", "loop"),
    Code.DUPLICATE_CALL: ("agent", "duplicate"),
    Code.IN_PROGRESS: ("agent", "duplicate"),
    Code.UPSTREAM_TIMEOUT: ("environment", "timeout"),
    Code.UPSTREAM_FAILED: ("environment", "outage"),
    Code.CIRCUIT_OPEN: ("environment", "outage"),
    Code.GATEWAY_UNAVAILABLE: ("environment", "gateway outage"),
    Code.INVALID_OUTPUT: ("environment", "bad output"),
    INTERRUPTED: ("environment", "interrupted"),
    Code.UNAUTHENTICATED: ("policy", "denied"),
    Code.DENIED: ("policy", "denied"),
    Code.APPROVAL_REQUIRED: ("policy", "approval"),
    Code.HALTED: ("policy", "halted"),
    Code.BUDGET_EXCEEDED: ("budget", "budget spent"),
    Code.RATE_LIMITED: ("budget", "rate limit"),
}
_NOT_THE_AGENTS_DOING: dict[str, tuple[Category, str]] = {
    "http_401": ("environment", "credentials"),
    "http_408": ("environment", "timeout"),
    "http_429": ("environment", "outage"),
}

_MAX_SETBACKS = 1000  # An agent can invent tool names without end.
_MAX_VIOLATIONS = 5


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    category: Category
    cause: str
    call_id: str
    step: int
    tool: str | None
    outcome: str
    rule: str | None
    summary: str
    evidence: list[str]


class _Reach(IntEnum):
    """How far along the pipeline a failed call got."""

    REQUEST = 0
    VALIDATION = 1
    POLICY = 2
    LIMITS = 3
    APPROVAL = 4
    TOOL = 5


@dataclass
class _Setback:
    """One tool's failures at one point of the pipeline, since it last got past there."""

    step: int
    first: CallRecord
    last: CallRecord
    count: int = 0
    offered: set[str] = field(default_factory=set)

    def is_overcome_by(self, call: CallRecord) -> bool:
        same, offered = call.tool == self.first.tool, call.tool in self.offered
        if call.outcome == SUCCESS:
            # Asking for its own status is no progress.
            return same or offered or (_any_progress_fixes(self.first) and not (call.tool or "").startswith("gate_"))
        # Fixed arguments that then meet an outage are no longer the agent's fault.
        meant = same or (offered and self.first.outcome == Code.UNKNOWN_TOOL)
        return meant and self.first.outcome != Code.LOOP_DETECTED and _reach(call) > _reach(self.first)


class Setbacks:
    """The failures not yet recovered from, given a run's calls in order. Memory does not grow with the run."""

    def __init__(self, earlier_steps: int = 0) -> None:
        self._open: dict[tuple[str | None, _Reach, bool], _Setback] = {}
        self._steps = earlier_steps

    def add(self, call: CallRecord) -> None:
        self._steps += 1
        # A fallback is the gateway's call, and the one it stands in for says how both went.
        if call.stands_in_for or call.outcome in (RUNNING, INPUT_REQUIRED):
            return
        for key in [key for key, setback in self._open.items() if setback.is_overcome_by(call)]:
            del self._open[key]
        if call.outcome == SUCCESS:
            return
        key = call.tool, _reach(call), _any_progress_fixes(call)
        if key in self._open or len(self._open) < _MAX_SETBACKS:
            setback = self._open.setdefault(key, _Setback(self._steps, call, call))
            setback.last, setback.count = call, setback.count + 1
            setback.offered.update(_offered(call))

    def diagnosis(self, status: str | None, ended_at: str | None = None) -> Diagnosis | None:
        """`ended_at` is the id of the event that ended the run. What was refused after that did not cause it."""
        setback = next(iter(self._open.values()), None)
        if setback is None or status == "completed" or (ended_at and setback.first.call_id > ended_at):
            return None
        call = setback.first
        category, cause = _cause(call)
        return Diagnosis(
            category=category,
            cause=cause,
            call_id=call.call_id,
            step=setback.step,
            tool=call.tool,
            outcome=call.outcome,
            rule=(call.error or {}).get("rule"),
            summary=f"{call.tool or 'A call'} ended in {call.outcome}, and the run did not get past it.",
            evidence=list(_evidence(setback)),
        )


def diagnose(
    calls: Iterable[CallRecord], status: str | None = None, ended_at: str | None = None, earlier_steps: int = 0
) -> Diagnosis | None:
    setbacks = Setbacks(earlier_steps)
    for call in calls:
        setbacks.add(call)
    return setbacks.diagnosis(status, ended_at)


def has_failed(call: CallRecord) -> bool:
    return call.outcome not in (SUCCESS, RUNNING, INPUT_REQUIRED)


def _cause(call: CallRecord) -> tuple[Category, str]:
    if call.outcome == Code.TOOL_ERROR and call.tries:
        return _NOT_THE_AGENTS_DOING.get(call.tries[-1].outcome, CAUSES[call.outcome])
    return CAUSES[call.outcome]


def _reach(call: CallRecord) -> _Reach:
    if call.attempts or call.outcome == Code.CIRCUIT_OPEN:
        return _Reach.TOOL
    if call.outcome in (Code.BUDGET_EXCEEDED, Code.RATE_LIMITED):
        return _Reach.LIMITS
    if call.outcome in (Code.DENIED, Code.APPROVAL_REQUIRED):
        # A person's rejection is `denied` too.
        return _Reach.APPROVAL if call.verdict == "require_approval" else _Reach.POLICY
    return _Reach.VALIDATION if CAUSES[call.outcome][1] == "arguments" else _Reach.REQUEST


def _any_progress_fixes(call: CallRecord) -> bool:
    """True where the right response is to do something else, so the same tool need never succeed."""
    if call.outcome == Code.HALTED:
        return not re.search("halted (this tool|its server)", (call.error or {}).get("message", ""))
    if call.outcome == Code.UNKNOWN_TOOL:
        return not _offered(call)
    return call.outcome in (Code.LOOP_DETECTED, Code.DUPLICATE_CALL, Code.IN_PROGRESS)


def _offered(call: CallRecord) -> list[str]:
    return [offer["tool"] for offer in (call.error or {}).get("alternatives", ())]


def _evidence(setback: _Setback) -> Iterator[str]:
    call, last, error = setback.first, setback.last, setback.first.error or {}
    yield error.get("message", "The caller left, or the gateway stopped, before the call ended.")
    for violation in error.get("violations", [])[:_MAX_VIOLATIONS]:
        yield f"{violation['path'] or '/'}: {violation['message']}"
    if detail := error.get("detail"):
        said = detail if isinstance(detail, str) else msgspec.json.encode(detail).decode()
        yield f"{'The earlier call' if call.outcome == Code.DUPLICATE_CALL else 'The tool said'}: {shorten(said, 300)}"
    if rule := error.get("rule"):
        yield f"Decided by {rule}."
    if call.attempts > 1:
        yield f"The gateway made {call.attempts} attempts: {', '.join(each.outcome for each in call.tries)}."
    if call.executed == "unknown" and call.effect != "read":
        yield "Whether it took effect is unknown."
    if setback.count > 1:
        said = (last.error or {}).get("message", "")
        yield f"It failed {setback.count} times" + (
            "." if last.outcome == call.outcome else f", last with {last.outcome}. {said}".rstrip()
        )
    if setback.offered:
        yield f"It was offered {', '.join(sorted(setback.offered))}, and had no success there afterwards."
