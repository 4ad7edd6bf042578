"""Telling a model what came of a write's `before` and `verify`."""

from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed, shorten
from callgate_registry.definition import Effect, Verify
from callgate_registry.tool import Tool

RECOVERED = (
    "The tool's answer was lost, but a check shows that the call took effect. Do not repeat it. "
    "If you need something from its result, read it another way."
)
ABSENT = "A check shows that the call did not take effect."
NOT_YET = "A check found no sign of it, but it may still take effect."
HELD_BEFORE = "Its check passes, but passed before the call too, and so proves nothing."
MAY_HAVE_HELD = "Its check passes, but could not be made before the call, and so proves nothing."

# Why a check could not run.
NO_ARGUMENTS = "its arguments could not be worked out"
NEEDS_ANSWER = "the check needs the answer that was lost"
RESENT = "an earlier, identical call may already have had that effect"

_NOT_THE_AGENTS_FAULT = "Continue without it, and tell the user."
_AFTER_UNREAD = {
    Code.APPROVAL_REQUIRED: "Tell the user. Once it is approved, send exactly the same call again.",
    Code.TOOL_ERROR: "An argument may be wrong, or name what does not exist. Correct it, or tell the user.",
    Code.HALTED: "Stop and tell the user.",
}
# These would be about a call that the agent did not write.
_MISLEADING = (Code.INVALID_ARGUMENTS, Code.UNKNOWN_TOOL, Code.INVALID_OUTPUT)


def unchecked(why: str) -> str:
    return f"The gateway could not check whether the call took effect ({why})."


def no_effect(call: Call, tool: Tool, verify: Verify, executed: Executed, reader: str | None) -> Error:
    found = "it did not take effect" if executed is Executed.NO else "its effect cannot be found"
    message = f"{tool.name} answered with success, but {found}. This does not hold: {shorten(verify.expect, 200)}"
    again = "send it again" + (" with a new idempotency key" if call.idempotency_key else "")
    read = f"Read the current state{f' with {reader}' if reader else ''}."
    if executed is Executed.NO:
        advice = f"Nothing changed, so you can {again}."
    elif tool.effect is Effect.IRREVERSIBLE:
        advice = f"{read} If the change is missing, tell the user: a repeat takes an approval or a new idempotency key."
    else:
        advice = f"{read} If the change is missing, {again}."
    next_step = f"Do not build on it. {advice}"
    return Error(Code.INVALID_OUTPUT, message, next_step, executed, retryable=executed is Executed.NO)


def not_read(tool: Tool, cause: Error | None, *, may_quote: bool = False) -> Error:
    """`cause` is the read's own error, if it was made."""
    message = f"{tool.name} was not called: the gateway must first read what it would change, and could not"
    if cause is None or cause.code in _MISLEADING:
        why = cause.code if cause else NO_ARGUMENTS
        return Error(Code.UPSTREAM_FAILED, f"{message} ({why}).", _NOT_THE_AGENTS_FAULT)
    why = f"a person must approve request {cause.approval_id}" if cause.approval_id and cause.retryable else cause.code
    advice = "Wait, then send the same call again." if cause.retryable else _NOT_THE_AGENTS_FAULT
    error = Error(cause.code, f"{message} ({why}).", _AFTER_UNREAD.get(cause.code, advice), retryable=cause.retryable)
    error.retry_after, error.rule, error.approval_id = cause.retry_after, cause.rule, cause.approval_id
    error.detail = cause.detail if may_quote else None
    return error
