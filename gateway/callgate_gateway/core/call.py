"""What an agent asked for."""

import dataclasses
import os
import random
from collections.abc import Awaitable, Callable
from enum import StrEnum
from itertools import count
from typing import Any

from msgspec import Struct, field

from callgate_gateway.core.errors import Error
from callgate_gateway.core.prefer import Prefer
from callgate_gateway.core.trace import Trace
from callgate_registry.routes import HttpRequest

IMPLICIT_RUN = "implicit"
AFTER_EVERY_ID = "g"  # Ids are hex.

_PROCESS = os.urandom(4).hex()
_SERIAL = count(random.randrange(1 << 16))

OnProgress = Callable[[float, float | None, str | None], Awaitable[None]]
# Each takes the method and params of a message from a legacy MCP server to its client.
Ask = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]  # Gives the response's `result` or `error` member.
Tell = Callable[[str, dict[str, Any]], None]


def new_id(now: float) -> str:
    """Sorts by time, so that the audit log needs no second ordering. It rounds as `timestamp` does."""
    return f"{round(now * 1e6) // 1000:012x}{next(_SERIAL) & 0xFFFFFF:06x}{_PROCESS}"


def id_prefix(now: float) -> str:
    return f"{max(0, round(now * 1e6) // 1000):012x}"


def seconds_of(record_id: str) -> float:
    return int(record_id[:12], 16) / 1000


def is_ours(call_id: str) -> bool:
    return call_id.endswith(_PROCESS)


def process_of(call_id: str) -> str:
    return call_id[-len(_PROCESS) :]


@dataclasses.dataclass(frozen=True, slots=True)
class Jwt:
    """A caller's own token, for a token exchange. It is never printed, and does not tell two agents apart."""

    value: str = dataclasses.field(default="", repr=False, compare=False)
    expires: float = dataclasses.field(default=0, compare=False)


class Agent(Struct, frozen=True):
    name: str
    roles: tuple[str, ...] = ()
    claims_json: bytes = b"{}"  # Of its token. Kept encoded, so that an agent can be a key of a cache.
    jwt: Jwt | None = None


class Api(Struct, frozen=True):
    """The way in, and what its callers need."""

    name: str  # The audit log's `door`.
    keep_nulls: bool = False  # A null is never a way of leaving an argument out.
    whole_results: bool = False  # They cannot page through a long one.
    resends: bool = False  # They repeat a request on their own, even while the first is open.


class RoundTrip(Struct, frozen=True):
    """What a caller that can answer an MCP tool's `input_required` brings to a call."""

    capabilities: dict[str, Any]
    input_responses: dict[str, Any] | None = None
    request_state: str | None = None  # As the upstream issued it.
    follows: str | None = None  # The id of the round that asked.


class LogListener(Struct, frozen=True):
    """A caller's wish to hear what an MCP tool logs during its call."""

    level: str
    hear: Callable[[str, str | None, Any], None]  # Takes a message's level, logger and data.


class Unanswered(Exception):
    """Its text ends the sentence "The tool asked for input, but"."""

    def __init__(self, reason: str, error: dict[str, Any] | None = None) -> None:
        super().__init__(reason)
        self.error = error  # The client's own JSON-RPC error, if it sent one.


class Caller(Struct):
    """Whoever waits for the answer."""

    on_progress: OnProgress | None = None
    log_listener: LogListener | None = None
    round_trip: RoundTrip | None = None
    ask: Ask | None = None  # Only what `round_trip` declares. Gives the result itself, or raises Unanswered.
    tell: Tell | None = None
    conversation: str | None = None  # The same for all calls of one client connection, where that is known.
    has_left: bool = False
    on_leave: Callable[[], None] | None = None
    has_hung_up: bool = False
    on_hang_up: Callable[[], None] | None = None
    on_held: Callable[[str], bool] | None = None  # Takes the id of an approval to wait for. False declines to wait.
    identify: Callable[[], Awaitable[object]] | None = None  # Gives whoever holds its key now.
    may_detach: bool = False  # It may be answered `in_progress` while the call goes on.
    is_detached: bool = False
    on_admitted: Callable[[str], None] | None = None  # Takes the call's id.
    kept: str | None = None  # The agent for which its answer is kept, if it is.

    @property
    def misses_answer(self) -> bool:
        return self.has_left or self.has_hung_up or self.is_detached

    def hang_up(self) -> None:
        """It will read no answer. That ends a wait, and in itself cancels nothing."""
        self.has_hung_up = True
        if self.on_hang_up:
            self.on_hang_up()

    def leave(self) -> None:
        """It has hung up or cancelled. The call still runs to its end, and so is always recorded."""
        self.has_left = True
        self.hang_up()
        if self.on_leave:
            self.on_leave()


class Aim(Struct, frozen=True):
    """What provenance needs of a call's arguments, as keyed hashes."""

    targets: dict[str, tuple[tuple[bytes, ...], bytes | None]]  # Of each one's words, and of a short id as a field.
    words: set[bytes] | None  # Of all its words. None if they are too many.


class Purpose(StrEnum):
    """Why the gateway makes a call of its own."""

    BEFORE = "before"
    VERIFY = "verify"
    UNDO = "undo"
    CHECK = "check"  # Of a plan's step.

    @property
    def is_operators(self) -> bool:
        """Whether an operator wrote the call. What an agent wrote has only that agent's rights."""
        return self is not Purpose.CHECK


class Call(Struct, frozen=True):
    agent: Agent
    api: Api
    tool_name: str
    arguments: dict[str, Any] = {}
    run_id: str = IMPLICIT_RUN
    idempotency_key: str | None = None
    trace: Trace | None = None  # The caller's place in it, until the call has a span of its own.
    size_bytes: int = 0
    error: Error | None = None  # Why the request could not be read.
    stands_in_for: str | None = None  # The id of the call whose fallback this is.
    caller: Caller = field(default_factory=Caller)
    method: str | None = None  # MCP's, for a resource or a prompt. A tool's call has none.
    parent_id: str | None = None  # The call for which the gateway makes this one.
    purpose: Purpose | None = None
    in_rollback: bool = False  # It is an undo, or is made for one.
    retries_to_deadline: bool = False  # In place of the default number of attempts.
    hidden: dict[str, str] | None = None  # What is stored in place of arguments that come from masked values.
    prefer: Prefer | None = None

    # From the executor, and from guards' `on_request`.
    id: str = ""
    started: float = 0
    request: HttpRequest | None = None  # The arguments on the wire, for an HTTP tool.
    repaired: bool = False
    notes: list[str] = []
    fingerprint: str = ""  # With the schema's defaults filled in.
    approvable: tuple[str, ...] = ()  # That, and those of the same call as given and with no default spelt out.
    spellings: tuple[str, ...] = ()  # Those, and any others under which it would be a duplicate.
    key_digest: str | None = None
    aim: Aim | None = None
    principal: str = ""  # Tells apart the users who share the agent's name, where its upstream does.
    user: str = ""  # The same, by all upstreams together: whose part of a run it is.

    @property
    def shown_arguments(self) -> dict[str, Any]:
        return self.arguments | self.hidden if self.hidden else self.arguments
