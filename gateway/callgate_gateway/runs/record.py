"""What the store holds for a run.

A named run lasts until thirty days after its last call. The implicit run may be many tasks, so it has no record, and
remembers its labels for a sliding hour.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.policy.decision import run_facts
from callgate_gateway.policy.files import MAX_AMOUNT
from callgate_gateway.store.protocol import Transaction

IMPLICIT_SECONDS = 3600
# Rewriting a run at every call would make parallel calls conflict, so it is renewed hourly and kept an hour longer.
RENEW_SECONDS = 3600
KEEP_SECONDS = 30 * 86_400 + RENEW_SECONDS
MAX_DEPTH = 8
_LABEL_RENEW_SECONDS = 10
_PARTS = ("succeeded", "labels", "memory", "doubts")

Status = Literal["pending", "running", "needs_input", "completed", "failed", "cancelled"]
ENDED = ("completed", "failed", "cancelled")

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_AMOUNT)]
Quantity = Annotated[float, msgspec.Meta(ge=0, le=MAX_AMOUNT)]


class Budget(msgspec.Struct, omit_defaults=True, frozen=True):
    calls: int | None = None
    duration: float | None = None
    tokens: int | None = None
    cost: float | None = None


class Run(msgspec.Struct, omit_defaults=True):
    id: str
    created: float
    renewed: float
    started: float | None = None  # At its first call.
    status: Status = "pending"
    goal: str | None = None
    parent: str | None = None
    scope: list[tuple[str, ...]] = []  # Lists of globs. A tool must match one glob of every list.
    budget: Budget | None = None
    paused: str | None = None  # Why. Only an operator clears it.
    resumed_after: str = ""  # A call id. Earlier steps no longer count towards a pause.
    allowance: int = 0  # How often an operator has started its limits afresh.

    @property
    def stopped(self) -> bool:
        return self.status in ENDED or self.paused is not None

    @property
    def account(self) -> str:
        """What its spending is counted under."""
        return f"{self.id}\t{self.allowance}" if self.allowance else self.id


_decode_run = msgspec.json.Decoder(Run).decode


def load(txn: Transaction, run_id: str) -> Run | None:
    stored = txn.get(f"run:{run_id}")
    return _decode_run(stored) if stored else None


def save(txn: Transaction, run: Run, now: float) -> None:
    """Only `renew` lengthens its life: a run that outlived its counters and labels would have been reset."""
    txn.put(f"run:{run.id}", msgspec.json.encode(run), max(1, run.renewed + KEEP_SECONDS - now))


def renew(txn: Transaction, run: Run, now: float) -> None:
    """The caller saves the run, and renews its counters."""
    run.renewed = now
    for key in (f"{part}:{run.id}" for part in _PARTS):
        if value := txn.get(key):
            txn.put(key, value, KEEP_SECONDS)


def lineage_of(txn: Transaction, run_id: str, now: float) -> list[Run]:
    """The run, then its parent, and so on. Any id works without being opened."""
    lineage = [(run_id != IMPLICIT_RUN and load(txn, run_id)) or Run(run_id, now, now)]
    while parent_id := lineage[-1].parent:
        parent = load(txn, parent_id)
        # A parent that has expired must not free its child, nor can a later run of that name adopt it.
        if parent is None or parent.created > lineage[-1].created or len(lineage) > MAX_DEPTH:
            parent = Run(parent_id, now, now, status="cancelled")
        lineage.append(parent)
    return lineage


def keep_alive(txn: Transaction, lineage: list[Run], now: float) -> list[Run]:
    """Marks a call in these runs. Returns those that were renewed, whose counters need renewing too."""
    renewed, stopped = [], any(run.stopped for run in lineage)
    for run in lineage if lineage[0].id != IMPLICIT_RUN else ():
        if stopped:
            starting = False
        else:
            starting = run.started is None or run.status == "pending" or (run.status != "running" and run is lineage[0])
        if stale := now - run.renewed > RENEW_SECONDS:
            renewed.append(run)
            renew(txn, run, now)
        if starting:
            run.started, run.status = run.started or now, "running"
        if starting or stale:
            save(txn, run, now)
    return renewed


def facts(txn: Transaction, lineage: list[Run], now: float) -> dict[str, Any]:
    run_id = lineage[0].id
    succeeded = (txn.get(f"succeeded:{run_id}") or b"").decode().split()
    return run_facts(run_id, succeeded, labels_of(txn, lineage[-1].id, now))


def add_labels(txn: Transaction, root_id: str, labels: Iterable[str], now: float) -> None:
    known = labels_of(txn, root_id, now)
    stale = now - _LABEL_RENEW_SECONDS if root_id == IMPLICIT_RUN else 0
    if new := {label: now for label in labels if known.get(label, 0) <= stale}:
        txn.put(f"labels:{root_id}", msgspec.json.encode(known | new), KEEP_SECONDS)


def add_success(txn: Transaction, run_id: str, tool_name: str) -> None:
    names = txn.get(f"succeeded:{run_id}") or b" "
    if f" {tool_name} ".encode() not in names:
        txn.put(f"succeeded:{run_id}", names + f"{tool_name} ".encode(), KEEP_SECONDS)


def labels_of(txn: Transaction, root_id: str, now: float) -> dict[str, float]:
    labels: dict[str, float] = msgspec.json.decode(txn.get(f"labels:{root_id}") or b"{}")
    if root_id == IMPLICIT_RUN:
        return {label: at for label, at in labels.items() if at > now - IMPLICIT_SECONDS - _LABEL_RENEW_SECONDS}
    return labels
