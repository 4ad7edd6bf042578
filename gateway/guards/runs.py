"""What the store remembers of a run.

A named run lasts until thirty days after its last call. The implicit run may be many tasks, so it has no record, and
remembers its labels for a sliding hour.
"""

from collections.abc import Iterable
from typing import Any

import msgspec

from gateway.call import IMPLICIT_RUN
from gateway.policy.decision import run_facts
from gateway.store.protocol import Transaction

IMPLICIT_SECONDS = 3600
# Rewriting a run at every call would make parallel calls conflict, so it is renewed hourly and kept an hour longer.
RENEW_SECONDS = 3600
KEEP_SECONDS = 30 * 86_400 + RENEW_SECONDS
_LABEL_RENEW_SECONDS = 10
_PARTS = ("succeeded", "labels")


class Run(msgspec.Struct, omit_defaults=True):
    id: str
    renewed: float
    started: float | None = None  # At its first call.


_decode_run = msgspec.json.Decoder(Run).decode


def load(txn: Transaction, run_id: str) -> Run | None:
    stored = txn.get(f"run:{run_id}")
    return _decode_run(stored) if stored else None


def save(txn: Transaction, run: Run) -> None:
    txn.put(f"run:{run.id}", msgspec.json.encode(run), KEEP_SECONDS)


def enter(txn: Transaction, run_id: str, now: float) -> tuple[list[Run], list[str]]:
    """The run and its ancestors, and the ids of those that were renewed. Any id works without being opened."""
    if run_id == IMPLICIT_RUN:
        return [Run(run_id, now)], []
    lineage, renewed = [load(txn, run_id) or Run(run_id, now)], []
    for run in lineage:
        if now - run.renewed > RENEW_SECONDS:
            renewed.append(run.id)
            for key in (f"{part}:{run.id}" for part in _PARTS):
                if value := txn.get(key):
                    txn.put(key, value, KEEP_SECONDS)
        if run.started is None or run.id in renewed:
            run.started, run.renewed = run.started or now, now
            save(txn, run)
    return lineage, renewed


def facts(txn: Transaction, lineage: list[Run], now: float) -> dict[str, Any]:
    run_id = lineage[0].id
    succeeded = (txn.get(f"succeeded:{run_id}") or b"").decode().split()
    return run_facts(run_id, succeeded, _labels(txn, lineage[-1].id, now))


def add_labels(txn: Transaction, root_id: str, labels: Iterable[str], now: float) -> None:
    known = _labels(txn, root_id, now)
    stale = now - _LABEL_RENEW_SECONDS if root_id == IMPLICIT_RUN else 0
    if new := {label: now for label in labels if known.get(label, 0) <= stale}:
        txn.put(f"labels:{root_id}", msgspec.json.encode(known | new), KEEP_SECONDS)


def add_success(txn: Transaction, run_id: str, tool_name: str) -> None:
    names = txn.get(f"succeeded:{run_id}") or b" "
    if f" {tool_name} ".encode() not in names:
        txn.put(f"succeeded:{run_id}", names + f"{tool_name} ".encode(), KEEP_SECONDS)


def _labels(txn: Transaction, root_id: str, now: float) -> dict[str, float]:
    labels: dict[str, float] = msgspec.json.decode(txn.get(f"labels:{root_id}") or b"{}")
    if root_id == IMPLICIT_RUN:
        return {label: at for label, at in labels.items() if at > now - IMPLICIT_SECONDS - _LABEL_RENEW_SECONDS}
    return labels
