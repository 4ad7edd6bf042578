"""What was decided about a call, and what came of it."""

from enum import StrEnum
from typing import Any

from msgspec import UNSET, Struct, field

from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.result import Result
from callgate_gateway.core.run import Run
from callgate_registry.tool import Tool


class Try(Struct, omit_defaults=True):
    """One attempt, as the audit log shows it."""

    outcome: str
    duration_ms: float
    waited_ms: float = 0
    asked: list[str] = []  # What the server asked the caller meanwhile, such as "elicitation.form".


class Verified(StrEnum):
    """What reading back showed of a write."""

    PASSED = "passed"
    FAILED = "failed"
    HELD_BEFORE = "held_before"  # It passed, and proves nothing.
    UNCHECKED = "unchecked"


class Shadow(Struct):
    """A shadow rule that matched, and what would have been decided had it been live."""

    rule: str
    decision: str
    verdict: str


class Earlier(Struct):
    """The call that another one repeats."""

    call_id: str
    outcome: str
    executed: str


class Target(Struct, frozen=True):
    """A value in a call's arguments that no trusted source supplied."""

    value: str
    call_id: str | None = None  # The untrusted read that first had it, if one is known to.
    tool: str | None = None  # That call's tool.


class Admission(Struct):
    """What guards have found out, for later guards and the audit log. Each try at the transaction starts a new one."""

    arguments: Any = None  # Redacted and cut, as they may be stored.
    lineage: list[Run] = []  # The run, then its parent, and so on. Empty if the store was never asked.
    logs: dict[str, bytes] = {}  # Those that the transaction brought back.
    holds: dict[int, Any] = {}  # By each guard's place in the chain.
    admitted: bool = False
    refusal: Exception | None = None
    notes: list[str] = []
    facts: dict[str, Any] = {}  # What conditions see.
    untrusted_targets: list[Target] = []
    shown_targets: list[Target] = []  # Of a refused call: the first few, with secrets redacted.
    verdict: str | None = None
    rule: str | None = None
    rule_message: str | None = None
    allowed_by: str | None = None
    shadow: list[Shadow] = []
    step: str | None = None  # Of the run's plan: the one that lets a write run.
    repeats: Earlier | None = None  # An irreversible call, which only a person can let it repeat.
    duplicate: Error | None = None  # What it is told then.
    needs_approval: bool = False
    approval_id: str | None = None
    approved_by: str | None = None
    upstream_key: str | None = None  # For a tool's `idempotency_header`, if it is not the call's own.
    is_resend: bool = False  # That key is of an earlier call whose outcome is unknown.


class Outcome(Struct):
    call_id: str
    run_id: str
    tool: Tool | None
    admission: Admission = field(default_factory=Admission)
    ended: float = 0
    result: Result | None = None  # With an error, this is the tool's own answer, if it gave one.
    error: Error | None = None
    executed: Executed = Executed.NO
    rejected: bool = False  # The tool's error shows that it did nothing.
    abandoned: bool = False  # Its caller left before there was an answer.
    pending: bool = False  # The call goes on, and this only says so.
    needs_input: bool = False  # The tool wants the same call again, with answers to its questions.
    tries: list[Try] = []
    notes: list[str] = []
    replay_of: str | None = None
    answered_by: str | None = None
    preview: Result | None = None  # Given to the agent in place of a long result.
    masks: tuple[str, ...] = ()  # The ids of those that hid something.
    published: Tool | None = None  # Where a mask applies, the tool with the output schema that the agent was given.
    verified: Verified | None = None
    held_before: bool | None = None  # Whether its check was true before it was sent, if that is known.
    recovered: bool = False  # Its answer was lost and its check passed, so the result is the gateway's own.
    # These are not masked, so they are never sent, and stored only encrypted.
    unmasked: Result | None = None  # Of a call that an operator wrote, where a mask applies.
    before: Any = UNSET  # What the tool's `before` read.
    written: Any = UNSET  # The write's own result, if it has `verify` or `undo`.

    @property
    def label(self) -> str:
        """The audit log's `outcome`."""
        if self.abandoned:
            return "interrupted"
        return self.error.code.value if self.error else "input_required" if self.needs_input else "success"

    @property
    def is_refuted(self) -> bool:
        """Its tool answered with success, and the check found no sign of it."""
        return self.verified is Verified.FAILED and self.error is not None and self.error.code is Code.INVALID_OUTPUT

    @property
    def unused(self) -> bool:
        """Whether to give back what it reserved. A tool that asks for input is called again for the same work."""
        return self.executed is Executed.NO or self.needs_input


class Replay(Exception):
    """Ends a call with an answer that was given before."""

    def __init__(self, call_id: str, result: Result | None, error: Error | None, notes: list[str]) -> None:
        super().__init__(call_id, result, error, notes)
