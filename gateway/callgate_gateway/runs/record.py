"""What the store holds for a run."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS, RENEW_SECONDS, Run
from callgate_gateway.policy.decision import run_facts
from callgate_gateway.policy.files import MAX_AMOUNT, Limit
from callgate_gateway.runs import meters
from callgate_gateway.store.protocol import Transaction

MAX_DEPTH = 8
_LABEL_RENEW_SECONDS = 10
_PARTS = ("succeeded", "labels", "memory", "doubts", "untrusted", "vouched", "supplied", "undo")
_PLAN_PARTS = ("plan", "plan_progress", "plan_tools", "plan_summary", "plan_writes")

Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_AMOUNT)]
Quantity = Annotated[float, msgspec.Meta(ge=0, le=MAX_AMOUNT)]


_decode_run = msgspec.json.Decoder(Run).decode


def load(txn: Transaction, run_id: str) -> Run | None:
    return _decode_run(stored) if (stored := txn.get(f"run:{run_id}")) else None


def save(txn: Transaction, run: Run, *, lazy: bool = False) -> None:
    """Only `renew` lengthens its life: a run that outlived its counters and labels would have been reset."""
    txn.put(f"run:{run.id}", msgspec.json.encode(run), max(1, run.renewed + KEEP_SECONDS - txn.now), lazy=lazy)


def renew(txn: Transaction, run: Run, limits: list[Limit]) -> None:
    """With all that it holds and has spent. The caller saves the run."""
    run.renewed = txn.now
    for key in (f"{part}:{run.id}" for part in _PARTS + _PLAN_PARTS * run.planned):
        if value := txn.get(key):
            txn.put(key, value, KEEP_SECONDS, lazy=True)
    for meter in (*meters.of_limits(limits, [run]), *meters.of_budgets([run]), *meters.of_usage([run])):
        if meter.account and not meter.window:
            txn.spends[meter.key] = meter.add(0, txn.now)


def lineage_of(txn: Transaction, run_id: str) -> list[Run]:
    """The run, then its parent, and so on. Any id works without being opened."""
    stored = None if run_id == IMPLICIT_RUN else txn.get(f"run:{run_id}")
    lineage = [_decode_run(stored) if stored else Run(run_id, txn.now, txn.now)]
    while parent_id := lineage[-1].parent:
        parent = load(txn, parent_id)
        # A parent that has expired must not free its child, nor can a later run of that name adopt it.
        if parent is None or parent.created > lineage[-1].created or len(lineage) > MAX_DEPTH:
            parent = Run(parent_id, txn.now, txn.now, status="cancelled")
        lineage.append(parent)
    return lineage


def keep_alive(txn: Transaction, lineage: list[Run], limits: list[Limit]) -> None:
    """Marks a call in these runs."""
    for run in lineage if lineage[0].id != IMPLICIT_RUN else ():
        idle = run.started is None or run.status == "pending" or (run.status != "running" and run is lineage[0])
        starting = idle and not any(each.stopped for each in lineage)
        if stale := txn.now - run.renewed > RENEW_SECONDS:
            renew(txn, run, limits)
        if starting:
            run.started, run.status = run.started or txn.now, "running"
        if starting or stale:
            save(txn, run, lazy=True)


def facts(txn: Transaction, lineage: list[Run]) -> dict[str, Any]:
    run_id = lineage[0].id
    succeeded = (txn.get(f"succeeded:{run_id}") or b"").decode().split()
    return run_facts(run_id, succeeded, labels_of(txn, lineage[-1].id), any(run.planned for run in lineage))


def add_labels(txn: Transaction, root_id: str, labels: Iterable[str]) -> None:
    known = labels_of(txn, root_id)
    stale = txn.now - _LABEL_RENEW_SECONDS if root_id == IMPLICIT_RUN else 0
    if new := {label: txn.now for label in labels if known.get(label, 0) <= stale}:
        txn.put(f"labels:{root_id}", msgspec.json.encode(known | new), KEEP_SECONDS)


def add_success(txn: Transaction, run_id: str, tool_name: str) -> None:
    names = txn.get(f"succeeded:{run_id}") or b" "
    if f" {tool_name} ".encode() not in names:
        txn.put(f"succeeded:{run_id}", names + f"{tool_name} ".encode(), KEEP_SECONDS)


def has_succeeded(txn: Transaction, run_id: str, tool_name: str) -> bool:
    return f" {tool_name} ".encode() in (txn.get(f"succeeded:{run_id}") or b"")


def remove_successes(txn: Transaction, run_id: str, tool_names: list[str]) -> None:
    for name in tool_names:
        if names := txn.get(f"succeeded:{run_id}"):
            txn.put(f"succeeded:{run_id}", names.replace(f" {name} ".encode(), b" "), KEEP_SECONDS)


def labels_of(txn: Transaction, root_id: str) -> dict[str, float]:
    labels: dict[str, float] = msgspec.json.decode(txn.get(f"labels:{root_id}") or b"{}")
    if root_id == IMPLICIT_RUN:
        return {label: at for label, at in labels.items() if at > txn.now - IMPLICIT_SECONDS - _LABEL_RENEW_SECONDS}
    return labels
