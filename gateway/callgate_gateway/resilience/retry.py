"""What one attempt means: whether the tool ran, whether it is unwell, and whether to send again."""

from dataclasses import dataclass

from callgate_gateway.core.errors import Executed
from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_registry.settings import Retry
from callgate_registry.tool import Tool

MAX_BACKOFF_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Verdict:
    label: str
    executed: Executed
    passing: bool = False  # The same request may well work later.
    unwell: bool = False  # Counts against the circuit.


SUCCESS = Verdict("success", Executed.YES)


def judge(delivery: Delivery, sent: bool, retry: Retry) -> Verdict:
    match delivery.fault:
        case None:
            return SUCCESS
        case Fault.UNREACHABLE:
            return Verdict("unreachable", Executed.NO, passing=True, unwell=True)
        case Fault.NO_SESSION:
            return Verdict("no_session", Executed.NO, passing=True)
        case Fault.DROPPED:
            return Verdict("dropped", Executed.UNKNOWN, passing=True, unwell=True)
        case Fault.TIMEOUT:
            return Verdict("timeout", Executed.UNKNOWN if sent else Executed.NO, passing=True, unwell=True)
        case Fault.TOOL_ERROR:
            return Verdict("tool_error", Executed.YES)
        case Fault.TOO_LARGE:
            return Verdict("too_large", Executed.YES)
        case Fault.GARBLED:
            return Verdict("garbled", Executed.UNKNOWN)
    assert isinstance(delivery.reply, HttpReply)
    status = delivery.reply.status
    # A 5xx or 408 may come from a proxy that gave up while the tool carried on; a redirect often follows a write.
    doubtful = status == 408 or not 400 <= status < 500
    executed = Executed.NO if status == 429 else Executed.UNKNOWN if doubtful else Executed.YES
    return Verdict(f"http_{status}", executed, passing=status in retry.statuses, unwell=status >= 500)


def may_resend(tool: Tool, verdict: Verdict) -> bool:
    return verdict.passing and (
        tool.effect.repeatable or verdict.executed is Executed.NO or bool(tool.idempotency_header)
    )


def backoff_seconds(retry: Retry, failures: int, jitter: float) -> float:
    """Between half and all of a wait that doubles. `jitter` is from 0 to 1."""
    return min(retry.backoff * 2.0 ** (failures - 1), max(retry.backoff, MAX_BACKOFF_SECONDS)) * (1 + jitter) / 2
