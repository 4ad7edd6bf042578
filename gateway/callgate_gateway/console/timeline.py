"""Laying a run out so that its loops show."""

from itertools import groupby
from typing import NamedTuple

from callgate_gateway.analysis.review.story import Story, TimelineStep
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.console.outcomes import tone
from callgate_gateway.core.errors import Code

_MAX_TRACKS = 12


class Stretch(NamedTuple):
    circling: bool
    entries: list[TimelineStep | EventRecord]


def is_circling(entry: TimelineStep | EventRecord) -> bool:
    """The call was made before, and got nothing new. Asking again while it waits is what an agent is told to do."""
    if not isinstance(entry, TimelineStep):
        return False
    return entry.call.outcome == Code.LOOP_DETECTED or (entry.same_answer and tone(entry.call.outcome) != "waiting")


def stretches(story: Story) -> list[Stretch]:
    return [Stretch(circling, list(entries)) for circling, entries in groupby(story.timeline, is_circling)]


def tracks(steps: list[TimelineStep]) -> dict[str, list[TimelineStep]]:
    """Each tool's steps. Tools past the first few share a track."""
    by_tool: dict[str, list[TimelineStep]] = {}
    for step in steps:
        name = step.call.tool or "no tool"
        by_tool.setdefault(name if name in by_tool or len(by_tool) < _MAX_TRACKS else "other tools", []).append(step)
    return by_tool
