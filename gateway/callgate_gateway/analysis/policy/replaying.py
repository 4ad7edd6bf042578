"""Trying the files on disk against the audit log."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from callgate_gateway.analysis.policy.dry_run import UNKNOWN, Ruling, try_case
from callgate_gateway.analysis.policy.history import logged_cases, was_sent
from callgate_gateway.analysis.policy.spending import Spending, needs_usage, refusing_limit
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.core.errors import Code
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.decision import applies

_MAY_RUN = ("allow", "require_approval", UNKNOWN)
_NO_AGENT = Ruling(Code.UNAUTHENTICATED.value, reason="the agent is no longer in the settings")


@dataclass(frozen=True)
class Change:
    """A call whose decision would change, or, where `after` is UNKNOWN, might."""

    call_id: str
    time: str
    agent: str | None
    run_id: str | None
    tool: str | None
    arguments: Any
    before: str
    after: str
    rule: str | None
    reason: str | None


@dataclass
class ShadowCounts:
    matched: int = 0
    would_change: int = 0
    unknown: int = 0


@dataclass
class Summary:
    replayed: int = 0
    changed: int = 0
    unknown: int = 0
    skipped: int = 0  # They were refused before policy was asked, or were made for a call that it now refuses.
    shadow: dict[str, ShadowCounts] = field(default_factory=dict)
    limits_not_replayed: list[str] = field(default_factory=list)  # As far as they count tokens or cost.
    log_begins: str | None = None  # Given if there are limits.
    partial_windows: dict[str, int] = field(default_factory=dict)  # By limit, calls whose window began before that.


class Replay:
    """`summary` is complete once `changes` has been read to its end."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        files = snapshot.deployment.policy
        self.summary = Summary(
            shadow={rule.id: ShadowCounts() for rule in files.rules if rule.shadow},
            limits_not_replayed=[limit.id for limit in files.limits if needs_usage(limit)],
        )

    def changes(self, log: AuditReader, where: Filter) -> Iterator[Change]:
        summary, limits = self.summary, self._snapshot.deployment.policy.limits
        spending, read = Spending(self._snapshot, log) if limits else None, where
        if limits:  # Calls that are not asked for use them up too.
            read = Filter(None if any(limit.per == "all" for limit in limits) else where.agent, before=where.before)
        unmade: set[str] = set()  # Writes that would now be refused, so that no call would be made for them.
        for record, case in logged_cases(self._snapshot, log, read):
            is_wanted = where.admits(record)
            if record.parent_id in unmade:
                unmade.add(record.call_id)
            if record.verdict is None or record.call_id in unmade:
                summary.skipped += is_wanted
                continue
            ruling = try_case(self._snapshot, case) if case else _NO_AGENT
            if is_wanted:
                summary.replayed += 1
                self._count_shadows(ruling)
            if spending and case:
                ruling = spending.judge(record, case, ruling, counted=is_wanted)
            if record.effect != "read" and was_sent(record) and ruling.outcome not in _MAY_RUN:
                unmade.add(record.call_id)
            before = record.outcome if refusing_limit(record) else record.verdict
            if is_wanted and ruling.outcome != before:
                summary.unknown += ruling.outcome == UNKNOWN
                summary.changed += ruling.outcome != UNKNOWN
                call = record.call_id, record.time, record.agent, record.run_id, record.tool, record.arguments
                yield Change(*call, before, ruling.outcome, ruling.rule, ruling.reason)
        if spending:
            summary.log_begins, summary.partial_windows = spending.log_begins, dict(spending.early)

    def _count_shadows(self, ruling: Ruling) -> None:
        for rule in ruling.rules:
            if rule.shadow and ruling.facts and applies(rule, ruling.facts)[0]:
                counts, outcome = self.summary.shadow[rule.id], ruling.if_live(rule)
                counts.matched += rule.id not in ruling.blind
                if rule.id in ruling.blind or UNKNOWN in (outcome, ruling.outcome):
                    counts.unknown += 1
                else:
                    counts.would_change += outcome != ruling.outcome
