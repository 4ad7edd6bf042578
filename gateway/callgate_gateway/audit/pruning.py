"""Deleting old records, on request only, so that what is left still verifies."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from callgate_gateway.audit.log import AuditLog
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import PRUNED, EventRecord
from callgate_gateway.audit.shipping import ship, shipped_head
from callgate_gateway.audit.sources import Source, database_class, open_source
from callgate_gateway.audit.verification import Head, verify
from callgate_gateway.core.call import id_prefix, new_id
from callgate_gateway.core.clock import timestamp

_BATCH_ROWS = 1000  # A running gateway waits for each batch.


class NotPruned(Exception):
    pass


@dataclass(frozen=True)
class Pruning:
    folder: Path
    database: str | None
    local: bool  # With a database: prune this replica's copy, and not the database.
    before: float

    @property
    def _target(self) -> str | None:
        return None if self.local else self.database

    def count(self) -> int:
        with AuditReader(self.folder, self._target) as log:
            return sum(count for _, count in self._new_starts(log))

    async def carry_out(self, now: float, operator: str) -> int:
        with AuditReader(self.folder, self._target) as log:
            # Pruning would destroy the evidence.
            if damage := [problem for problem in verify(log).problems if "prune was interrupted" not in problem]:
                raise NotPruned(f"the log does not verify ({damage[0]})")
            starts, action = list(self._new_starts(log)), log.source.pruned_alone if self.database else PRUNED
        if not (total := sum(count for _, count in starts)):
            return 0
        # Each such record names the start of every chain, so that only the latest needs to survive.
        detail = {"before": timestamp(self.before), "records": total, "starts": [str(start) for start, _ in starts]}
        await self._record(
            EventRecord(event_id=new_id(now), time=timestamp(now), operator=operator, action=action, detail=detail)
        )
        with closing(open_source(self.folder, self._target, writable=True)) as source:
            for start, _ in starts:
                _delete_through(source, start)
        return total

    def _new_starts(self, log: AuditReader) -> Iterator[tuple[Head, int]]:
        """Where each chain would start, and how many of its records would go."""
        shipped = None
        if self.database and self.local:
            with closing(open_source(self.folder, self.database)) as database:
                shipped = {chain.chain: shipped_head(database, chain.chain)[0] for chain in log.chains()}
        for chain in log.chains():
            start, count = Head(chain.chain, chain.pruned_through, chain.pruned_hash), 0
            for row in log.rows(chain.chain):
                stays = row.id >= id_prefix(self.before) or (shipped and row.seq > shipped.get(chain.chain, 0))
                if stays and row.seq > chain.pruned_through:
                    break
                start, count = max(start, Head(chain.chain, row.seq, row.hash)), count + 1
            if start.seq:
                yield start, count

    async def _record(self, event: EventRecord) -> None:
        log = AuditLog(self.folder)
        try:
            await log.begin(event, synced=True)
            if self._target:
                with closing(database_class()(self._target, writable=True)) as database:
                    ship(self.folder, database)
        finally:
            await log.close()


def _delete_through(source: Source, start: Head) -> None:
    chain, seq, digest = start
    source.query("UPDATE chains SET pruned_through = ?, pruned_hash = ? WHERE chain = ?", seq, digest, chain)
    first = source.query("SELECT min(seq) FROM records WHERE chain = ?", chain)[0][0] or seq
    for end in [*range(first + _BATCH_ROWS, seq, _BATCH_ROWS), seq]:
        source.query("DELETE FROM records WHERE chain = ? AND seq <= ?", chain, end)
