"""What became of each request for approval, as its agent may be told. This outlasts the approval itself."""

from typing import Any, Literal

import msgspec

from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.run import KEEP_SECONDS
from callgate_gateway.store.protocol import Transaction

Status = Literal["pending", "approved", "rejected", "used", "expired"]

_KEPT_PAST_EXPIRY_SECONDS = 86_400
_KEPT_PER_RUN = 100
_CLOSED_SHOWN = 10
_OPEN = ("pending", "approved")
_NEXT_STEPS: dict[Status, str] = {
    "pending": "Nobody has decided yet. Wait, or carry on with other work.",
    "approved": "The call has not been made. Send exactly the same call again.",
    "rejected": "Do not repeat the call. Tell the user.",
    "used": "The call was approved, and has been made. Do not repeat it.",
    "expired": "The call was not made. If it is still needed, send it again to ask anew.",
}


class ApprovalState(msgspec.Struct):
    approval_id: str
    tool: str
    user: str
    status: Status
    reason: str | None
    expires: float
    decided_by: str | None = None  # For operators alone.

    def to_json(self) -> dict[str, Any]:
        about = {"approval_id": self.approval_id, "tool": self.tool, "status": self.status}
        expires, next_step = timestamp(self.expires), _NEXT_STEPS[self.status]
        return about | {"reason": self.reason, "expires": expires, "next_step": next_step}


def load(txn: Transaction, approval_id: str) -> ApprovalState | None:
    if not (stored := txn.get(f"approval-state:{approval_id}")):
        return None
    state = msgspec.json.decode(stored, type=ApprovalState)
    if state.status in _OPEN and state.expires <= txn.now:
        state.status = "expired"
    return state


def save(txn: Transaction, state: ApprovalState) -> None:
    seconds = max(0, state.expires - txn.now) + _KEPT_PAST_EXPIRY_SECONDS
    txn.put(f"approval-state:{state.approval_id}", msgspec.json.encode(state), seconds)


def forget(txn: Transaction, approval_id: str) -> None:
    txn.delete(f"approval-state:{approval_id}")


def count_waiter(txn: Transaction, approval_id: str, change: int, seconds: float) -> None:
    count, until = _waiters(txn, approval_id)
    count, until = count + change, max(until, txn.now + seconds)
    value = msgspec.json.encode((count, until)) if count > 0 and until > txn.now else None
    txn.put(f"approval-waiters:{approval_id}", value, until - txn.now, lazy=True)


def waited_for_until(txn: Transaction, approval_id: str) -> float | None:
    """None if no caller holds a request open for the decision."""
    count, until = _waiters(txn, approval_id)
    return until if count else None


def _waiters(txn: Transaction, approval_id: str) -> tuple[int, float]:
    return msgspec.json.decode(txn.get(f"approval-waiters:{approval_id}") or b"[0,0]", type=tuple[int, float])


def add_to_run(txn: Transaction, run_id: str, approval_id: str) -> None:
    if approval_id in (ids := _ids(txn, run_id)):
        return
    if len(ids) >= _KEPT_PER_RUN:
        closed = (each for each in ids if (state := load(txn, each)) is None or state.status not in _OPEN)
        ids.remove(next(closed, ids[0]))
    txn.put(f"run-approvals:{run_id}", msgspec.json.encode([*ids, approval_id]), KEEP_SECONDS)


def of_run(txn: Transaction, run_id: str, user: str | None) -> list[ApprovalState]:
    """Those still open and the last few others, oldest first. With no `user`, everyone's."""
    states = [state for each in _ids(txn, run_id) if (state := load(txn, each)) and user in (None, state.user)]
    closed = [state for state in states if state.status not in _OPEN][-_CLOSED_SHOWN:]
    return [state for state in states if state.status in _OPEN or state in closed]


def _ids(txn: Transaction, run_id: str) -> list[str]:
    return msgspec.json.decode(txn.get(f"run-approvals:{run_id}") or b"[]", type=list[str])
