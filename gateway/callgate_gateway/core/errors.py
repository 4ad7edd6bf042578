"""The one shape that every failure has, whichever API it leaves by."""

from enum import StrEnum
from typing import Any

import msgspec

from callgate_gateway.core.wording import shorten as shorten
from callgate_registry.schemas import Violation


class Executed(StrEnum):
    NO = "no"
    YES = "yes"
    UNKNOWN = "unknown"


class Code(StrEnum):
    MALFORMED_REQUEST = "malformed_request"
    UNAUTHENTICATED = "unauthenticated"
    DENIED = "denied"
    APPROVAL_REQUIRED = "approval_required"
    HALTED = "halted"
    BUDGET_EXCEEDED = "budget_exceeded"
    UNKNOWN_TOOL = "unknown_tool"
    LOOP_DETECTED = "loop_detected"
    DUPLICATE_CALL = "duplicate_call"
    IN_PROGRESS = "in_progress"
    TOO_LARGE = "too_large"
    INVALID_ARGUMENTS = "invalid_arguments"
    IDEMPOTENCY_CONFLICT = "idempotency_conflict"
    TOOL_ERROR = "tool_error"
    RATE_LIMITED = "rate_limited"
    UPSTREAM_FAILED = "upstream_failed"
    INVALID_OUTPUT = "invalid_output"
    CIRCUIT_OPEN = "circuit_open"
    GATEWAY_UNAVAILABLE = "gateway_unavailable"
    UPSTREAM_TIMEOUT = "upstream_timeout"
    # About a resource, a run, an approval or the like; never the answer to a tool call.
    NOT_FOUND = "not_found"
    CONFLICT = "conflict"


HTTP_STATUS = {
    Code.MALFORMED_REQUEST: 400,
    Code.UNAUTHENTICATED: 401,
    Code.DENIED: 403,
    Code.APPROVAL_REQUIRED: 403,
    Code.HALTED: 403,
    Code.BUDGET_EXCEEDED: 403,
    Code.UNKNOWN_TOOL: 404,
    Code.NOT_FOUND: 404,
    Code.CONFLICT: 409,
    Code.LOOP_DETECTED: 409,
    Code.DUPLICATE_CALL: 409,
    Code.IN_PROGRESS: 409,
    Code.TOO_LARGE: 413,
    Code.INVALID_ARGUMENTS: 422,
    Code.IDEMPOTENCY_CONFLICT: 422,
    Code.TOOL_ERROR: 424,
    Code.RATE_LIMITED: 429,
    Code.UPSTREAM_FAILED: 502,
    Code.INVALID_OUTPUT: 502,
    Code.CIRCUIT_OPEN: 503,
    Code.GATEWAY_UNAVAILABLE: 503,
    Code.UPSTREAM_TIMEOUT: 504,
}
_DETAILS = {Code.DUPLICATE_CALL: "Earlier call", Code.IN_PROGRESS: "Running call"}


class Offer(msgspec.Struct, frozen=True):
    tool: str
    reason: str


class Error(msgspec.Struct):
    code: Code
    message: str
    next_step: str
    executed: Executed = Executed.NO
    retryable: bool = False
    retry_after: int | None = None
    violations: list[Violation] | None = None
    example: dict[str, Any] | None = None
    example_is_shape: bool | None = None
    suggested_arguments: dict[str, Any] | None = None
    rule: str | None = None
    approval_id: str | None = None
    detail: Any = None
    alternatives: list[Offer] = msgspec.field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in msgspec.to_builtins(self).items() if value is not None}

    def to_text(self) -> str:
        """All of the error, for a model that is shown nothing but text."""
        lines = [f"{self.code}: {self.message}"]
        lines += [f"- {violation.path or '/'}: {violation.message}" for violation in self.violations or ()]
        for label, value in (
            (_DETAILS.get(self.code, "The tool said"), self.detail),
            ("Rule", self.rule),
            ("You may have meant", self.suggested_arguments),
            ("Shape of valid arguments" if self.example_is_shape else "Example of valid arguments", self.example),
        ):
            if value is not None:
                lines.append(f"{label}: {value if isinstance(value, str) else msgspec.json.encode(value).decode()}")
        wait = f", after {self.retry_after} s" if self.retry_after else ""
        lines.append(f"Executed: {self.executed}. Retryable: {'yes' if self.retryable else 'no'}{wait}.")
        lines.append(f"Next step: {self.next_step}")
        lines += [f"Alternative: {offer.tool}. {offer.reason}" for offer in self.alternatives]
        return "\n".join(lines)


class SignInRequired(Error):
    """Its detail is the gateway's own, and repeats the link in its message for programs."""

    def to_text(self) -> str:
        return Error.to_text(msgspec.structs.replace(self, detail=None))


class Refused(Exception):
    """Ends a call with an error. Any step may raise it; the pipeline records it and answers."""

    def __init__(self, error: Error) -> None:
        self.error = error


class Wait(Refused):
    """A refusal that may lift in a moment, so the call is admitted again a few times before it is given."""


class Unavailable(Exception):
    """The store or the audit log cannot do its work. The text says why, and is for operators."""


class CannotStart(Exception):
    """The gateway's surroundings are unfit. The text says why, and what to change."""


def unavailable(cause: str) -> Error:
    return Error(
        Code.GATEWAY_UNAVAILABLE,
        f"The call was not made: {cause}.",
        "Wait a moment and send the same call again.",
        retryable=True,
        retry_after=1,
    )


def not_found(message: str) -> Refused:
    return Refused(Error(Code.NOT_FOUND, message, "List what there is, and name one of those."))


def conflict(message: str) -> Refused:
    return Refused(Error(Code.CONFLICT, message, "Read its state before you change it."))
