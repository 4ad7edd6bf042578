"""What the audit log knows of a request for approval, long after the store has let it go."""

import re
from datetime import datetime
from itertools import islice
from typing import Any, Literal

from msgspec import Struct

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import (
    INTERRUPTED,
    RUNNING,
    SUCCESS,
    CallRecord,
    EventRecord,
    decode_call,
    decode_event,
)
from callgate_gateway.core.call import id_prefix

SAME_CALLS_SEARCHED = 2000
_SAME_CALLS_SHOWN = 3
_CLOCK_MARGIN_SECONDS = 600  # Replicas' clocks differ, and a call begins before it takes its approval.

_ID = re.compile(r"ap_[0-9a-f]{1,64}")
_EVENTS = "FROM records WHERE kind = 'event' AND outcome IN ('approval_requested', 'approve', 'reject') AND body LIKE ?"


class Decision(Struct):
    status: Literal["approved", "rejected"]
    operator: str | None
    time: str
    reason: str | None


class MadeCall(Struct):
    call_id: str
    time: str
    agent: str | None
    run_id: str | None
    outcome: str
    executed: str
    version: str


class History(Struct):
    id: str
    status: Literal["pending", "approved", "rejected", "used", "expired"]
    agent: str
    run_id: str
    tool: str
    arguments: Any
    rule: str | None
    version: str | None  # Of the files that held the call. None once that call is pruned.
    call_id: str
    requested: str
    expires: str
    decisions: list[Decision]
    calls: list[MadeCall]  # Those that it let through. One that did nothing gave it back.


def read_history(log: AuditReader, approval_id: str, now: float, run_id: str | None = None) -> History | None:
    """Knowing the run spares a search of all events."""
    if not (events := _events(log, approval_id, run_id)):
        return None
    last = events[-1].detail
    decided = [event for event in events if event.action != "approval_requested"]
    decisions = [Decision(each.detail["status"], each.operator, each.time, each.detail["reason"]) for each in decided]
    calls = [call for event in decided if event.action == "approve" for call in _calls_under(log, event)]
    status = last["status"]
    if any(call.executed != "no" for call in calls):
        status = "used"
    elif status != "rejected" and _seconds(last["expires"]) <= now:
        status = "expired"
    held = log.call(last["call_id"])
    about = {name: last[name] for name in ("agent", "run_id", "tool", "arguments", "rule", "call_id")}
    times = {name: last[name] for name in ("requested", "expires")}
    version = held.version if held else None
    return History(approval_id, status, version=version, decisions=decisions, calls=calls, **about, **times)


def same_calls(log: AuditReader, tool: str, arguments: Any) -> list[MadeCall]:
    """The latest successes of that tool, by any agent, whose arguments are recorded as these."""
    recent = islice(log.calls(Filter(tool=tool, outcome=SUCCESS), newest_first=True), SAME_CALLS_SEARCHED)
    same = (call for call in recent if call.arguments == arguments and not (call.arguments_cut or call.replay_of))
    return [_made(call) for call in islice(same, _SAME_CALLS_SHOWN)]


def _events(log: AuditReader, approval_id: str, run_id: str | None) -> list[EventRecord]:
    if not _ID.fullmatch(approval_id):
        return []
    pattern = f'%"{approval_id}"%'
    rows = log.source.query(f"SELECT body {_EVENTS} AND run_id = ?", pattern, run_id) if run_id else []
    events = (decode_event(body) for (body,) in rows or log.source.query(f"SELECT body {_EVENTS}", pattern))
    # An agent may have put the id in its arguments. The order is that of the states, whatever the replicas' clocks say.
    own = (event for event in events if event.detail.get("id") == approval_id)
    return sorted(own, key=lambda event: ("approval_requested", "approve", "reject").index(event.action))


def _calls_under(log: AuditReader, approval: EventRecord) -> list[MadeCall]:
    detail, since = approval.detail, _seconds(approval.time) - _CLOCK_MARGIN_SECONDS
    unended = (Filter(agent=detail["agent"], outcome=outcome, since=since) for outcome in (RUNNING, INTERRUPTED))
    found = [call for where in unended for call in log.calls(where)]
    ids = id_prefix(since), id_prefix(_seconds(detail["expires"]) + _CLOCK_MARGIN_SECONDS)
    query = "SELECT body FROM records WHERE kind = 'call' AND run_id = ? AND id > ? AND id < ? AND body LIKE ?"
    rows = log.source.query(query, detail["run_id"], *ids, f'%"{detail["id"]}"%"approved_by"%')
    found += (decode_call(body) for (body,) in rows)
    own = {call.call_id: call for call in found if call.approval_id == detail["id"] and call.approved_by}
    return [_made(own[call_id]) for call_id in sorted(own)]


def _made(call: CallRecord) -> MadeCall:
    return MadeCall(*(getattr(call, name) for name in MadeCall.__struct_fields__))


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
