"""Whose doing a failed call was, by plain rules."""

import re
from typing import Any, Literal, get_args

from callgate_gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS, CallRecord
from callgate_gateway.core.errors import Code
from callgate_gateway.core.outcome import Verified
from callgate_gateway.core.plan import OUTSIDE_PLAN

Category = Literal["agent", "environment", "policy", "budget"]

NOT_FAILURES = (SUCCESS, RUNNING, INPUT_REQUIRED)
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
# A 403 may also refuse one object to a good key, and asking for that object was the agent's choice.
_ABOUT_A_KEY = re.compile(
    r"(api|access|secret|subscription)[ _-]?key|token|credential|unauthenticated|authentication"
    r"|\bkey\b.{0,30}(revoked|expired|invalid|disabled|not valid)|(invalid|revoked|expired|bad|missing)[ _-]key",
    re.IGNORECASE,
)

STEP_CAUSES = (
    *("wrong output", "check not run", "failed check", "changed state"),
    *("step not done", "input not followed", "goal not reached"),
)
_SPECIAL = ("credentials", "outside the plan", "plan refused", "write did not hold")
CAUSE_NAMES = (*get_args(Category), *sorted({*(cause for _, cause in CAUSES.values()), *_SPECIAL, *STEP_CAUSES}))


def has_failed(call: CallRecord) -> bool:
    return call.outcome not in NOT_FAILURES


def cause_of(call: CallRecord) -> tuple[Category, str]:
    if call.outcome == Code.INVALID_OUTPUT and call.verified == Verified.FAILED:
        return "environment", "write did not hold"
    return _cause(call.tool, call.outcome, call.rule, call.tries[-1].outcome if call.tries else "", call.error or {})


def cause_of_answer(tool: str, answer: dict[str, Any]) -> tuple[Category, str]:
    """From a failure as the HTTP API gives it."""
    error = answer["error"]
    return _cause(tool, error["code"], error.get("rule"), f"http_{answer.get('status')}", error)


def _cause(
    tool: str | None, outcome: str, rule: str | None, last_try: str, error: dict[str, Any]
) -> tuple[Category, str]:
    if rule == OUTSIDE_PLAN:
        return "agent", "outside the plan"
    if (tool, outcome) == ("gate_plan", Code.INVALID_ARGUMENTS):
        return "agent", "plan refused"
    if outcome == Code.TOOL_ERROR:
        if last_try == "http_403" and _ABOUT_A_KEY.search(str(error.get("detail"))):
            return "environment", "credentials"
        return _NOT_THE_AGENTS_DOING.get(last_try, CAUSES[outcome])
    return CAUSES[outcome]
