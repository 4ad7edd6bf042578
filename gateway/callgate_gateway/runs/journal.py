"""What a restarted agent needs to be told: its latest steps, and the writes that may or may not have happened."""

from collections.abc import Container
from typing import Any, Protocol

import msgspec

from callgate_gateway.core.call import Call, is_ours
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import shorten
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.run import KEEP_SECONDS
from callgate_gateway.store.protocol import Append, Transaction
from callgate_registry.tool import Tool

RECENT_STEPS = 50
_MAX_PENDING_WRITES = 200
STEP_CHARS = 200
_WRITE_CHARS = 1000
_SETTLING_SECONDS = 5


class RecentStep(msgspec.Struct, array_like=True):
    time: float
    call_id: str
    tool: str
    arguments: Any
    outcome: str
    executed: str
    user: str = ""

    def to_json(self, reader: str | None) -> dict[str, Any]:
        return {**_shown(self, reader), "outcome": self.outcome, "executed": self.executed}


class PendingWrite(msgspec.Struct):
    time: float
    call_id: str
    tool: str
    arguments: Any
    running_until: float
    user: str = ""

    def to_json(self, reader: str | None, *, running: bool) -> dict[str, Any]:
        return {**_shown(self, reader), "still_running": running}


def _shown(step: RecentStep | PendingWrite, reader: str | None) -> dict[str, Any]:
    """Another user of the agent learns that it happened, and not with what."""
    arguments = step.arguments if reader in (None, step.user) else None
    return {"time": timestamp(step.time), "call_id": step.call_id, "tool": step.tool, "arguments": arguments}


class _Begun(Protocol):
    call_id: str
    running_until: float


read_steps = msgspec.json.Decoder(RecentStep).decode_lines
_read_writes = msgspec.json.Decoder(list[PendingWrite]).decode


def deadline(tool: Tool, now: float) -> float:
    """When a call that has not ended is taken to have died with its process."""
    return now + tool.longest_seconds + _SETTLING_SECONDS


def still_running(begun: _Begun, now: float, *, shared: bool, open_here: Container[str] = ()) -> bool:
    """With an embedded store there is one process, so another's call died with it. In a fleet only time tells."""
    if begun.running_until and begun.call_id in open_here:
        return True  # Even past its deadline, which stands still while a person answers the tool.
    return now < begun.running_until and (shared or is_ours(begun.call_id))


def add_step(txn: Transaction, call: Call, outcome: Outcome) -> None:
    name = outcome.tool.name if outcome.tool else shorten(call.tool_name)
    arguments = brief(outcome.admission.arguments, STEP_CHARS, outcome.tool)
    step = RecentStep(txn.now, call.id, name, arguments, outcome.label, outcome.executed, call.user)
    txn.appends.append(Append(f"recent:{call.run_id}", msgspec.json.encode(step), RECENT_STEPS, KEEP_SECONDS))


def pending_writes(txn: Transaction, run_id: str) -> list[PendingWrite]:
    return _read_writes(txn.get(f"doubts:{run_id}") or b"[]")


def open_write(txn: Transaction, call: Call, tool: Tool, arguments: Any, running_until: float) -> None:
    shown = brief(arguments, _WRITE_CHARS, tool)
    write = PendingWrite(call.started, call.id, call.tool_name, shown, running_until, call.user)
    _save(txn, call.run_id, [*pending_writes(txn, call.run_id), write][-_MAX_PENDING_WRITES:])


def close_write(txn: Transaction, call: Call, *, resolved: bool) -> None:
    kept = [write for write in pending_writes(txn, call.run_id) if not resolved or write.call_id != call.id]
    for write in kept:
        if write.call_id == call.id:
            write.running_until = 0
    _save(txn, call.run_id, kept)


def forget_write(txn: Transaction, run_id: str, call_id: str) -> None:
    if any(write.call_id == call_id for write in pending_writes(txn, run_id)):
        _save(txn, run_id, [write for write in pending_writes(txn, run_id) if write.call_id != call_id])


def undone(txn: Transaction, run_id: str, call_ids: list[str]) -> set[str]:
    """Those that a rollback has undone. Most runs have had none, and one read says so."""
    return {each for each in call_ids if txn.get(f"undone:{run_id}\t{each}")} if txn.get(f"undone:{run_id}") else set()


def mark_undone(txn: Transaction, run_id: str, call_id: str) -> None:
    for key in (f"undone:{run_id}", f"undone:{run_id}\t{call_id}"):
        txn.put(key, b"1", KEEP_SECONDS)


def _save(txn: Transaction, run_id: str, kept: list[PendingWrite]) -> None:
    txn.put(f"doubts:{run_id}", msgspec.json.encode(kept) if kept else None, KEEP_SECONDS)


def brief(arguments: Any, limit: int, tool: Tool | None) -> Any:
    if tool and tool.supplied and isinstance(arguments, dict):  # The agent reads this, and may send it again.
        arguments = tool.visible(arguments)
    encoded = msgspec.json.encode(arguments)
    return msgspec.Raw(encoded) if len(encoded) <= limit else encoded[:limit].decode(errors="ignore") + "…"
