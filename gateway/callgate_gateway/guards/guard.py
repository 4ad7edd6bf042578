"""The one interface of every check on a call.

A guard has `build`, and whichever hooks it needs. One that is not built for an agent and tool, or lacks a hook, costs
that call nothing. Only `before_send` and `after` may do I/O. A guard that crashes refuses the call, or withholds its
result.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from msgspec import Struct

from callgate_gateway.audit.events import Events
from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.redaction import Redactor
from callgate_gateway.config.deployment import Deployment
from callgate_gateway.core.call import Agent, Call, Caller, Purpose
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.policy.conditions import Expression
from callgate_gateway.policy.decision import CompiledPolicy, Policy
from callgate_gateway.policy.offerings import Grants
from callgate_gateway.resilience.breaker import Circuits
from callgate_gateway.runs.approvals import Inbox
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.runs.halts import Halts
from callgate_gateway.runs.results import ResultStore
from callgate_gateway.runs.step_pages import ReadAudit
from callgate_gateway.runs.store import RunStore
from callgate_gateway.runs.undo_report import Asker, Report, RollbackRequest
from callgate_gateway.runs.waiting import Waiting
from callgate_gateway.store.protocol import Store, Transaction
from callgate_gateway.upstreams.upstream import Upstream
from callgate_registry.tool import Tool


class Guard(Struct, eq=False):
    """Its fields are shared by many calls. What it keeps of one is its *hold*: what `admit` or `on_result` returned.

    A guard that has `admit` is asked to `confirm` and `settle` only while it has a hold.
    """

    @classmethod
    def build(cls, context: "Context") -> Self | None:
        """Runs once for an agent and tool. None if it does not apply."""
        raise NotImplementedError

    def on_request(self, call: Call) -> Call:
        """Raises Refused, or returns the call. Arguments that it rewrites are validated again."""
        return call

    def admit(self, call: Call, txn: Transaction, admission: Admission) -> Any:
        """Reads, reserves, or raises Refused, which writes nothing. It may be run again."""

    def confirm(self, call: Call, hold: Any, txn: Transaction, admission: Admission) -> None:
        """Judges the counters and logs that the transaction brought back. Raises Refused, which undoes it."""

    async def before_send(self, call: Call, outcome: Outcome) -> None:
        """Does what needs I/O once a write is admitted and its `before` is read. Raises Refused, and none is sent."""

    def on_result(self, call: Call, outcome: Outcome) -> Any:
        """Checks or changes any outcome, a refusal too, before anything stores it."""

    def settle(self, call: Call, hold: Any, outcome: Outcome, txn: Transaction) -> None:
        """Completes or gives back, however the call ended. It may be run again."""

    async def after(self, call: Call, outcome: Outcome) -> None:
        """Does what needs I/O of its own, once the call is settled and before it is recorded."""


@dataclass(frozen=True)
class Context:
    """All that is known of a call before it is made."""

    agent: Agent
    tool: Tool  # For a name that no tool has, `UNKNOWN_TOOL`.
    upstream: Upstream | None
    expectation: Expression | None
    deployment: Deployment
    redactor: Redactor
    unlisted_prefixes: tuple[str, ...]
    tools: Mapping[str, Tool]
    policies: Policy
    grants: Grants
    upstreams: Mapping[str, Upstream]
    services: "Services"
    purpose: Purpose | None = None
    may_detach: bool = False  # The calls are ones that may go on in the background.

    @property
    def policy(self) -> CompiledPolicy:
        return self.policies.compile(self.agent, self.tool, granted=bool(self.purpose and self.purpose.is_operators))


@dataclass(frozen=True)
class Services:
    """What outlives a reload."""

    store: Store
    audit: AuditLog
    clock: Clock
    fingerprints: Fingerprints
    halts: Halts
    inbox: Inbox
    runs: RunStore
    results: ResultStore
    circuits: Circuits
    events: Events
    waiting: Waiting
    read_audit: ReadAudit
    callers: dict[str, Caller]  # Of the calls that this process has in flight, by id.
    execute: Callable[[Call, Any], Awaitable[Outcome]]  # Makes a call under a snapshot.
    local_key: Callable[[], str]  # The secret in the state folder.
    roll_back: Callable[[Asker, str, RollbackRequest], Awaitable[Report]]
