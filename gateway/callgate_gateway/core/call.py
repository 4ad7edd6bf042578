"""One call: what the agent asked for, and what each step found out."""

import os
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import msgspec

from callgate_gateway.core.errors import Error, Executed
from callgate_gateway.core.result import Result
from callgate_gateway.core.trace import Trace
from callgate_registry.routes import HttpRequest
from callgate_registry.tool import Tool

IMPLICIT_RUN = "implicit"
AFTER_EVERY_ID = "g"  # Ids are hex.

_PROCESS = os.urandom(4).hex()
_SERIAL = count(random.randrange(1 << 16))


def new_id(now: float) -> str:
    """Sorts by time, so that the audit log needs no second ordering."""
    return f"{id_prefix(now)}{next(_SERIAL) & 0xFFFFFF:06x}{_PROCESS}"


def is_ours(call_id: str) -> bool:
    return call_id.endswith(_PROCESS)


def process_of(call_id: str) -> str:
    return call_id[-len(_PROCESS) :]


def id_prefix(now: float) -> str:
    return f"{max(0, int(now * 1000)):012x}"


@dataclass(frozen=True)
class Agent:
    name: str
    roles: tuple[str, ...] = ()
    claims_json: bytes = b"{}"  # Of its token. Kept encoded, so that an agent can be a key of a cache.


OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class RoundTrip:
    """What a caller that can answer an MCP tool's `input_required` brings to a call."""

    capabilities: dict[str, Any]
    input_responses: dict[str, Any] | None = None
    request_state: str | None = None  # As the upstream issued it.


@dataclass(frozen=True, slots=True)
class LogListener:
    """A caller's wish to hear what an MCP tool logs during its call."""

    level: str
    hear: Callable[[str, str | None, Any], None]  # Takes a message's level, logger and data.


class Try(msgspec.Struct, omit_defaults=True):
    """One attempt, as the audit log shows it."""

    outcome: str
    duration_ms: float
    waited_ms: float = 0


class Shadow(msgspec.Struct):
    """A shadow rule that matched, and what would have been decided had it been live."""

    rule: str
    decision: str
    verdict: str


@dataclass(slots=True)
class Call:
    # From the door.
    agent: Agent
    door: str
    tool_name: str
    arguments: dict[str, Any] = field(default_factory=dict)  # Replaced by the repaired ones.
    run_id: str = IMPLICIT_RUN
    idempotency_key: str | None = None
    stands_in_for: str | None = None  # The id of the call whose fallback this is.
    trace: Trace | None = None  # The caller's place in it, until the call has a span of its own.
    on_progress: OnProgress | None = None
    log_listener: LogListener | None = None
    round_trip: RoundTrip | None = None
    error: Error | None = None  # A door sets this when it cannot read the request.

    # From the pipeline.
    id: str = ""
    started: float = 0
    size_bytes: int = 0  # Of the arguments.
    tool: Tool | None = None
    request: HttpRequest | None = None
    fingerprint: str = ""  # With the schema's defaults filled in.
    approvable: tuple[str, ...] = ()  # That, and those of the same call as given and with no default spelt out.
    spellings: tuple[str, ...] = ()  # Those, and any others under which it would be a duplicate.
    lineage: tuple[str, ...] = ()  # The run, then its parent, and so on.
    scope: list[tuple[str, ...]] = field(default_factory=list)  # How those runs narrow the tools.
    key_digest: str | None = None
    upstream_key: str | None = None  # For a tool's `idempotency_header`, if it is not the call's own.
    replay_of: str | None = None
    answered_by: str | None = None
    preview: Result | None = None  # Given to the agent in place of a long result.
    shadow: list[Shadow] = field(default_factory=list)
    approval_id: str | None = None
    approved_by: str | None = None
    repaired: bool = False
    rule: str | None = None
    verdict: str | None = None
    allowed_by: str | None = None
    tries: list[Try] = field(default_factory=list)
    executed: Executed = Executed.NO
    rejected: bool = False  # The tool's error shows that it did nothing.
    result: Result | None = None  # With an error, this is the tool's own answer, if it gave one.
    notes: list[str] = field(default_factory=list)

    abandoned: bool = False
    on_abandon: Callable[[], None] | None = None

    @property
    def outcome(self) -> str:
        if self.abandoned:
            return "interrupted"
        if self.error:
            return self.error.code.value
        return "input_required" if self.result and self.result.needs_input else "success"

    def stand_in(self, tool_name: str) -> "Call":
        """The same request, put to another tool."""
        return Call(
            self.agent, self.door, tool_name, self.arguments, self.run_id, stands_in_for=self.id, trace=self.trace
        )

    def abandon(self) -> None:
        """The caller has gone or cancelled. The pipeline still runs to its end, so the call is always recorded."""
        self.abandoned = True
        if self.on_abandon:
            self.on_abandon()
