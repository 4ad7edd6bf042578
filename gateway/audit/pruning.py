"""Deleting old records, on request only, so that what is left still verifies."""

import sqlite3
from contextlib import closing
from pathlib import Path

from gateway.audit.log import FILE_NAME, AuditLog
from gateway.audit.reader import AuditReader
from gateway.audit.records import EventRecord
from gateway.audit.verification import PRUNE_ACTION, Head, verify
from gateway.call import id_prefix, new_id
from gateway.clock import timestamp

_BATCH_ROWS = 1000  # A running gateway waits for each batch.


class NotPruned(Exception):
    pass


def plan_prune(log: AuditReader, before: float) -> tuple[list[Head], int]:
    """Where each chain would start, and how many records would go."""
    starts, count = [], 0
    for chain in log.chains():
        start = Head(chain.chain, chain.pruned_through, chain.pruned_hash)
        for row in log.rows(chain.chain):
            if row.id >= id_prefix(before) and row.seq > chain.pruned_through:
                break
            start, count = max(start, Head(chain.chain, row.seq, row.hash)), count + 1
        if start.seq:
            starts.append(start)
    return starts, count


async def prune(folder: Path, before: float, now: float, operator: str) -> int:
    with AuditReader(folder) as reader:
        # Pruning would destroy the evidence.
        if damage := [problem for problem in verify(reader).problems if "prune was interrupted" not in problem]:
            raise NotPruned(f"the log does not verify ({damage[0]})")
        starts, count = plan_prune(reader, before)
    if not count:
        return 0
    # Each such record names the start of every chain, so that only the latest needs to survive.
    detail = {"before": timestamp(before), "records": count, "starts": list(map(str, starts))}
    log = AuditLog(folder)
    try:
        await log.begin(
            EventRecord(
                event_id=new_id(now), time=timestamp(now), operator=operator, action=PRUNE_ACTION, detail=detail
            ),
            synced=True,
        )
    finally:
        await log.close()
    with closing(sqlite3.connect(folder / FILE_NAME, isolation_level=None, timeout=30)) as db:
        db.execute("PRAGMA secure_delete = ON")
        for chain, seq, digest in starts:
            db.execute("UPDATE chains SET pruned_through = ?, pruned_hash = ? WHERE chain = ?", (seq, digest, chain))
            first = db.execute("SELECT min(seq) FROM records WHERE chain = ?", (chain,)).fetchone()[0] or seq
            for end in [*range(first + _BATCH_ROWS, seq, _BATCH_ROWS), seq]:
                db.execute("DELETE FROM records WHERE chain = ? AND seq <= ?", (chain, end))
    return count
