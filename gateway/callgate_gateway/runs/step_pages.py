"""Paging back through a run's steps. The store keeps the latest, and the audit log has them all."""

from collections.abc import Awaitable, Callable
from datetime import datetime
from itertools import islice
from operator import attrgetter
from typing import Any

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import RUNNING, CallRecord
from callgate_gateway.core.call import AFTER_EVERY_ID, IMPLICIT_RUN
from callgate_gateway.runs import journal
from callgate_gateway.runs.journal import RecentStep

ReadAudit = Callable[[Callable[[AuditReader], Any]], Awaitable[Any]]

_LATEST, _PAGE = 10, 20
_MAX_RECORDS = 500  # Read for one page. Some are not steps.
_UNLISTED = "gate_status"
_SOMEONE = "?"

_call_id = attrgetter("call_id")


def latest(recent: list[RecentStep], user: str | None) -> dict[str, Any]:
    steps = sorted((step for step in recent if step.tool != _UNLISTED), key=_call_id)
    has_more = len(steps) > _LATEST or len(recent) >= journal.RECENT_STEPS
    shown = steps[-_LATEST:]
    return _page(shown, (shown[0].call_id if shown else AFTER_EVERY_ID) if has_more else None, user)


async def earlier(
    read_audit: ReadAudit, recent: list[RecentStep], agent: str, run_id: str, user: str, before: str
) -> dict[str, Any]:
    """`recent` makes up for what other replicas have yet to ship to the log."""
    if run_id == IMPLICIT_RUN:  # It is all of an agent's unrelated work, and has no steps.
        return _page([], None, user)
    logged, reached = await read_audit(lambda log: _read(log, Filter(agent, run_id, before=before)))
    kept = (step for step in recent if reached <= step.call_id < before and step.tool != _UNLISTED)
    steps = sorted({step.call_id: step for step in (*logged, *kept)}.values(), key=_call_id)
    return _page(steps[-_PAGE:], steps[-_PAGE].call_id if len(steps) > _PAGE else reached or None, user)


def _read(log: AuditReader, where: Filter) -> tuple[list[RecentStep], str]:
    """Up to one step more than a page, and the id at which it stopped, unless it came to the run's start."""
    steps: list[RecentStep] = []
    for count, record in enumerate(islice(log.calls(where, newest_first=True), _MAX_RECORDS), 1):
        if not record.parent_id and record.outcome != RUNNING and record.tool != _UNLISTED:
            steps.append(_as_step(record))
        if len(steps) > _PAGE or count == _MAX_RECORDS:
            return steps, record.call_id
    return steps, ""


def _as_step(record: CallRecord) -> RecentStep:
    arguments = record.arguments
    if isinstance(arguments, dict):
        arguments = {name: value for name, value in arguments.items() if name not in record.supplied}
    elif record.supplied:  # Stored cut, so the operator's values cannot be told from the agent's.
        arguments = None
    user = _SOMEONE if record.user is None and record.claims is not None else record.user or ""
    ended = datetime.fromisoformat(record.time).timestamp() + (record.duration_ms or 0) / 1000
    about = record.call_id, record.tool or "", journal.brief(arguments, journal.STEP_CHARS, None)
    return RecentStep(ended, *about, record.outcome, record.executed, user)


def _page(steps: list[RecentStep], cursor: str | None, user: str | None) -> dict[str, Any]:
    return {"recent_steps": [step.to_json(user) for step in steps], "earlier_steps": cursor}
