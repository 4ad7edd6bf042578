"""Deleting old records so that what is left verifies, at every step.

An event first says where each chain will start. Then records go in batches, each of which moves the chain's anchor.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from callgate_gateway.audit.index import forget
from callgate_gateway.audit.indexes import INDEXES
from callgate_gateway.audit.pruned_steps import count_pruned
from callgate_gateway.audit.reader import AuditReader, Chain
from callgate_gateway.audit.records import PRUNED, EventRecord
from callgate_gateway.audit.run_steps import keep_numbers
from callgate_gateway.audit.shipping import ship, shipped_through
from callgate_gateway.audit.sources import Source, database_class, open_source
from callgate_gateway.audit.verification import Head, follows, recorded_starts, verify
from callgate_gateway.core.call import id_prefix, new_id
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.locks import try_lock

LOCK_NAME = "prune.lock"
_BATCH_ROWS = 100  # A running gateway may wait for one batch.
_REST = 3  # After a batch, for this many times as long as it took: SQLite gives a waiting writer no turn.

Record = Callable[[EventRecord], None]  # Returns once the event is on disk.


class NotPruned(Exception):
    pass


class AlreadyPruning(NotPruned):
    pass


@dataclass(frozen=True)
class Pruning:
    folder: Path
    database: str | None
    local: bool  # With a database: prune this replica's copy, and not the database.
    before: float
    most: int | None = None  # Records of each chain.

    @property
    def target(self) -> str | None:
        return None if self.local else self.database

    def action(self, log: AuditReader) -> str:
        return log.source.pruned_alone if self.database else PRUNED

    def count(self) -> int:
        with AuditReader(self.folder, self.target) as log:
            return sum(count for _, count in self._new_starts(log))

    def require_sound(self) -> None:
        """Checks the whole log, where `carry_out` checks only what it deletes. Raises NotPruned."""
        with AuditReader(self.folder, self.target) as log:
            if damage := [problem for problem in verify(log).problems if "prune was interrupted" not in problem]:
                raise NotPruned(f"the log does not verify ({damage[0]})")

    def carry_out(
        self, now: float, operator: str | None, record: Record, stopping: Callable[[], bool] = bool, **why: Any
    ) -> int:
        """Returns how many records were due. Raises NotPruned or Unavailable."""
        with self._turn() as source:
            with AuditReader(self.folder, self.target) as log:
                starts, action = list(self._new_starts(log)), self.action(log)
            if not (total := sum(count for _, count in starts)):
                return 0
            # Each such record names the start of every chain, so that only the latest needs to survive.
            detail = {**why, "before": timestamp(self.before), "records": total}
            detail["starts"] = [str(start) for start, _ in starts]
            at = timestamp(now)
            record(EventRecord(event_id=new_id(now), time=at, operator=operator, action=action, detail=detail))
            if self.target:
                with closing(database_class()(self.target, writable=True)) as database:
                    ship(self.folder, database)
            with AuditReader(self.folder, self.target) as log:
                keep_numbers(log, source, {start.chain: start.seq for start, _ in starts}, self.before)
            for start, _ in starts:
                _delete_through(source, start, stopping)
        return total

    @contextmanager
    def _turn(self) -> Iterator[Source]:
        with closing(open_source(self.folder, self.target, writable=True)) as source:
            if self.target:  # The lock ends with the connection.
                lock, won = None, source.query("SELECT pg_try_advisory_lock(hashtext('callgate prune'))")[0][0]
            else:
                won = (lock := try_lock(self.folder / LOCK_NAME)) is not None
            if not won:
                raise AlreadyPruning("another process is pruning the log")
            try:
                yield source
            finally:
                if lock is not None:
                    os.close(lock)

    def _new_starts(self, log: AuditReader) -> Iterator[tuple[Head, int]]:
        """Where each chain would start, and how many of its records would go."""
        chains, recorded, shipped = log.chains(), recorded_starts(log), None
        if self.database and self.local:
            # Writable, since at a first start the database may have no tables yet.
            with closing(open_source(self.folder, self.database, writable=True)) as database:
                shipped = {chain.chain: shipped_through(log.source, database, chain) for chain in chains}
        for chain in chains:
            start = recorded.get(chain.chain, Head(chain.chain, 0, chain.chain))
            start, count = self._new_start(log, chain, start, shipped[chain.chain] if shipped else 2**63)
            if start.seq:
                yield start, count

    def _new_start(self, log: AuditReader, chain: Chain, start: Head, last: int) -> tuple[Head, int]:
        first_kept, count, promised = id_prefix(self.before), 0, start.seq
        head = min(start, Head(chain.chain, chain.pruned_through, chain.pruned_hash))
        due = takewhile(
            lambda row: row.seq <= promised or (row.id < first_kept and row.seq <= last), log.rows(chain.chain)
        )
        for row in islice(due, self.most):
            if row.seq > head.seq:
                if not follows(head, row):  # Pruning would destroy the evidence.
                    raise NotPruned(f"the log does not verify (chain {chain.chain}, record {head.seq + 1})")
                head = Head(chain.chain, row.seq, row.hash)
            count += 1
        return max(start, head), count


def _delete_through(source: Source, start: Head, stopping: Callable[[], bool]) -> None:
    while not stopping():
        began = time.monotonic()
        if not _delete_batch(source, start):
            return
        time.sleep(min(1, _REST * (time.monotonic() - began)))


def _delete_batch(source: Source, start: Head) -> bool:
    """Whether there was any."""
    query = f"SELECT seq, hash FROM records WHERE chain = ? AND seq <= ? ORDER BY seq LIMIT {_BATCH_ROWS}"
    if not (rows := source.query(query, start.chain, start.seq)):
        return False
    seq, digest = rows[-1]
    for index in INDEXES:
        forget(source, index, start.chain, seq)
    with source.transaction():
        query = "UPDATE chains SET pruned_through = ?, pruned_hash = ? WHERE chain = ? AND pruned_through < ?"
        source.query(query, seq, digest, start.chain, seq)
        count_pruned(source, start.chain, seq)
        source.query("DELETE FROM records WHERE chain = ? AND seq <= ?", start.chain, seq)
    return True
