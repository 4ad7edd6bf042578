"""One run, in order: its calls, and what people and the gateway did about it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice, takewhile
from typing import Any

import msgspec

from callgate_gateway.analysis.review.diagnosis import Diagnosis
from callgate_gateway.analysis.review.failed_steps import digest
from callgate_gateway.analysis.review.origins import Sources
from callgate_gateway.analysis.review.run_state import RunState
from callgate_gateway.analysis.review.runs import Branch, run_tree
from callgate_gateway.analysis.review.whole_run import Review
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import SUCCESS, CallRecord, EventRecord
from callgate_gateway.core.call import AFTER_EVERY_ID, IMPLICIT_RUN, Purpose
from callgate_gateway.core.errors import Code
from callgate_gateway.core.origin import Origin


@dataclass(frozen=True, slots=True)
class TimelineStep:
    number: int  # From 1. In the implicit run, which has no beginning, among the steps that were read.
    call: CallRecord
    repeat_of: int | None = None  # The first step with this tool and these arguments, as the log holds them.
    same_answer: bool = False  # As the last time that this call was made.
    origins: list[Origin] = field(default_factory=list)  # Of its untrusted targets.
    children: list["TimelineStep"] = field(default_factory=list)  # The calls that the gateway made for it.

    @property
    def is_undone(self) -> bool:
        undos = (child.call for child in self.children if child.call.purpose == Purpose.UNDO)
        return any(call.effect != "read" and call.outcome == SUCCESS for call in undos)

    def to_json(self) -> dict[str, Any]:
        place = {"step": self.number, "repeat_of": self.repeat_of, "same_answer": self.same_answer}
        return place | self.call.to_json() | {"origins": msgspec.to_builtins(self.origins)}


@dataclass(kw_only=True)
class Story(RunState):
    agent: str
    run_id: str
    steps: list[TimelineStep]
    events: list[EventRecord]
    has_earlier: bool  # Then repeats are looked for among these steps alone.
    length: int | None  # The steps of the whole run. None for the implicit run.
    pruned: int  # Of those, how many are no longer in the log.
    diagnosis: Diagnosis | None = None  # Of the whole run.
    tree: list[Branch] = field(default_factory=list)  # Empty for a run that has neither parent nor child.

    @property
    def top_steps(self) -> list[TimelineStep]:
        """All but those that are shown under a parent."""
        nested = {child.number for step in self.steps for child in step.children}
        return [step for step in self.steps if step.number not in nested]

    @property
    def timeline(self) -> list[TimelineStep | EventRecord]:
        """Steps and events together, the oldest first. It is empty if the log knows no such run."""
        entries: list[TimelineStep | EventRecord] = [*self.top_steps, *self.events]
        return sorted(
            entries, key=lambda entry: entry.call.call_id if isinstance(entry, TimelineStep) else entry.event_id
        )

    def to_json(self) -> dict[str, Any]:
        plain = "agent", "run_id", "goal", "constraints", "parent", "status", "has_earlier", "length", "pruned"
        return {name: getattr(self, name) for name in plain} | {
            "plan": msgspec.to_builtins(self.plan),
            "diagnosis": msgspec.to_builtins(self.diagnosis),
            "tree": [{"depth": branch.depth} | msgspec.to_builtins(branch.run) for branch in self.tree],
            "steps": [step.to_json() for step in self.steps],
            "events": [event.to_json() for event in self.events],
        }


def read_story(
    log: AuditReader, agent: str, run_id: str, *, last: int | None = None, before: str | None = None
) -> Story:
    """With `last`, only that many of the latest steps are read.

    With `before`, a call id, the story is what had happened by that call, so it has no diagnosis.
    """
    review = Review(log, agent)
    story = read_stretch(log, review, agent, run_id, last, before)
    return story if before else with_diagnosis(review, story)


def with_diagnosis(review: Review, story: Story) -> Story:
    story.diagnosis = found = review.diagnosis(story.run_id)
    story.tree = run_tree(review, story.agent, story.run_id, found.run_id if found else None)
    return story


def read_stretch(
    log: AuditReader, review: Review, agent: str, run_id: str, last: int | None, before: str | None
) -> Story:
    newest = log.calls(Filter(agent, run_id, before=before), newest_first=True)
    calls = list(islice(newest, last))[::-1]
    has_earlier = next(newest, None) is not None
    start, end = calls[0].call_id if has_earlier and calls else "", before or AFTER_EVERY_ID
    events = takewhile(lambda event: event.event_id > start, log.events(agent=agent, run_id=run_id, newest_first=True))
    state, outline = review.state(run_id), None if run_id == IMPLICIT_RUN else review.outline(run_id)
    steps = list(_steps(calls, (outline.number(call.call_id) for call in calls) if outline else count(1)))
    sources = Sources(log, {step.call.call_id: step.number for step in steps})
    by_id = {step.call.call_id: step for step in steps}
    for step in steps:
        step.origins.extend(sources.of(step.call.untrusted_targets or (), run_id))
    later = []
    if outline and calls and before and state.rollback:  # A write may be undone thousands of steps on.
        later = [TimelineStep(outline.number(call.call_id), call) for call in outline.undos_after(calls[-1].call_id)]
    for step in (*steps, *later):
        if parent := by_id.get(step.call.parent_id or ""):
            parent.children.append(step)
    return Story(
        **vars(state),
        agent=agent,
        run_id=run_id,
        steps=steps,
        events=sorted(
            (event for event in (*events, *_wider_halts(log, calls, state.parent)) if event.event_id < end),
            key=lambda event: event.event_id,
        ),
        has_earlier=has_earlier,
        length=outline.length if outline else None,
        pruned=outline.pruned if outline else 0,
    )


def _steps(calls: Iterable[CallRecord], numbers: Iterable[int]) -> Iterator[TimelineStep]:
    seen: dict[bytes, tuple[int, bytes]] = {}  # A call, to its first step and its latest answer.
    for number, call in zip(numbers, calls, strict=False):
        if call.stands_in_for or call.purpose:
            yield TimelineStep(number, call)
            continue
        # Asking for approval is kept apart, since sending a call once it is approved repeats nothing.
        asked = digest(call.tool, call.arguments, call.arguments_cut, call.outcome == Code.APPROVAL_REQUIRED)
        answer = digest(call.outcome, call.result, call.result_cut, (call.error or {}).get("detail"))
        first, previous = seen.get(asked, (number, b""))
        seen[asked] = first, answer
        yield TimelineStep(number, call, None if first == number else first, answer == previous)


def _wider_halts(log: AuditReader, calls: list[CallRecord], parent: str | None) -> Iterator[EventRecord]:
    """The halts that stopped one of these calls by naming its parent, or no run, and their lifting."""
    stopped = [call for call in calls if call.outcome == Code.HALTED]
    if not stopped:
        return
    events = [*log.wide_halts(), *(log.events(agent=stopped[0].agent, run_id=parent) if parent else ())]
    lifts = {event.detail["id"]: event for event in events if event.action == "resume"}
    for halt in (event for event in events if event.action == "halt"):
        lift = lifts.get(halt.detail["id"])
        until = lift.event_id if lift else AFTER_EVERY_ID
        if any(halt.event_id < call.call_id < until and _covers(halt.detail, call) for call in stopped):
            yield from (halt, lift) if lift else (halt,)


def _covers(halt: dict[str, Any], call: CallRecord) -> bool:
    return bool(halt["scope"] in ("all", "run") or halt["name"] == getattr(call, halt["scope"]))
