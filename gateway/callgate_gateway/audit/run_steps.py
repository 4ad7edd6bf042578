"""The steps of a named run: its calls in the order in which they began, numbered from its very first."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.pruned_steps import keep_steps, kept_steps, pruned_steps
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, decode_call
from callgate_gateway.audit.sources import Source
from callgate_gateway.core.call import IMPLICIT_RUN

# The expression keeps the planner on the index of runs.
_OF_RUN = "FROM records WHERE kind = 'call' AND run_id = ? AND agent || '' = ?"
_IDS_AT_ONCE = 500
_OUTLASTING = """
WITH starts (chain, seq) AS (VALUES {starts}), due AS (
    SELECT run_id, agent, max(id) AS last_id FROM starts JOIN records
    ON records.chain = starts.chain AND records.seq <= starts.seq
    WHERE kind || '' = 'call' AND run_id || '' <> ? GROUP BY run_id, agent
)
SELECT due.agent, due.run_id, id FROM due JOIN records
ON kind = 'call' AND records.run_id = due.run_id AND records.agent || '' = due.agent AND id < last_id
LEFT JOIN starts ON starts.chain = records.chain WHERE records.seq > coalesce(starts.seq, 0)
"""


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
            self._kept = kept_steps(log.source, run_id)
        for row in settled:
            rows[row[0]] = row
            self._in_flight.pop(row[0], None)
        self.ids = sorted(rows)
        self.rows: list[tuple[str, str | None, str]] = [rows[call_id] for call_id in self.ids]

    @property
    def length(self) -> int:
        return self.pruned + len(self.ids)

    def number(self, call_id: str) -> int:
        return self._kept.get(call_id) or self.pruned + bisect_left(self.ids, call_id) + 1

    def id_of(self, step: int) -> str | None:
        at = bisect_left(self.ids, step, key=self.number)
        return self.ids[at] if at < len(self.ids) and self.number(self.ids[at]) == step else None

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


def keep_numbers(log: AuditReader, writable: Source, starts: Mapping[str, int], before: float) -> None:
    """Before each chain is pruned through its start: notes the numbers of calls that will outlast later ones."""
    query = _OUTLASTING.format(starts=", ".join(["(?, CAST(? AS BIGINT))"] * len(starts)))
    outlasting = defaultdict[tuple[str, str], list[str]](list)
    for call in log.unsettled(Filter(until=before)):
        if call.agent and call.run_id and call.run_id != IMPLICIT_RUN:
            outlasting[call.agent, call.run_id].append(call.call_id)
    for agent, run_id, call_id in log.source.query(query, *chain.from_iterable(starts.items()), IMPLICIT_RUN):
        outlasting[agent, run_id].append(call_id)
    for (agent, run_id), ids in outlasting.items():
        outline = Outline(log, agent, run_id)
        keep_steps(writable, run_id, {call_id: outline.number(call_id) for call_id in ids})
