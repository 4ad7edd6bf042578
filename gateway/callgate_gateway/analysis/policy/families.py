"""Runs and their parents, rebuilt from the audit log."""

from collections import deque
from datetime import datetime

from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord, EventRecord, decode_event
from callgate_gateway.core.run import Run
from callgate_gateway.runs.record import MAX_DEPTH


def run_events(log: AuditReader, *more: str) -> deque[tuple[float, EventRecord]]:
    actions = ("run_opened", "resume_run", *more)
    events = (decode_event(body) for action in actions for body in log.event_bodies(action))
    timed = ((datetime.fromisoformat(event.time).timestamp(), event) for event in events)
    return deque(sorted(timed, key=lambda each: each[1].event_id))


class Families:
    """Give it calls in the order in which they began."""

    def __init__(self, log: AuditReader) -> None:
        self._runs: dict[tuple[str, str], Run] = {}
        self._events = run_events(log, "run_planned")

    def lineage(self, record: CallRecord, now: float) -> list[Run]:
        """The call's run, then its parent, and so on."""
        while self._events and self._events[0][1].event_id < record.call_id:
            at, event = self._events.popleft()
            run = self._run(event.detail["agent"], event.detail["run_id"], at)
            run.parent, run.goal = run.parent or event.detail.get("parent"), run.goal or event.detail.get("goal")
            run.planned |= event.action == "run_planned"
            if event.detail.get("renewed"):
                run.allowance, run.started = run.allowance + 1, at
        agent = str(record.agent)
        lineage = [self._run(agent, str(record.run_id), now)]
        lineage[0].parent = record.parent
        while (parent := lineage[-1].parent) and len(lineage) < MAX_DEPTH:
            lineage.append(self._run(agent, parent, now))
        if record.root and lineage[-1].id != record.root:  # The opening of a run between them has been pruned.
            lineage.append(self._run(agent, record.root, now))
        for run in lineage:
            run.started = run.started or now
        return lineage

    def _run(self, agent: str, run_id: str, now: float) -> Run:
        return self._runs.setdefault((agent, run_id), Run(run_id, now, now))
