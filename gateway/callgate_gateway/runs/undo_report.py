"""What a rollback is asked, and what it answers. Neither holds a write's arguments or any result."""

from typing import Annotated, Any, Self

from msgspec import Meta, Struct

from callgate_gateway.core.call import Agent, Api
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.trace import Trace
from callgate_gateway.runs.undo_log import Entry

_Id = Annotated[str, Meta(min_length=1, max_length=200)]


class Asker(Struct, frozen=True):
    agent: str  # Whose run it is.
    api: Api
    caller: Agent | None = None  # If the agent itself asks.
    operator: str | None = None
    trace: Trace | None = None


class RollbackRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    to: Annotated[_Id, Meta(description="A finished step or a call's id, which is kept.")] | None = None
    dry_run: bool = False
    skip: Annotated[list[_Id], Meta(max_length=1000, description="Writes to leave as they are.")] = []


class Item(Struct, omit_defaults=True):
    call_id: str
    run_id: str
    tool: str
    time: str
    undo_tool: str | None = None
    undo_call_id: str | None = None
    reason: str | None = None
    message: str | None = None
    approval_id: str | None = None
    retryable: bool = False

    @classmethod
    def of(cls, entry: Entry, reason: str | None = None, message: str | None = None, **more: Any) -> Self:
        about = entry.call_id, entry.runs[0], entry.tool, timestamp(entry.time)
        return cls(*about, reason=reason, message=message, **more)


class Report(Struct):
    """Each list is newest first."""

    run_id: str
    to: str | None
    dry_run: bool
    complete: bool = False  # Nothing failed, and nothing is left or in doubt.
    remaining: int = 0  # The older writes that it did not reach.
    undone: list[Item] = []
    failed: list[Item] = []  # Where it stopped.
    cannot_undo: list[Item] = []
    reopened: list[str] = []  # Steps of the plan.
    next_step: str | None = None  # Unless it is complete: a model would take any answer for a success.
