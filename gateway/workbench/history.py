"""Turning audit records back into calls, each with what its run had done by then."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime

from gateway.audit.reader import AuditReader, Filter
from gateway.audit.records import SUCCESS, CallRecord
from gateway.call import IMPLICIT_RUN
from gateway.errors import Executed
from gateway.identity import Agent
from gateway.policy.decision import Facts, run_facts
from gateway.runs.record import IMPLICIT_SECONDS, KEEP_SECONDS
from gateway.snapshot import Snapshot
from gateway.workbench.trial import Case

_TICK = 0.001  # The log's times are cut to milliseconds.


@dataclass(slots=True)
class _Run:
    last_call: float = 0
    succeeded: dict[str, float] = field(default_factory=dict)  # When each tool first finished.
    labels: dict[str, float] = field(default_factory=dict)  # When each was last picked up. A family shares one.

    def facts(self, run_id: str, now: float) -> Facts:
        oldest = now - IMPLICIT_SECONDS if run_id == IMPLICIT_RUN else 0
        succeeded = (name for name, finished in self.succeeded.items() if finished <= now + _TICK)
        return run_facts(run_id, succeeded, (label for label, at in self.labels.items() if at > oldest))


def was_sent(record: CallRecord) -> bool:
    return record.replay_of is None and (record.attempts > 0 or record.executed != Executed.NO)


def logged_cases(snapshot: Snapshot, log: AuditReader, where: Filter) -> Iterator[tuple[CallRecord, Case | None]]:
    """Each call of an agent, with no case where that agent can no longer sign in."""
    reads_run = any(rule.when and rule.when.reads("run") for rule in snapshot.deployment.policy.rules)
    runs: OrderedDict[tuple[str, str], _Run] = OrderedDict()
    # Calls that are not asked for still make up the past of their run and its family.
    for record in log.calls(replace(where, run_id=None, tool=None, since=None) if reads_run else where):
        if record.agent is None or record.run_id is None or record.tool is None:
            continue
        now = datetime.fromisoformat(record.time).timestamp()
        run = _enter(runs, (record.agent, record.run_id), now) if reads_run else _Run()
        if reads_run and record.parent:
            run.labels = _enter(runs, (record.agent, record.parent), now).labels
        if where.admits(record):
            keyed = snapshot.deployment.keyring.agents.get(record.agent)
            agent, facts = keyed or Agent(record.agent, record.roles), run.facts(record.run_id, now)
            case = Case(agent, record.tool, record.arguments, facts, now, from_log=True, claims_hidden=not keyed)
            yield record, case if keyed or snapshot.may_have("agent", record.agent) else None
        if was_sent(record) and (tool := snapshot.tools.get(record.tool)):
            run.labels.update(dict.fromkeys(tool.labels, now))
        if record.outcome == SUCCESS and not (record.answered_by or record.replay_of):
            finished = now + (record.duration_ms or 0) / 1000
            run.succeeded[record.tool] = min(finished, run.succeeded.get(record.tool, finished))


def find_call(snapshot: Snapshot, log: AuditReader, call_id: str) -> tuple[CallRecord, Case | None] | None:
    just_after = call_id + "0"
    record = next(log.calls(Filter(before=just_after), newest_first=True), None)
    if record is None or record.call_id != call_id:
        return None
    cases = logged_cases(snapshot, log, Filter(record.agent, record.run_id, before=just_after))
    return next((pair for pair in cases if pair[0].call_id == call_id), (record, None))


def _enter(runs: OrderedDict[tuple[str, str], _Run], key: tuple[str, str], now: float) -> _Run:
    """Forgets idle runs when the store would, which also bounds memory."""
    while runs and next(iter(runs.values())).last_call < now - KEEP_SECONDS:
        runs.popitem(last=False)
    run = runs.setdefault(key, _Run())
    run.last_call = now
    runs.move_to_end(key)
    return run
