"""The index of runs: a row for each, and the failures that it may not have got past.

Records come in any order. A failure is struck off only when it is surely overcome, so the index names every run that a
cause could apply to, and the diagnosis decides.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from callgate_gateway.audit.causes import cause_of
from callgate_gateway.audit.index import CALLS_IN_SPAN, EVENTS_IN_SPAN, IN_SPAN, Index, Span, portable
from callgate_gateway.audit.records import INPUT_REQUIRED, RUNNING, SUCCESS, decode_call, decode_event
from callgate_gateway.audit.sources import Source

PLAN_STEP = "plan step"  # Stands for any cause, since only the whole run tells why a step of its plan failed.
OPEN = "open"

_SCHEMA = """
CREATE TABLE runs (
    run_id TEXT NOT NULL, agent TEXT NOT NULL, first_id TEXT NOT NULL, last_id TEXT NOT NULL, parent TEXT,
    status TEXT NOT NULL, status_id TEXT NOT NULL, folded TEXT NOT NULL, PRIMARY KEY (run_id, agent)
) WITHOUT ROWID;
CREATE INDEX runs_by_time ON runs (last_id);
CREATE INDEX runs_by_parent ON runs (parent, agent) WHERE parent IS NOT NULL;
CREATE TABLE run_failures (
    run_id TEXT NOT NULL, agent TEXT NOT NULL, tool TEXT NOT NULL, category TEXT NOT NULL, cause TEXT NOT NULL,
    id TEXT NOT NULL, PRIMARY KEY (run_id, agent, tool, cause)
) WITHOUT ROWID
"""
_MERGE_RUN = """ON CONFLICT (run_id, agent) DO UPDATE SET
    first_id = CASE WHEN excluded.first_id < runs.first_id THEN excluded.first_id ELSE runs.first_id END,
    last_id = CASE WHEN excluded.last_id > runs.last_id THEN excluded.last_id ELSE runs.last_id END,
    parent = coalesce(runs.parent, excluded.parent),
    status = CASE WHEN excluded.status_id > runs.status_id THEN excluded.status ELSE runs.status END,
    status_id = CASE WHEN excluded.status_id > runs.status_id THEN excluded.status_id ELSE runs.status_id END
"""
_MERGE_FAILURE = (
    "ON CONFLICT (run_id, agent, tool, cause) DO UPDATE SET id = excluded.id WHERE excluded.id > run_failures.id"
)
_STATUSES = {"run_paused": "paused", "resume_run": OPEN}
# A halt is left out, since it may name a run that never was.
_EVENTS = "('run_opened', 'run_ended', 'run_paused', 'resume_run', 'run_planned', 'step_finished', 'step_failed')"
_OUTSIDE_SPAN = "run_id = runs.run_id AND agent || '' = runs.agent AND (chain || '' <> ? OR seq + 0 > ?)"
_DROP_IF_EMPTY = f"""
DELETE FROM runs WHERE run_id = ? AND agent = ?
AND NOT EXISTS (SELECT 1 FROM records WHERE kind = 'call' AND {_OUTSIDE_SPAN})
AND NOT EXISTS (SELECT 1 FROM records WHERE kind = 'event' AND {_OUTSIDE_SPAN} AND outcome IN {_EVENTS})
AND NOT EXISTS (SELECT 1 FROM runs AS child WHERE child.parent = runs.run_id AND child.agent = runs.agent)
RETURNING parent
"""

_Key = tuple[str, str]  # A run's id and its agent.


class _Call(msgspec.Struct, gc=False):
    call_id: str
    agent: str | None
    run_id: str | None
    tool: str | None
    outcome: str
    parent: str | None = None
    purpose: str | None = None
    stands_in_for: str | None = None


class _Failure(NamedTuple):
    run_id: str
    agent: str
    tool: str
    category: str
    cause: str
    id: str


class _Run(msgspec.Struct):
    first_id: str
    last_id: str
    parent: str | None = None
    status: str = OPEN
    status_id: str = ""


def _add(db: Source, span: Span) -> None:
    runs: dict[_Key, _Run] = {}
    successes: dict[tuple[str, str, str | None], str] = {}

    def note(run_id: str, agent: str, record_id: str, parent: str | None = None) -> _Run:
        if (run := runs.get((run_id, agent))) is None:
            run = runs[run_id, agent] = _Run(record_id, record_id)
        run.first_id, run.last_id = min(run.first_id, record_id), max(run.last_id, record_id)
        if parent:  # It may have no record of its own. The longer id lists it just above its child.
            run.parent = parent
            note(parent, agent, f"{record_id}0")
        return run

    call_ids: defaultdict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    for call in span.calls(db, _Call):
        if call.agent and call.run_id:
            call_ids[call.run_id, call.agent, call.parent].append(call.call_id)
            if call.outcome == SUCCESS and not (call.purpose or call.stands_in_for):
                successes[call.run_id, call.agent, call.tool] = call.call_id
    for (run_id, agent, parent), ids in call_ids.items():
        for record_id in {min(ids), max(ids)}:
            note(run_id, agent, record_id, parent)
    failures = list(_failed_calls(db, span))
    query = f"SELECT run_id, agent, body FROM records WHERE {EVENTS_IN_SPAN} AND outcome IN {_EVENTS}"
    for run_id, agent, body in db.bulk(f"{query} AND run_id || agent IS NOT NULL", *span):
        event = decode_event(body)
        run = note(run_id, agent, event.event_id, event.detail.get("parent"))
        status = event.detail["status"] if event.action == "run_ended" else _STATUSES.get(event.action)
        if status and event.event_id > run.status_id:
            run.status, run.status_id = status, event.event_id
        if event.action == "step_failed":
            failures.append(_Failure(run_id, agent, "", "", PLAN_STEP, event.event_id))
    if runs:
        rows = [(*key, *msgspec.structs.astuple(run), key[0].casefold()) for key, run in runs.items()]
        db.insert("runs", rows, _MERGE_RUN)
        _update_failures(db, [run_id for run_id, _ in runs], failures, successes)


def _failed_calls(db: Source, span: Span) -> Iterator[_Failure]:
    query = f"SELECT body FROM records WHERE {CALLS_IN_SPAN} AND outcome NOT IN (?, ?, ?)"
    for (body,) in db.bulk(query, *span, SUCCESS, RUNNING, INPUT_REQUIRED):
        call = decode_call(body)
        if call.agent and call.run_id and not (call.purpose or call.stands_in_for):
            # An agent can invent names without end, and a built-in tool may succeed once the run is over.
            tool = call.tool if call.tool and call.effect and call.upstream else ""
            yield _Failure(call.run_id, call.agent, tool, *cause_of(call), call.call_id)


def _update_failures(
    db: Source, run_ids: list[str], failures: list[_Failure], successes: dict[tuple[str, str, str | None], str]
) -> None:
    def stands(failure: _Failure) -> bool:
        return failure.id > successes.get(failure[:3], "")

    query = f"SELECT {', '.join(_Failure._fields)} FROM run_failures WHERE run_id IN ({', '.join('?' * len(run_ids))})"
    for held in map(_Failure._make, db.bulk(query, *run_ids)):
        if not stands(held):
            db.query("DELETE FROM run_failures WHERE run_id = ? AND agent = ? AND id = ?", *held[:2], held.id)
    if latest := {failure[:-1]: failure for failure in sorted(filter(stands, failures))}:
        db.insert("run_failures", list(latest.values()), _MERGE_FAILURE)


def _remove(db: Source, span: Span) -> None:
    query = f"SELECT DISTINCT run_id, agent FROM records WHERE {IN_SPAN} AND run_id || agent IS NOT NULL"
    for run_id, agent in db.bulk(query, *span):
        name = run_id
        while name and (dropped := db.query(_DROP_IF_EMPTY, name, agent, *(span.chain, span.through) * 2)):
            db.query("DELETE FROM run_failures WHERE run_id = ? AND agent = ?", name, agent)
            name = dropped[0][0]


RUNS = Index(
    name="runs", version=1, tables=("runs", "run_failures"), schema=portable(_SCHEMA), add=_add, remove=_remove
)
