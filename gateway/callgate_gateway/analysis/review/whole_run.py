"""The diagnosis of a whole run and the runs beneath it, which every page, command and route shows."""

import heapq
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import islice

import msgspec

from callgate_gateway.analysis.review.diagnosis import Diagnosis, OpenFailures, conclude, record_id
from callgate_gateway.analysis.review.run_state import RunState, read_run_state
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import SUCCESS, CallRecord, EventRecord
from callgate_gateway.audit.run_index import RunIndex
from callgate_gateway.audit.run_steps import Outline
from callgate_gateway.core.call import AFTER_EVERY_ID, IMPLICIT_RUN

IMPLICIT_CALLS = 1000  # The implicit run is many tasks and has no end, so only its latest calls are judged.


class Review:
    """Reads each run of one agent once, however often a page asks about it."""

    def __init__(self, log: AuditReader, agent: str, index: RunIndex | None = None) -> None:
        self.index = index or RunIndex(log)
        self._log, self._agent = log, agent
        self.state = cache(self._read_state)
        self.outline = cache(partial(Outline, log, agent))
        self.children = cache(partial(self.index.children, agent))

    @cached_property
    def latest_implicit(self) -> list[CallRecord]:
        newest = self._log.calls(Filter(self._agent, IMPLICIT_RUN), newest_first=True)
        return list(islice(newest, IMPLICIT_CALLS))[::-1]

    def diagnosis(self, run_id: str) -> Diagnosis | None:
        if run_id == IMPLICIT_RUN:
            return conclude(_standing(OpenFailures(), self.latest_implicit, AFTER_EVERY_ID))
        found = conclude(self._failures(run_id, AFTER_EVERY_ID, set()))
        return found and msgspec.structs.replace(self._numbered(found), earlier=[*map(self._numbered, found.earlier)])

    def _read_state(self, run_id: str) -> RunState:
        state = read_run_state(self._log, self._agent, run_id)
        if not state.parent and (row := self.index.get(self._agent, run_id)):  # Its opening may have been pruned.
            state.parent = row.parent
        return state

    def _failures(self, run_id: str, until: str, seen: set[str]) -> list[Diagnosis]:
        """Those that stood when it ended. What was refused after that did not cause it."""
        state = self.state(run_id)
        if state.status == "completed":
            return []
        seen.add(run_id)
        outline, until = self.outline(run_id), min(until, state.ended_at or until)
        failed_at = [step.failed_at for step in state.plan.steps.values() if step.failed_at] if state.plan else []
        events = self._log.events(agent=self._agent, run_id=run_id) if state.plan else ()
        if failed_at:  # Any call, of this run or one beneath it, may be evidence of why a step of the plan failed.
            where = (Filter(self._agent, each, before=max(failed_at)) for each in self.descendants(run_id))
            history: Iterable[EventRecord | CallRecord] = heapq.merge(
                events, *map(self._log.calls, where), key=record_id
            )
            found = _standing(OpenFailures(outline.pruned, history), outline.read(outline.ids), until)
        else:
            found = _standing(OpenFailures(history=events), _telling_calls(outline, until), until)
        for child in self.children(run_id):
            if child.run_id not in seen and child.status not in ("completed", "cancelled"):
                found += self._failures(child.run_id, until, seen)
        return found

    def descendants(self, run_id: str) -> list[str]:
        family = [run_id]
        for parent in family:
            family += [each.run_id for each in self.children(parent) if each.run_id != run_id]
        return family[1:]

    def _numbered(self, found: Diagnosis) -> Diagnosis:
        if not (found.run_id and found.is_of_call):
            return found
        return msgspec.structs.replace(found, step=self.outline(found.run_id).number(found.first_id))


def _standing(failures: OpenFailures, calls: Iterable[CallRecord], until: str) -> list[Diagnosis]:
    for call in calls:
        if call.call_id < until:
            failures.add(call)
    return failures.standing(until)


def _telling_calls(outline: Outline, until: str) -> Iterator[CallRecord]:
    """Each tool's last success and its failures since. That success overcomes all that an earlier one did."""
    rows = [row for row in outline.rows if row[0] < until]
    if all(outcome == SUCCESS for _, _, outcome in rows):
        return iter(())
    successes: dict[str | None, list[str]] = {}
    for call_id, tool, outcome in reversed(rows):
        if outcome == SUCCESS:
            successes.setdefault(tool, []).append(call_id)
    last = {
        tool: next((call.call_id for call in outline.read(ids) if not (call.purpose or call.stands_in_for)), "")
        for tool, ids in successes.items()
    }
    failed = (call_id for call_id, tool, outcome in rows if outcome != SUCCESS and call_id > last.get(tool, ""))
    return outline.read(sorted([*failed, *filter(None, last.values())]))
