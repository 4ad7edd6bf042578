"""What the audit log stores. This is a stored format: add fields with defaults, and never change one's meaning."""

from typing import Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.outcome import Shadow, Try

FORMAT = 1

SUCCESS = "success"
INTERRUPTED = "interrupted"
RUNNING = "running"
INPUT_REQUIRED = "input_required"

# The actions of a prune: of the only log, of a replica's copy of what it has shipped, and of the fleet's database.
PRUNED, PRUNED_COPY, PRUNED_DATABASE = "prune", "prune_local", "prune_database"

CUT = "[cut"  # Starts the mark that is left inside a value too long to be stored whole.

SCHEMA = """
CREATE TABLE IF NOT EXISTS chains (
    chain TEXT PRIMARY KEY, slot INTEGER NOT NULL, settled_through BIGINT NOT NULL,
    pruned_through BIGINT NOT NULL, pruned_hash TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS records (
    chain TEXT NOT NULL, seq BIGINT NOT NULL, kind TEXT NOT NULL, id TEXT NOT NULL,
    agent TEXT, run_id TEXT, tool TEXT, outcome TEXT, facet TEXT, body TEXT NOT NULL, hash TEXT NOT NULL,
    PRIMARY KEY (chain, seq)
);
CREATE INDEX IF NOT EXISTS calls_by_id ON records (id) WHERE kind = 'call';
CREATE INDEX IF NOT EXISTS calls_by_run ON records (run_id, id) WHERE kind = 'call';
CREATE INDEX IF NOT EXISTS calls_by_facet ON records (facet, id) WHERE kind = 'call';
CREATE INDEX IF NOT EXISTS events_by_run ON records (run_id, id) WHERE kind = 'event';
CREATE INDEX IF NOT EXISTS events_by_id ON records (id) WHERE kind = 'event'
"""


class Whole(msgspec.Struct):
    """What is kept of a value that is stored cut."""

    bytes: int
    sha256: str


class HeldValue(msgspec.Struct, frozen=True):
    """One of a call's untrusted targets."""

    value: str
    call_id: str | None = None  # Whose result first had it, if that is known.


class CallRecord(msgspec.Struct, omit_defaults=True, kw_only=True):
    """A call that leaves has two: its `intent` before it is sent, and the `call` when it ends. A refusal has one."""

    kind: str
    call_id: str
    time: str
    agent: str | None
    run_id: str | None
    tool: str | None
    arguments: Any
    outcome: str
    executed: str
    door: str
    version: str  # Of the files that decided it.
    upstream: str | None = None
    effect: str | None = None
    rule: str | None = None
    verdict: str | None = None  # Policy's: allow, deny or require_approval. None if the call never got that far.
    roles: tuple[str, ...] = ()
    claims: dict[str, Any] | None = None  # Of its token, as audit/claims.py keeps them. None for an agent with a key.
    user: str | None = None  # With a token: a digest that tells the agent's users apart, as far as upstreams do.
    shadow: list[Shadow] = []
    allowed_by: str | None = None  # Where `rule` asked for approval: the rule that granted the call.
    approval_id: str | None = None
    approved_by: str | None = None
    parent: str | None = None
    root: str | None = None  # The topmost run above this one.
    step: str | None = None  # Of its run's plan: the one that let a write run.
    replay_of: str | None = None
    answered_by: str | None = None
    stands_in_for: str | None = None
    parent_id: str | None = None  # The call for which the gateway made this one.
    purpose: str | None = None  # Why it did: before, verify, undo or check.
    verified: str | None = None  # What the tool's `verify` showed: passed, failed, held_before or unchecked.
    trace_id: str | None = None
    repaired: bool = False
    attempts: int = 0
    tries: list[Try] = []
    duration_ms: float | None = None
    result: Any = None
    arguments_cut: Whole | None = None
    result_cut: Whole | None = None
    error: dict[str, Any] | None = None
    notes: list[str] = []
    untrusted: bool | tuple[str, ...] = False  # How its tool was marked.
    untrusted_targets: list[HeldValue] | None = None  # None if policy did not ask.
    passages: list[str] = []  # Of an untrusted result that is stored cut: the text around its addresses and codes.
    supplied: tuple[str, ...] = ()  # The arguments that `set` supplied.
    original: str | None = None  # The tool that a `from` tool is another name for.
    masks: tuple[str, ...] = ()  # Those that hid something.

    def columns(self) -> tuple[str | None, ...]:
        """What is copied out of the body to be indexed: kind, id, agent, run_id, tool, outcome and facet.

        The facet says what sort of call it was, and one index on it serves every combination of filters. Names that a
        caller made up are left out of it, so the deployment bounds the number of facets, and not the log.
        """
        facet = None
        if self.kind == "call":
            run_id, tool = IMPLICIT_RUN if self.run_id == IMPLICIT_RUN else "", self.tool if self.effect else ""
            facet = f"{self.agent or ''}\t{run_id}\t{tool}\t{self.outcome}"
        return self.kind, self.call_id, self.agent, self.run_id, self.tool, self.outcome, facet

    def to_json(self) -> dict[str, Any]:
        """With every field, so that readers of an export need not know the defaults."""
        return {name: msgspec.to_builtins(getattr(self, name)) for name in self.__struct_fields__ if name != "kind"}


class EventRecord(msgspec.Struct, kw_only=True):
    """Something that an operator, or the gateway itself, did."""

    kind: str = "event"
    event_id: str
    time: str
    operator: str | None
    action: str
    detail: dict[str, Any]

    def columns(self) -> tuple[str | None, ...]:
        about_a_run = self.detail.get("scope") == "run"
        run_id = self.detail.get("name" if about_a_run else "run_id")
        agent = _indexable(self.detail.get("agent"))
        return self.kind, self.event_id, agent, _indexable(run_id), None, self.action, None

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__struct_fields__ if name != "kind"}


def _indexable(typed: str | None) -> str | None:
    """PostgreSQL takes no NUL, and no long value in an index. One such record would stop its chain from shipping."""
    return typed and typed[:500].replace("\0", "\N{REPLACEMENT CHARACTER}")


decode_call = msgspec.json.Decoder(CallRecord).decode
decode_event = msgspec.json.Decoder(EventRecord).decode


def as_interrupted(intent: CallRecord) -> CallRecord:
    return msgspec.structs.replace(intent, kind="call", outcome=INTERRUPTED)
