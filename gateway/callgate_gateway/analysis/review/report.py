"""Many runs compared. One run is read at a time, so memory does not grow with the log."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from typing import Any

from callgate_gateway.analysis.review.whole_run import Review
from callgate_gateway.audit.causes import has_failed
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import INPUT_REQUIRED, RUNNING, SUCCESS, CallRecord
from callgate_gateway.audit.run_index import RunIndex
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Code, shorten
from callgate_gateway.core.run import ENDED

MAX_NAMES = 10_000
_SHORTEST = (1, 6, 21, 101, 1001)  # Of each band of run lengths.
_INTERVENTIONS = ("approval_requested", "approve", "reject", "run_paused", "resume_run", "halt", "resume")
_INDEX = re.compile(r"(?<=/)\d+(?=/|$)")
_REPAIR = re.compile(r"(.+?): ((?:read|moved|left out,) .*)")  # The note that a repair leaves.


class _Ranking:
    """Counts names that an agent can invent without end. Past MAX_NAMES it forgets the rarer half."""

    def __init__(self, *columns: str) -> None:
        self.columns = columns  # Of a row: the parts of a name, its count, and an example if one is wanted.
        self.counts = Counter[tuple[str | None, ...]]()
        self.examples: dict[tuple[str | None, ...], str] = {}
        self.exact = True

    def add(self, *name: str | None, example: str = "") -> None:
        self.counts[name] += 1
        self.examples.setdefault(name, example)
        if len(self.counts) > MAX_NAMES:
            self.counts = Counter(dict(self.counts.most_common(MAX_NAMES // 2)))
            self.examples = {name: self.examples[name] for name in self.counts}
            self.exact = False

    def top(self, count: int) -> list[dict[str, object]]:
        rows = ((*name, times, self.examples[name]) for name, times in self.counts.most_common(count))
        return [dict(zip(self.columns, row, strict=False)) for row in rows]


class _Comparison:
    def __init__(self) -> None:
        self.totals = Counter[str]()
        self.lengths = [Counter[str | None]() for _ in _SHORTEST]
        self.tools: dict[str, Counter[str]] = {}
        self.causes = _Ranking("category", "cause", "tool", "runs", "example_run")
        self.arguments = _Ranking("tool", "path", "calls", "example")
        self.unknown_tools = _Ranking("tool", "calls")
        self.untrusted_sources = _Ranking("source", "tool", "calls", "example_call")

    def add_run(self, log: AuditReader, review: Review, agent: str, run_id: str, since: float | None) -> None:
        named = run_id != IMPLICIT_RUN
        state = review.state(run_id)
        length, failing = 0, set[str | None]()
        for call in log.calls(Filter(agent, run_id, since=None if named else since)):
            if call.stands_in_for or call.purpose:
                continue
            length += 1
            for source in filter(
                None, map(log.call, {each.call_id for each in call.untrusted_targets or () if each.call_id})
            ):
                self.untrusted_sources.add(source.tool, call.tool, example=call.call_id)
            self._add_call(call, follows_failure=call.tool in failing)
            if call.outcome == SUCCESS:
                failing.discard(call.tool)
            elif has_failed(call) and len(failing) < MAX_NAMES:
                failing.add(call.tool)
        if named and length:
            self.lengths[bisect_right(_SHORTEST, length) - 1][state.status] += 1
            found = review.diagnosis(run_id)
            if found and found.run_id == run_id:  # A child's failure is counted once, for the child.
                self.causes.add(found.category, found.cause, found.tool, example=run_id)
            elif not found and state.status == "failed":
                self.totals["unexplained"] += 1

    def _add_call(self, call: CallRecord, *, follows_failure: bool) -> None:
        totals, succeeded = self.totals, call.outcome == SUCCESS
        totals["calls"] += 1
        if call.replay_of or call.outcome in (RUNNING, INPUT_REQUIRED):
            return
        helped = {
            "retry": call.attempts > 1 and not call.answered_by,
            "repair": call.repaired,
            "fallback": bool(call.answered_by),
        }
        if saved_by := [means for means, used in helped.items() if used and succeeded]:
            totals.update(["saved", *saved_by])
        if not follows_failure:
            totals["first_tries"] += 1
            totals["first_successes"] += succeeded and not saved_by
        if call.tool and call.effect:
            self._add_mistakes(call.tool, call)
        elif call.tool and call.outcome in (Code.UNKNOWN_TOOL, Code.LOOP_DETECTED):
            self.unknown_tools.add(call.tool)

    def _add_mistakes(self, tool: str, call: CallRecord) -> None:
        # A refusal that is repeated becomes a loop, and keeps its violations.
        violations = (call.error or {}).get("violations", ()) if not call.attempts else ()
        counts = self.tools.get(tool) or self.tools.setdefault(tool, Counter())
        counts["calls"] += 1
        if violations:
            counts["invalid"] += 1
        elif call.outcome == Code.TOOL_ERROR:
            counts["rejected"] += 1
        elif call.repaired:
            counts["repaired"] += 1
        wrong = {shorten(_INDEX.sub("*", each["path"]), 200) or "/": each["message"] for each in violations}
        for repair in filter(None, map(_REPAIR.fullmatch, call.notes if call.repaired else ())):
            wrong[shorten("/" + re.sub(r"\[\d+\]", ".*", repair[1]).replace(".", "/"), 200)] = repair[2]
        for path, message in wrong.items():
            self.arguments.add(tool, path, example=shorten(message, 200))


def compare_runs(
    log: AuditReader, *, agent: str | None = None, since: float | None = None, top: int = 10
) -> dict[str, Any]:
    """A named run with a call after `since` counts whole. The implicit run is no task, so only its calls count."""
    compared, index = _Comparison(), RunIndex(log)
    for owner, run_id in log.runs(since):
        if agent in (None, owner):
            compared.add_run(log, Review(log, owner, index), owner, run_id, since)
    totals, actions = compared.totals, Counter(_actions(log, agent, since))
    troubled = [(counts.total() - counts["calls"], tool, counts) for tool, counts in compared.tools.items()]
    return {
        "runs": sum(band.total() for band in compared.lengths),
        "calls": totals["calls"],
        "completion": list(_completion(compared.lengths)),
        "first_try": {"calls": totals["first_tries"], "succeeded": totals["first_successes"]},
        "saved": {"calls": totals["saved"]} | {means: totals[means] for means in ("retry", "repair", "fallback")},
        "interventions": {action: actions[action] for action in _INTERVENTIONS},
        "causes": compared.causes.top(top),
        "unexplained_failures": totals["unexplained"],
        "tools": [
            {"tool": tool} | {name: counts[name] for name in ("calls", "invalid", "rejected", "repaired")}
            for mistakes, tool, counts in sorted(troubled, key=lambda each: (-each[0], each[1]))[:top]
            if mistakes
        ],
        "arguments": compared.arguments.top(top),
        "unknown_tools": compared.unknown_tools.top(top),
        "untrusted_sources": compared.untrusted_sources.top(top),
        "exact": all(
            each.exact
            for each in (compared.causes, compared.arguments, compared.unknown_tools, compared.untrusted_sources)
        ),
    }


def _completion(bands: list[Counter[str | None]]) -> Iterator[dict[str, int | None]]:
    for shortest, beyond, band in zip(_SHORTEST, (*_SHORTEST[1:], None), bands, strict=True):
        if band:
            ended = {status: band[status] for status in ENDED}
            lengths = {"min_calls": shortest, "max_calls": beyond and beyond - 1}
            yield {**lengths, "runs": band.total(), **ended, "open": band.total() - sum(ended.values())}


def _actions(log: AuditReader, agent: str | None, since: float | None) -> Iterator[str]:
    for event in log.events(since):
        about = event.detail.get("name" if event.detail.get("scope") == "agent" else "agent")
        if agent in (None, about):
            yield event.action
