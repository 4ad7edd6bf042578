"""What is handed to an upstream, and what can come of one attempt."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

from aiohttp import ClientResponse
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.call import LogListener, OnProgress, RoundTrip
from callgate_gateway.core.result import Reply
from callgate_registry.routes import HttpRequest

if TYPE_CHECKING:
    from callgate_gateway.upstreams.credentials.identity import Identity

MAX_RESULT_BYTES = 16 * 1024 * 1024


@dataclass(slots=True)
class Attempt:
    """One try at a call. The caller owns the deadline, and ends a late attempt by cancelling it."""

    arguments: dict[str, Any]
    headers: Mapping[str, str] = field(default_factory=dict)
    on_progress: OnProgress | None = None
    log_listener: LogListener | None = None
    round_trip: RoundTrip | None = None
    request: HttpRequest | None = None  # The arguments on the wire, for an HTTP tool.
    agent: str = ""  # With the run, chooses the session of an MCP server.
    run_id: str = ""
    notes: list[str] = field(default_factory=list)  # Where the upstream adds what the agent should be told.
    # Set by the upstream just before the first byte may leave. While it is false, the tool provably did not run.
    sent: bool = False
    # For the questions of a legacy MCP server.
    capabilities: Mapping[str, Any] = field(default_factory=dict)  # What the caller can answer.
    ask: Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]] | None = None
    tell: Callable[[str, dict[str, Any]], None] | None = None
    conversation: str | None = None  # The same for the calls of one client's connection, if that is known.
    identity: "Identity | None" = None  # Whose credentials are among the headers. It too chooses the session.


class Requester(Protocol):
    async def request(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | None, attempt: Attempt
    ) -> ClientResponse: ...


class Fault(Enum):
    UNREACHABLE = auto()  # The request provably never reached the tool.
    DROPPED = auto()  # It may have: the connection or the process ended with no answer.
    TIMEOUT = auto()  # The deadline passed. Whether it left is in `Attempt.sent`.
    STATUS = auto()  # An HTTP status outside 2xx; the reply is an `HttpReply`.
    TOOL_ERROR = auto()  # `isError`, or a JSON-RPC error that blames the request; the reply is an `McpReply`.
    GARBLED = auto()  # An answer that is neither a result nor a refusal, such as a JSON-RPC internal error.
    TOO_LARGE = auto()  # The tool answered with more than MAX_RESULT_BYTES.
    NO_SESSION = auto()  # Nothing was sent, for a reason that concerns this caller alone; see `Delivery.cause`.
    NEEDS_USER = auto()  # The tool did not run: a person must first visit a URL (-32042).
    OUT_OF_DATE = auto()  # The tool did not run: our copy of its definition is not the server's (-32020).


@dataclass(slots=True)
class Delivery:
    reply: Reply | None = None
    fault: Fault | None = None
    retry_after: float | None = None
    rejected: bool = False  # A TOOL_ERROR that asks for the same call again, so the tool has not acted.
    cause: str = ""  # For the agent: of NO_SESSION a clause, of any other fault a sentence.
    code: int | None = None  # Of a JSON-RPC error.


def parse_retry_after(header: str | None, now: float) -> float | None:
    """Seconds to wait, from either form of `Retry-After`. A header that is neither is ignored."""
    if header is None:
        return None
    try:
        seconds = float(header) if header.strip()[:1].isdigit() else parsedate_to_datetime(header).timestamp() - now
    except (ValueError, OverflowError):
        return None
    return min(max(seconds, 0.0), 86_400.0)
