"""Why a run failed: what ended it, then the earlier failures that it never got past."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Any

import msgspec

from callgate_gateway.analysis.review.failed_steps import CheckCall, Fault, Finding, StepEvidence
from callgate_gateway.audit.causes import CAUSES, Category, cause_of, has_failed
from callgate_gateway.audit.records import INPUT_REQUIRED, RUNNING, SUCCESS, CallRecord, EventRecord
from callgate_gateway.core.call import AFTER_EVERY_ID
from callgate_gateway.core.errors import Code, shorten
from callgate_gateway.core.plan import OUTSIDE_PLAN

_FAULTS: dict[Category, Fault] = {"agent": "wrong execution", "environment": "changed environment"}

_MAX_FAILURES = 1000  # An agent can invent tool names without end.
_MAX_VIOLATIONS = 5
_MAX_EARLIER = 10


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    category: Category
    cause: str
    fault: Fault | None = None  # None where policy or a budget stopped the run.
    run_id: str | None  # Where it happened: the run itself, or one beneath it.
    call_id: str | None  # None, like `step`, where a harness's output failed a step of the plan.
    step: int | None
    plan_step: str | None = None
    tool: str | None
    outcome: str
    rule: str | None
    summary: str
    evidence: list[str]
    first_id: str  # Of the record of its first failure.
    last_id: str  # And of its latest.
    went_on: bool = False  # Other calls succeeded afterwards, so it may not be what ended the run.
    earlier: "list[Diagnosis]" = []  # The other failures that the run never got past, oldest first.
    more_earlier: int = 0  # Those past the ones listed.

    @property
    def is_of_call(self) -> bool:
        """Or else it is of a step of the plan."""
        return self.call_id == self.first_id


class _Reach(IntEnum):
    """How far along the pipeline a failed call got."""

    REQUEST = 0
    VALIDATION = 1
    POLICY = 2
    LIMITS = 3
    APPROVAL = 4
    TOOL = 5


@dataclass
class _Failure:
    """One tool's failures at one point of the pipeline, since it last got past there."""

    first: CallRecord
    last: CallRecord
    latest_id: str = ""  # Of its last failure, or of a refusal that followed from it.
    count: int = 0
    offered: set[str] = field(default_factory=set)
    is_unplanned: bool = False  # It was outside the plan, and no step has its tool.

    def is_overcome_by(self, call: CallRecord) -> bool:
        same, offered = call.tool == self.first.tool, call.tool in self.offered
        if call.outcome == SUCCESS:
            # Asking for its own status is no progress.
            return same or offered or (_any_progress_fixes(self.first) and not (call.tool or "").startswith("gate_"))
        # Fixed arguments that then meet an outage are no longer the agent's fault.
        meant = same or (offered and self.first.outcome == Code.UNKNOWN_TOOL)
        return meant and self.first.outcome != Code.LOOP_DETECTED and _reach(call) > _reach(self.first)


class OpenFailures:
    """The failures not yet recovered from, given a run's calls in order. Memory does not grow with the run."""

    def __init__(self, earlier_steps: int = 0, history: Iterable[EventRecord | CallRecord] = ()) -> None:
        """`history` is for a run with a plan: its events, and the calls of the runs beneath it, in order."""
        self._open: dict[tuple[str | None, _Reach, bool], _Failure] = {}
        self._steps = earlier_steps
        self._last_success = ""
        self._history = iter(history)
        self._next = next(self._history, None)
        self._plan: dict[str, dict[str, Any]] = {}  # Its steps, by id.
        self._finished: set[str] = set()
        self._evidence = StepEvidence() if self._next else None
        self._failed_steps: dict[str, Diagnosis] = {}

    def add(self, call: CallRecord) -> None:
        self._steps += 1
        self._catch_up(call.call_id)
        if self._evidence:
            self._evidence.add(f"step {self._steps}", call, self._steps_of(call), self._steps)
        # A fallback or a child is the gateway's call, and the one that it was made for says how both went.
        if call.stands_in_for or call.purpose or call.outcome in (RUNNING, INPUT_REQUIRED):
            return
        self._close(lambda failure: failure.is_overcome_by(call))
        if call.outcome == SUCCESS and not (call.tool or "").startswith("gate_"):
            self._last_success = call.call_id
        if call.outcome == SUCCESS or (call.tool, call.outcome) == ("gate_finish_step", Code.INVALID_OUTPUT):
            return  # A failed step has an event, which says more.
        if follows_from := self._provoked(call):
            follows_from.latest_id = call.call_id
            return
        key = call.tool, _reach(call), _any_progress_fixes(call)
        if key not in self._open:
            if len(self._open) == _MAX_FAILURES:
                self._open.popitem()  # The newest makes way, since the very last may be what ends the run.
            is_unplanned = call.rule == OUTSIDE_PLAN and self._lacks(call.tool)
            self._open[key] = _Failure(call, call, is_unplanned=is_unplanned)
        failure = self._open[key]
        failure.last, failure.latest_id, failure.count = call, call.call_id, failure.count + 1
        failure.offered.update(_offered(call))

    def standing(self, until: str = AFTER_EVERY_ID) -> list[Diagnosis]:
        """After the last call. Failures of calls have no step numbers yet: only those that are shown need one."""
        self._catch_up(until)
        found = [*self._failed_steps.values(), *map(_of_call, self._open.values())]
        return [msgspec.structs.replace(each, went_on=each.last_id < self._last_success) for each in found]

    def _provoked(self, call: CallRecord) -> _Failure | None:
        """The failure behind this refusal, if it is for repeating a failed call, or for the pause that followed."""
        if call.outcome == Code.LOOP_DETECTED:
            causes = [each for each in self._open.values() if each.first.tool == call.tool]
            causes = [each for each in causes if not _any_progress_fixes(each.first)]
        elif call.outcome == Code.HALTED and "is paused" in (call.error or {}).get("message", ""):
            causes = [each for each in self._open.values() if each.latest_id > self._last_success]
            causes = [each for each in causes if each.first.outcome != Code.HALTED]
        else:
            return None
        return max(causes, key=attrgetter("latest_id"), default=None)

    def _catch_up(self, until: str) -> None:
        while self._evidence and (record := self._next) and record_id(record) < until:
            self._next = next(self._history, None)
            if isinstance(record, CallRecord):
                self._evidence.add(f"call {record.call_id}", record, self._steps_of(record))
            elif record.action == "run_planned":
                self._replan({step["id"]: step for step in record.detail["steps"]})
            elif record.action in ("step_finished", "step_failed"):
                self._end_step(record)

    def _steps_of(self, call: CallRecord) -> list[dict[str, Any]]:
        """Those that it may have been made for. The record names one, but several with its tool may be open."""
        if call.step is None:
            return []
        return [
            step
            for step in self._plan.values()
            if call.tool in (step.get("tools") or ()) and self._finished.issuperset(step.get("needs") or ())
        ]

    def _replan(self, plan: dict[str, dict[str, Any]]) -> None:
        kept = {name for name, step in plan.items() if self._plan.get(name) == step}
        self._plan, self._failed_steps = plan, {name: each for name, each in self._failed_steps.items() if name in kept}
        self._close(lambda failure: failure.first.tool == "gate_plan")
        self._close(lambda failure: failure.is_unplanned and not self._lacks(failure.first.tool))
        self._close(lambda failure: failure.first.step is not None and failure.first.step not in plan)

    def _end_step(self, event: EventRecord) -> None:
        assert self._evidence
        detail, name = event.detail, event.detail["step"]
        step, check = self._plan.get(name, {"id": name}), self._evidence.checks.pop(detail["check_call_id"], None)
        if event.action == "step_finished":
            self._failed_steps.pop(name, None)
            self._finished.add(name)
            self._evidence.claim(name)
            tools = ("gate_finish_step", *(step.get("tools") or ()))
            self._close(lambda failure: failure.first.rule == OUTSIDE_PLAN or failure.first.tool in tools)
            return
        finding = self._evidence.why_false(step, check) if detail["part"] == "check" else _why_not_passed(detail, check)
        found, earlier = _of_step(event, finding, check), self._failed_steps.get(name)
        # What was repaired is no longer the cause, but a change in the world shows only the first time that it is read.
        if earlier and earlier.cause == "changed state" and finding.fault == "wrong plan":
            found = earlier
        first_id = (earlier or found).first_id
        self._failed_steps[name] = msgspec.structs.replace(found, first_id=first_id, last_id=event.event_id)

    def _lacks(self, tool: str | None) -> bool:
        return bool(self._plan) and not any(tool in (step.get("tools") or ()) for step in self._plan.values())

    def _close(self, is_over: Callable[[_Failure], bool]) -> None:
        for key in [key for key, failure in self._open.items() if is_over(failure)]:
            del self._open[key]


def conclude(failures: list[Diagnosis]) -> Diagnosis | None:
    """The one that struck last, with the rest as its `earlier`."""
    if not failures:
        return None
    last = max(failures, key=attrgetter("last_id"))
    if last.cause == "step not done":  # A call made for that step, which failed, says why it was not.
        own = (each for each in failures if each.plan_step == last.plan_step and each.run_id == last.run_id)
        last = max((each for each in own if each is not last), key=attrgetter("last_id"), default=last)
    rest = sorted((each for each in failures if each is not last), key=attrgetter("first_id"))
    return msgspec.structs.replace(last, earlier=rest[:_MAX_EARLIER], more_earlier=len(rest[_MAX_EARLIER:]))


def record_id(record: EventRecord | CallRecord) -> str:
    return record.call_id if isinstance(record, CallRecord) else record.event_id


def _of_call(failure: _Failure) -> Diagnosis:
    call = failure.first
    category, cause = cause_of(call)
    return Diagnosis(
        category=category,
        cause=cause,
        fault="wrong plan" if failure.is_unplanned or cause == "plan refused" else _FAULTS.get(category),
        run_id=call.run_id,
        call_id=call.call_id,
        step=None,
        plan_step=call.step,
        tool=call.tool,
        outcome=call.outcome,
        rule=(call.error or {}).get("rule"),
        summary=f"{call.tool or 'A call'} ended in {call.outcome}, and the run did not get past it.",
        evidence=list(_evidence(failure)),
        first_id=call.call_id,
        last_id=failure.latest_id,
    )


def _of_step(event: EventRecord, finding: Finding, check: CheckCall | None) -> Diagnosis:
    failure = event.detail
    could_not_run = failure["part"] == "check_not_run" and check and has_failed(check.call)
    category: Category = "environment" if finding.fault == "changed environment" else "agent"
    attempts = failure["attempt"] and f"That was attempt {failure['attempt']} of {failure['attempts']}."
    return Diagnosis(
        category=cause_of(check.call)[0] if could_not_run and check else category,
        cause=finding.cause,
        fault=finding.fault,
        run_id=failure["run_id"],
        call_id=check.call.call_id if check else failure["call_id"],
        step=check.number if check else None,
        plan_step=failure["step"],
        tool=check.call.tool if check else None,
        outcome=Code.INVALID_OUTPUT,
        rule=None,
        summary=f'The plan\'s step "{failure["step"]}" failed, and the run did not get past it.',
        evidence=list(filter(None, (failure["reason"], finding.evidence, attempts))),
        first_id=event.event_id,
        last_id=event.event_id,
    )


def _why_not_passed(failure: dict[str, Any], check: CheckCall | None) -> Finding:
    if failure["part"] == "output":
        return Finding("wrong execution", "wrong output")
    if check is None:
        return Finding(None, "check not run")
    # The plan wrote the check, so a mistake in that call is the plan's.
    category = cause_of(check.call)[0] if has_failed(check.call) else "agent"
    return Finding("wrong plan" if category == "agent" else _FAULTS.get(category), "check not run")


def _reach(call: CallRecord) -> _Reach:
    if call.attempts or call.outcome == Code.CIRCUIT_OPEN:
        return _Reach.TOOL
    if call.outcome in (Code.BUDGET_EXCEEDED, Code.RATE_LIMITED):
        return _Reach.LIMITS
    if call.outcome in (Code.DENIED, Code.APPROVAL_REQUIRED):
        # A person's rejection is `denied` too.
        return _Reach.APPROVAL if call.verdict == "require_approval" else _Reach.POLICY
    return _Reach.VALIDATION if CAUSES[call.outcome][1] == "arguments" else _Reach.REQUEST


def _any_progress_fixes(call: CallRecord) -> bool:
    """True where the right response is to do something else, so the same tool need never succeed."""
    if call.outcome == Code.HALTED:
        return not re.search("halted (this tool|its server)", (call.error or {}).get("message", ""))
    if call.outcome == Code.UNKNOWN_TOOL:
        return not _offered(call)
    return call.outcome in (Code.LOOP_DETECTED, Code.DUPLICATE_CALL, Code.IN_PROGRESS)


def _offered(call: CallRecord) -> list[str]:
    return [offer["tool"] for offer in (call.error or {}).get("alternatives", ())]


def _evidence(failure: _Failure) -> Iterator[str]:
    call, last, error = failure.first, failure.last, failure.first.error or {}
    yield error.get("message", "The caller left, or the gateway stopped, before the call ended.")
    for violation in error.get("violations", [])[:_MAX_VIOLATIONS]:
        yield f"{violation['path'] or '/'}: {violation['message']}"
    if detail := error.get("detail"):
        said = detail if isinstance(detail, str) else msgspec.json.encode(detail).decode()
        yield f"{'The earlier call' if call.outcome == Code.DUPLICATE_CALL else 'The tool said'}: {shorten(said, 300)}"
    if rule := error.get("rule"):
        yield f"Decided by {rule}."
    if failure.is_unplanned:
        yield f"No step of the plan has {call.tool}."
    if call.attempts > 1:
        yield f"The gateway made {call.attempts} attempts: {', '.join(each.outcome for each in call.tries)}."
    if call.executed == "unknown" and call.effect != "read":
        yield "Whether it took effect is unknown."
    if failure.count > 1:
        said = (last.error or {}).get("message", "")
        yield f"It failed {failure.count} times" + (
            "." if last.outcome == call.outcome else f", last with {last.outcome}. {said}".rstrip()
        )
    if failure.offered:
        yield f"It was offered {', '.join(sorted(failure.offered))}, and had no success there afterwards."
