"""Turning audit records back into calls, each with what its run had done by then."""

from collections import OrderedDict, defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.dry_run import Case
from callgate_gateway.analysis.policy.families import Families
from callgate_gateway.analysis.policy.trails import TICK, Trails
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import SUCCESS, CallRecord
from callgate_gateway.core.call import IMPLICIT_RUN, Agent, Purpose
from callgate_gateway.core.errors import Code, Executed
from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import run_facts
from callgate_registry.offering import SUBSCRIBE, method_of
from callgate_registry.tool import Tool

_STOPPED_AFTER_ADMISSION = (Code.CIRCUIT_OPEN, Code.HALTED)

Labels = dict[str, float]  # When each was last picked up.


@dataclass(slots=True)
class _Run:
    last_call: float = 0
    succeeded: dict[str, float] = field(default_factory=dict)  # When each tool first finished.
    labels: Labels = field(default_factory=dict)  # A family's are kept at its root.
    root: str | None = None


class _Pasts:
    """What each run had done, as of the records that have been added."""

    def __init__(self, log: AuditReader) -> None:
        self._families = Families(log)
        self._runs: OrderedDict[tuple[str, str], _Run] = OrderedDict()
        self._agents: dict[str, Labels] = defaultdict(dict)

    def tell(self, record: CallRecord, case: Case) -> Case:
        """The case with its run's past."""
        run_id, now = case.run["id"], case.now
        run, root = self._enter(record, case)
        succeeded = (name for name, finished in run.succeeded.items() if finished <= now + TICK)
        oldest = now - IMPLICIT_SECONDS if run_id == IMPLICIT_RUN else 0
        labels = (label for label, at in root.labels.items() if at > oldest)
        own = frozenset(label for label, at in self._agents[case.agent.name].items() if at > now - IMPLICIT_SECONDS)
        planned = any(each.planned for each in self._families.lineage(record, now))
        return replace(case, run=run_facts(run_id, succeeded, labels, planned), agent_labels=own)

    def add(self, record: CallRecord, case: Case, tool: Tool | None) -> None:
        run, root = self._enter(record, case)
        method = method_of(case.tool_name)
        if tool and (_was_admitted(record) or record.replay_of) and method != SUBSCRIBE:
            root.labels |= dict.fromkeys(tool.labels, case.now)
            self._agents[case.agent.name] |= dict.fromkeys(tool.labels, case.now)
        if record.outcome == SUCCESS and not (record.answered_by or record.replay_of or record.purpose or method):
            finished = case.now + (record.duration_ms or 0) / 1000
            for name in tool.names if tool else (case.tool_name,):
                run.succeeded[name] = min(finished, run.succeeded.get(name, finished))

    def _enter(self, record: CallRecord, case: Case) -> tuple[_Run, _Run]:
        """The run and its root."""
        run = self._touch(case.agent.name, case.run["id"], case.now)
        run.root = run.root or record.root
        return run, self._touch(case.agent.name, run.root or case.run["id"], case.now)

    def _touch(self, agent: str, run_id: str, now: float) -> _Run:
        """Forgets idle runs when the store would, which also bounds memory."""
        while self._runs and next(iter(self._runs.values())).last_call < now - KEEP_SECONDS:
            self._runs.popitem(last=False)
        run = self._runs.setdefault((agent, run_id), _Run())
        run.last_call = now
        self._runs.move_to_end((agent, run_id))
        return run


def was_sent(record: CallRecord) -> bool:
    return record.replay_of is None and (record.attempts > 0 or record.executed != Executed.NO)


def is_operators(record: CallRecord) -> bool:
    """Whether a tool file asked for the call. It needed no grant, and is no part of what the agent read or did."""
    return record.purpose is not None and Purpose(record.purpose).is_operators


def _was_admitted(record: CallRecord) -> bool:
    return was_sent(record) or (record.verdict is not None and record.outcome in _STOPPED_AFTER_ADMISSION)


def logged_cases(snapshot: Snapshot, log: AuditReader, where: Filter) -> Iterator[tuple[CallRecord, Case | None]]:
    """Each call of an agent, with no case where it can no longer sign in. Try each case before taking the next."""
    policy = snapshot.policy
    pasts = _Pasts(log) if policy.reads_run or policy.reads_agent_labels else None
    trails = Trails(log, snapshot.tools.values()) if policy.reads_call else None
    # Calls that are not asked for still make up the past of their run and its family.
    for record in log.calls(replace(where, run_id=None, tool=None, since=None) if pasts or trails else where):
        if record.agent is None or record.run_id is None or record.tool is None:
            continue
        now = datetime.fromisoformat(record.time).timestamp()
        keyed = snapshot.deployment.keyring.agents.get(record.agent) if record.claims is None else None
        agent = keyed or Agent(record.agent, record.roles, msgspec.json.encode(record.claims or {}))
        run, unrecorded = run_facts(record.run_id, (), ()), not keyed and record.claims is None
        arguments = without(record.arguments, record.supplied)
        granted = is_operators(record)
        targets = partial(trails.targets, record, now) if trails and not granted else None
        case = Case(
            agent,
            record.tool,
            arguments,
            run,
            now,
            from_log=True,
            claims_hidden=unrecorded,
            targets=targets,
            granted=granted,
        )
        if where.admits(record):
            told = pasts.tell(record, case) if pasts else case
            yield record, told if keyed or snapshot.may_have("agent", record.agent) else None
        if granted:
            continue
        if pasts:
            pasts.add(record, case, snapshot.entries.get(record.tool))
        if trails and (was_sent(record) or record.replay_of):
            trails.add(record, now, snapshot.entries.get(record.tool))


def without(arguments: Any, names: Container[str]) -> Any:
    if not (names and isinstance(arguments, dict)):
        return arguments
    return {name: value for name, value in arguments.items() if name not in names}


def logged_case(snapshot: Snapshot, log: AuditReader, call: CallRecord) -> Case | None:
    cases = logged_cases(snapshot, log, Filter(call.agent, call.run_id, before=call.call_id + "0"))  # Just after it.
    return next((case for record, case in cases if record.call_id == call.call_id), None)
