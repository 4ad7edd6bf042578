"""Replaying limits: the gateway's own guard, on counters that are kept in memory and move by the log's time."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from datetime import datetime
from functools import lru_cache
from math import inf
from typing import cast

import msgspec

from callgate_gateway.analysis.policy.dry_run import UNKNOWN, Case, Ruling, why_blind
from callgate_gateway.analysis.policy.families import Families
from callgate_gateway.analysis.policy.hidden import hidden_reads
from callgate_gateway.analysis.policy.history import was_sent
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import INPUT_REQUIRED, CallRecord
from callgate_gateway.core.call import Api, Call, Purpose
from callgate_gateway.core.errors import Code, Executed, Refused
from callgate_gateway.core.outcome import Admission, Outcome
from callgate_gateway.core.plan import OUTSIDE_PLAN
from callgate_gateway.core.run import Run
from callgate_gateway.guards.limits import Limits
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.files import RUN_BUDGET, Limit
from callgate_gateway.runs import meters
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_gateway.store.protocol import Bucket, Spend, Store, Transaction

_API = Api("replay")
_AT_A_LIMIT = (Code.RATE_LIMITED, Code.BUDGET_EXCEEDED, Code.DENIED)


def refusing_limit(record: CallRecord) -> str | None:
    """The limit in the policy files that refused the call. An upstream's own refusal names no rule."""
    if record.outcome not in _AT_A_LIMIT or record.verdict == "deny" or record.approval_id or was_sent(record):
        return None
    rule = (record.error or {}).get("rule")
    return None if rule in (RUN_BUDGET, OUTSIDE_PLAN) else rule


class _Counters:
    """As a store keeps them."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[str, str], list[Bucket]] = {}

    def read(self, agent: str, txn: Transaction) -> None:
        for owner, key, spend in _spends(agent, txn):
            buckets = [each for each in self._buckets.get((owner, key), ()) if each.expires > txn.now]
            txn.counters[key] = buckets
            txn.overspent |= spend.most is not None and meters.total(buckets) + spend.amount > spend.most

    def write(self, agent: str, txn: Transaction) -> None:
        for owner, key, spend in _spends(agent, txn):
            buckets = {each.number: each for each in txn.counters[key]}
            old = buckets.get(spend.bucket) or Bucket(spend.bucket, 0, 0)
            buckets[old.number] = Bucket(old.number, max(0, old.amount + spend.amount), max(old.expires, spend.expires))
            self._buckets[owner, key] = list(buckets.values())


def _spends(agent: str, txn: Transaction) -> Iterator[tuple[str, str, Spend]]:
    for owner, spends in (agent, txn.spends), ("", txn.shared):
        yield from ((owner, key, spend) for key, spend in spends.items())


class Spending:
    """Give it every call that limits may count, in the order in which they began."""

    def __init__(self, snapshot: Snapshot, log: AuditReader) -> None:
        self._limits = {limit.id: limit for limit in snapshot.deployment.policy.limits}
        self._as_seen = snapshot.policy.as_seen
        hashes, compiled = Fingerprints(cast(Store, None)), snapshot.policy.compile
        self._guard = lru_cache(4096)(lambda agent, tool: Limits.of(tool, compiled(agent, tool).limits, hashes))
        self._families = Families(log)
        self._counters = _Counters()
        self._in_flight: list[tuple[float, str, Callable[[], None]]] = []  # A heap, by when each ends.
        self._undos: set[str] = set()  # The calls of rollbacks, whose own children are part of them too.
        self._doubts: dict[tuple[str, str, str], float] = {}  # Until when a count lacks an amount that was hidden.
        first = next(log.calls(), None)
        self.log_begins = first.time if first else None
        self._began = datetime.fromisoformat(first.time).timestamp() if first else 0
        self._is_pruned = any(chain.pruned_through for chain in log.chains())
        self.early: Counter[str] = Counter()  # By limit, the calls whose window reaches back past the log's start.

    def judge(self, record: CallRecord, case: Case, ruling: Ruling, *, counted: bool) -> Ruling:
        """The ruling, unless a limit would or might refuse the call."""
        while self._in_flight and self._in_flight[0][0] <= case.now:
            heapq.heappop(self._in_flight)[2]()
        lineage = self._families.lineage(record, case.now)
        if not (ruling.tool and ruling.facts) or ruling.outcome == "deny" or not _reached_limits(record):
            return ruling
        guard = self._guard(self._as_seen(case.agent), ruling.tool)
        if record.purpose == Purpose.UNDO or record.parent_id in self._undos:
            self._undos.add(record.call_id)
            guard = guard.for_rollback()
        if counted:
            self.early.update(each.id for each in guard.limits if each.window and self._is_early(each, case))
        # A call that was stopped then, and would not be now, is taken to have been made.
        is_made = was_sent(record) or (ruling.outcome == "allow" and record.outcome != Code.APPROVAL_REQUIRED)
        blind = {each.id: reads for each in guard.limits if (reads := _hidden_inputs(each, ruling))}
        clear = [each for each in guard.limits if each.id not in blind]
        seeing = msgspec.structs.replace(guard, limits=clear, budgets=False) if blind else guard
        try:
            self._admit(seeing, record, case, Admission(lineage=lineage, facts=ruling.facts), is_made)
        except Refused as refused:
            if ruling.outcome == UNKNOWN:
                return ruling
            error = refused.error
            return replace(ruling, outcome=error.code.value, rule=error.rule, reason=error.message)
        doubt = None
        for limit in guard.limits:
            key = limit.id, "" if limit.per == "all" else case.agent.name, lineage[-1].id if limit.per == "run" else ""
            if limit.id in blind:
                doubt = why_blind(limit.id, blind[limit.id])
                if is_made:
                    self._doubts[key] = case.now + (limit.window or inf)
            elif self._doubts.get(key, 0) > case.now:
                doubt = f"{limit.id} also counts an earlier call, whose values are hidden in the log"
        doubt = doubt or self._why_it_may_stand(record, case)
        return replace(ruling, outcome=UNKNOWN, rule=None, reason=doubt) if doubt else ruling

    def _admit(self, guard: Limits, record: CallRecord, case: Case, admission: Admission, is_made: bool) -> None:
        call = Call(case.agent, _API, case.tool_name, run_id=case.run["id"], id=record.call_id, started=case.now)
        call = msgspec.structs.replace(call, purpose=Purpose(record.purpose) if record.purpose else None)
        txn = _transaction(case.now)
        if (hold := guard.admit(call, txn, admission)) is None:
            return
        self._counters.read(case.agent.name, txn)
        guard.confirm(call, hold, txn, admission)
        if not is_made:
            return
        self._counters.write(case.agent.name, txn)
        ended = case.now + (record.duration_ms or 0) / 1000
        outcome = Outcome(call.id, call.run_id, guard.tool, ended=ended, needs_input=record.outcome == INPUT_REQUIRED)
        outcome.executed = Executed(record.executed) if was_sent(record) else Executed.YES

        def settle() -> None:
            guard.settle(call, hold, outcome, settling := _transaction(ended))
            self._counters.read(case.agent.name, settling)
            self._counters.write(case.agent.name, settling)

        heapq.heappush(self._in_flight, (ended, call.id, settle))

    def _is_early(self, limit: Limit, case: Case) -> bool:
        return case.now - (limit.window or inf) < self._began

    def _why_it_may_stand(self, record: CallRecord, case: Case) -> str | None:
        """For a refusal that the log alone does not account for."""
        limit = self._limits.get(refusing_limit(record) or "")
        if limit and needs_usage(limit):
            return f"{limit.id} refused it, and counts tokens or cost, which are not in the log"
        if limit and self._is_pruned and self._is_early(limit, case):
            return f"{limit.id} refused it, and may count calls that have been pruned from the log"
        return None


def within_limits(case: Case, ruling: Ruling) -> Ruling:
    """The ruling, or a denial by a limit that refuses the call even when nothing has been spent."""
    if not (ruling.tool and ruling.compiled and ruling.facts) or ruling.outcome == "deny":
        return ruling
    limits = [each for each in ruling.compiled.limits if not (case.from_log and _hidden_inputs(each, ruling))]
    guard = Limits.of(ruling.tool, limits, Fingerprints(cast(Store, None)))
    call = Call(case.agent, _API, case.tool_name, run_id=case.run["id"], started=case.now)
    admission = Admission(lineage=[Run(call.run_id, case.now, case.now, case.now)], facts=ruling.facts)
    try:
        if hold := guard.admit(call, txn := _transaction(case.now), admission):
            _Counters().read(case.agent.name, txn)
            guard.confirm(call, hold, txn, admission)
    except Refused as refused:
        return replace(ruling, outcome="deny", rule=refused.error.rule, reason=refused.error.message)
    return ruling


def needs_usage(limit: Limit) -> bool:
    return limit.tokens is not None or limit.cost is not None


def _reached_limits(record: CallRecord) -> bool:
    """Not so a repeat that got its earlier answer, nor a call that something other than policy would still stop."""
    stopped_by_policy = record.verdict == "deny" or record.outcome == Code.APPROVAL_REQUIRED or refusing_limit(record)
    return bool(stopped_by_policy) or was_sent(record)


def _hidden_inputs(limit: Limit, ruling: Ruling) -> list[str]:
    assert ruling.facts
    return [path for each in limit.expressions for path in hidden_reads(each, ruling.facts)]


def _transaction(now: float) -> Transaction:
    return Transaction(now, {}, lambda _: None)
