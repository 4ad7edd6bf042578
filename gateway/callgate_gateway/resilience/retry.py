"""What one attempt means: whether the tool ran, whether it is unhealthy, and whether to send again."""

from dataclasses import dataclass

from callgate_gateway.core.errors import Executed
from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_registry.routes import McpRoute
from callgate_registry.settings import Retry
from callgate_registry.tool import Tool

MAX_BACKOFF_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Classification:
    label: str
    executed: Executed
    transient: bool = False  # The same request may well work later.
    unhealthy: bool = False  # Counts against the circuit.
    connected: bool = True  # If not, it counts against everyone's.


SUCCESS = Classification("success", Executed.YES)


def classify(delivery: Delivery, sent: bool, tool: Tool) -> Classification:
    match delivery.fault:
        case Fault.UNREACHABLE:
            return Classification("unreachable", Executed.NO, transient=True, unhealthy=True, connected=False)
        case Fault.NO_SESSION:
            return Classification("no_session", Executed.NO, transient=True)
        case Fault.DROPPED:
            return Classification("dropped", Executed.UNKNOWN, transient=True, unhealthy=True)
        case Fault.TIMEOUT:
            connected = sent or isinstance(tool.route, McpRoute)  # That may have waited for its own agent's session.
            executed = Executed.UNKNOWN if sent else Executed.NO
            return Classification("timeout", executed, transient=True, unhealthy=True, connected=connected)
        case Fault.TOOL_ERROR:
            return Classification("tool_error", Executed.YES)
        case Fault.NEEDS_USER:
            return Classification("needs_user", Executed.NO)
        case Fault.OUT_OF_DATE:
            return Classification("out_of_date", Executed.NO)
        case Fault.TOO_LARGE:
            return Classification("too_large", Executed.YES)
        case Fault.GARBLED:
            return Classification("garbled", Executed.UNKNOWN)
    assert isinstance(delivery.reply, HttpReply)
    status = delivery.reply.status
    # A 5xx or 408 may come from a proxy that gave up while the tool carried on; a redirect often follows a write.
    doubtful = status == 408 or not 400 <= status < 500
    executed = Executed.NO if status == 429 else Executed.UNKNOWN if doubtful else Executed.YES
    return Classification(
        f"http_{status}", executed, transient=status in tool.settings.retry.statuses, unhealthy=status >= 500
    )


def may_resend(tool: Tool, ended: Classification) -> bool:
    return ended.transient and (
        tool.effect.repeatable or ended.executed is Executed.NO or bool(tool.idempotency_header)
    )


def has_attempts(retry: Retry, made: int, *, to_deadline: bool) -> bool:
    """A number that an operator has set always binds."""
    return made < retry.attempts or (to_deadline and "attempts" not in retry.model_fields_set)


def backoff_seconds(retry: Retry, failures: int, jitter: float) -> float:
    """Between half and all of a wait that doubles. `jitter` is from 0 to 1."""
    return min(retry.backoff * 2.0 ** (failures - 1), max(retry.backoff, MAX_BACKOFF_SECONDS)) * (1 + jitter) / 2
