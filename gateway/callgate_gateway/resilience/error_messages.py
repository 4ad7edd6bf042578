"""Telling a model that a call it was allowed to make did not work."""

from math import ceil

from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.result import HttpReply
from callgate_gateway.resilience.retry import Classification
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Delivery, Fault
from callgate_gateway.upstreams.mcp.results import URL_ELICITATIONS_KEY
from callgate_registry.definition import Effect
from callgate_registry.models import format_duration
from callgate_registry.tool import Tool

CHECK_FIRST = (
    "It may have taken effect. Check whether it did, for example with a tool that reads, before you repeat it."
)


def describe_failure(outcome: Outcome, tool: Tool, delivery: Delivery, ended: Classification) -> Error:
    status = delivery.reply.status if isinstance(delivery.reply, HttpReply) else None
    if delivery.fault is Fault.TOO_LARGE:
        message = f"{tool.name} ran, but its result is over {MAX_RESULT_BYTES >> 20} MiB and was dropped."
        error = Error(Code.INVALID_OUTPUT, message, after_bad_result(tool, "Ask for less, such as one page or range."))
    elif delivery.fault is Fault.NEEDS_USER:
        error = _needs_user(outcome, tool)
    elif delivery.fault is Fault.TOOL_ERROR or (status and 400 <= status < 500 and not ended.transient):
        message = f"{tool.name} answered with an error{f' (HTTP {status})' if status else ''}."
        error = Error(Code.TOOL_ERROR, message, _after_tool_error(status), retryable=status == 429)
    else:
        code = Code.UPSTREAM_TIMEOUT if delivery.fault is Fault.TIMEOUT else Code.UPSTREAM_FAILED
        tries = f" after {len(outcome.tries)} attempts" if len(outcome.tries) > 1 else ""
        advice = "Try again later, or" if ended.transient else "The same call is unlikely to work. Instead,"
        message = f"{tool.name} failed{tries}: {_cause(tool, delivery, status, ended.executed)}."
        error = Error(code, message, f"{advice} continue without it.", retryable=ended.transient)
    error.executed = outcome.executed
    error.detail = error.detail or (outcome.result.words() if outcome.result else None)
    if may_have_happened(outcome, error) and not tool.effect.repeatable:
        error.next_step, error.retryable = CHECK_FIRST, False
    if error.retryable and delivery.retry_after is not None:
        error.retry_after = ceil(delivery.retry_after)
    return error


def may_have_happened(outcome: Outcome, error: Error | None) -> bool:
    """A tool can do its work and then report an error. Where that cannot be undone, only a refusal is believed."""
    is_disowned = error and (error.code is Code.TOOL_ERROR or outcome.is_refuted)
    if is_disowned and outcome.tool and outcome.tool.effect is Effect.IRREVERSIBLE:
        return outcome.executed is not Executed.NO and not outcome.rejected
    return outcome.executed is Executed.UNKNOWN


def after_bad_result(tool: Tool, advice: str) -> str:
    return (
        advice if tool.effect is Effect.READ else "It took effect, so do not repeat it. Read what you need another way."
    )


def circuit_open(tool: Tool, wait_seconds: float) -> Error:
    return Error(
        Code.CIRCUIT_OPEN,
        f"{tool.name} was not called: it keeps failing, and is being given time to recover.",
        f"Do something else now, or call it again in {ceil(wait_seconds)} s.",
        retryable=True,
        retry_after=ceil(wait_seconds),
    )


def _needs_user(outcome: Outcome, tool: Tool) -> Error:
    assert outcome.result  # Unlike the delivery, it has been scrubbed of secrets.
    elicitations = outcome.result.value["_meta"][URL_ELICITATIONS_KEY]
    if not elicitations:
        message = f"{tool.name} did not run: its server wants the user to visit a page, but gave no http or https URL."
        return Error(Code.TOOL_ERROR, message, "Tell the user, or continue without it.")
    urls = " and ".join(each["url"] for each in elicitations)
    return Error(
        Code.TOOL_ERROR,
        f"{tool.name} did not run: its server first wants the user to visit {urls}",
        "Show the user that address, and do not open it yourself. When they have finished, send the same call again.",
        detail={"message": outcome.result.words(), "elicitations": elicitations},
    )


def _after_tool_error(status: int | None) -> str:
    if status == 401:
        return "The tool rejected the gateway's credentials, which you cannot fix. Report it, or continue without it."
    if status == 429:
        return "The tool is busy. Wait, then call again."
    return "Read what the tool said and change the call. The same call will fail the same way."


def _cause(tool: Tool, delivery: Delivery, status: int | None, executed: Executed) -> str:
    clause = delivery.cause[:1].lower() + delivery.cause[1:].removesuffix(".")
    match delivery.fault:
        case Fault.UNREACHABLE:
            return "it could not be reached" + (f" ({clause})" if clause else "")
        case Fault.TIMEOUT if executed is Executed.NO and tool.http:
            return f"it could not be reached (the connection timed out after {format_duration(tool.settings.timeout)})"
        case Fault.TIMEOUT:
            return f"it did not answer within {format_duration(tool.settings.timeout)}"
        case Fault.STATUS if not (clause and status and status < 400):  # Only a redirect needs explaining.
            return f"it answered HTTP {status}" + (" (too many requests)" if status == 429 else "")
        case Fault.DROPPED:
            return clause or "the connection ended before it answered"
    return clause or "the gateway could not read its answer, and has logged why"
