"""The steps of a named run: its calls in the order in which they began, numbered from its very first."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.pruned_steps import pruned_steps
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, decode_call

# The expression keeps the planner on the index of runs.
_OF_RUN = "FROM records WHERE kind = 'call' AND run_id = ? AND agent || '' = ?"
_IDS_AT_ONCE = 500


class Outline:
    """Each step's id, tool and outcome. Records are read only when asked for, so a long run costs little."""

    def __init__(self, log: AuditReader, agent: str, run_id: str) -> None:
        self._log, self._run = log, (run_id, agent)
        # Read first, so that a call that ends meanwhile is found twice rather than never.
        self._in_flight = {call.call_id: call for call in log.unsettled(Filter(agent, run_id))}
        rows = {call.call_id: (call.call_id, call.tool, call.outcome) for call in self._in_flight.values()}
        with log.source.snapshot():
            settled = log.source.bulk(f"SELECT id, tool, outcome {_OF_RUN}", *self._run)
            self.pruned = pruned_steps(log.source, agent, run_id)
        for row in settled:
            rows[row[0]] = row
            self._in_flight.pop(row[0], None)
        self.ids = sorted(rows)
        self.rows: list[tuple[str, str | None, str]] = [rows[call_id] for call_id in self.ids]

    @property
    def length(self) -> int:
        return self.pruned + len(self.ids)

    def number(self, call_id: str) -> int:
        return self.pruned + bisect_left(self.ids, call_id) + 1

    def id_of(self, step: int) -> str | None:
        return self.ids[step - self.pruned - 1] if self.pruned < step <= self.length else None

    def read(self, ids: Sequence[str]) -> Iterator[CallRecord]:
        """In the order given. One that has been pruned since is left out."""
        start, size = 0, 1  # Some readers want only the first.
        while batch := ids[start : start + size]:
            query = f"SELECT id, body FROM records WHERE kind = 'call' AND id IN ({', '.join('?' * len(batch))})"
            found = dict(self._log.source.bulk(query, *batch))
            for call_id in batch:
                if call := decode_call(found[call_id]) if call_id in found else self._in_flight.get(call_id):
                    yield call
            start, size = start + size, min(16 * size, _IDS_AT_ONCE)

    def undos_after(self, call_id: str) -> list[CallRecord]:
        query = f"SELECT body {_OF_RUN} AND id > ? AND body LIKE ? ORDER BY id"
        rows = self._log.source.query(query, *self._run, call_id, '%"purpose":"undo"%')
        return [call for (body,) in rows if (call := decode_call(body)).purpose == "undo"]
