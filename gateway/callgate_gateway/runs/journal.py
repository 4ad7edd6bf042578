"""What a restarted agent needs to be told: its latest steps, and the writes that may or may not have happened."""

from typing import Any

import msgspec

from callgate_gateway.core.call import Call, is_ours
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import shorten
from callgate_gateway.runs.record import KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction

RECENT_STEPS = 50
_MAX_DOUBTS = 200
_STEP_CHARS = 200
_DOUBT_CHARS = 1000


class Step(msgspec.Struct, array_like=True):
    time: float
    call_id: str
    tool: str
    arguments: Any
    outcome: str
    executed: str

    def to_json(self) -> dict[str, Any]:
        return {**msgspec.structs.asdict(self), "time": timestamp(self.time)}


class Doubt(msgspec.Struct):
    """A write from just before it is sent until its outcome is known, which after a crash is never."""

    time: float
    call_id: str
    tool: str
    arguments: Any
    running_until: float

    def to_json(self, *, running: bool) -> dict[str, Any]:
        shown = {"time": timestamp(self.time), "call_id": self.call_id, "tool": self.tool, "arguments": self.arguments}
        return {**shown, "still_running": running}


read_steps = msgspec.json.Decoder(Step).decode_lines
_read_doubts = msgspec.json.Decoder(list[Doubt]).decode


def still_running(call_id: str, running_until: float, now: float, *, shared: bool) -> bool:
    """With an embedded store there is one process, so another's call died with it. In a fleet only time tells."""
    return now < running_until and (shared or is_ours(call_id))


def steps_key(run_id: str) -> str:
    return f"recent:{run_id}"


def add_step(txn: Transaction, call: Call, arguments: Any, now: float) -> Step:
    step = Step(
        now, call.id, shorten(call.tool_name), _brief(arguments, _STEP_CHARS), call.outcome, call.executed.value
    )
    txn.append(steps_key(call.run_id), msgspec.json.encode(step), RECENT_STEPS, KEEP_SECONDS)
    return step


def doubts(txn: Transaction, run_id: str) -> list[Doubt]:
    return _read_doubts(txn.get(f"doubts:{run_id}") or b"[]")


def open_doubt(txn: Transaction, call: Call, arguments: Any, running_until: float) -> None:
    doubt = Doubt(call.started, call.id, call.tool_name, _brief(arguments, _DOUBT_CHARS), running_until)
    _save(txn, call.run_id, [*doubts(txn, call.run_id), doubt][-_MAX_DOUBTS:])


def close_doubt(txn: Transaction, call: Call, *, resolved: bool) -> None:
    kept = [doubt for doubt in doubts(txn, call.run_id) if not resolved or doubt.call_id != call.id]
    for doubt in kept:
        if doubt.call_id == call.id:
            doubt.running_until = 0
    _save(txn, call.run_id, kept)


def _save(txn: Transaction, run_id: str, kept: list[Doubt]) -> None:
    if kept:
        txn.put(f"doubts:{run_id}", msgspec.json.encode(kept), KEEP_SECONDS)
    else:
        txn.delete(f"doubts:{run_id}")


def _brief(arguments: Any, limit: int) -> Any:
    encoded = msgspec.json.encode(arguments)
    return arguments if len(encoded) <= limit else encoded[:limit].decode(errors="ignore") + "…"
