"""A logged call's untrusted targets, under the tools' present marks.

What the gateway found is used while the marks are as they were. Otherwise its own judgement is run on the log, and is
believed unless something that the log lacks could change it.
"""

import heapq
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import msgspec

from callgate_gateway.analysis.policy.dry_run import Unknown
from callgate_gateway.analysis.policy.families import run_events
from callgate_gateway.analysis.policy.hidden import holds_hidden
from callgate_gateway.audit.held_values import MAX_HELD
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.recorder import marks_of
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.run import IMPLICIT_SECONDS, KEEP_SECONDS
from callgate_gateway.runs.provenance import Trail, has_targets
from callgate_gateway.runs.provenance_pages import MAX_WORDS
from callgate_gateway.runs.provenance_words import candidates
from callgate_gateway.runs.record import MAX_DEPTH
from callgate_registry.offering import Offering
from callgate_registry.tool import Tool

TICK = 0.001  # The log's times are cut to milliseconds.

_PRUNED = "the start of its run may have been pruned from the log"


@dataclass(slots=True)
class _Family:
    last_call: float
    first_call: float | None = None
    trail: Trail = field(default_factory=Trail)
    goals: dict[str, str] = field(default_factory=dict)  # By run. One that came after an untrusted read is empty.
    parents: dict[str, str] = field(default_factory=dict)
    has_read_untrusted: bool = False
    marks_changed: bool = False
    may_be_pruned: bool = False
    gap: str | None = None  # What the log lacks, that may have vouched for a value.
    cut: str | None = None  # Likewise, that may have kept a later result from vouching.
    in_flight: list[tuple[float, str, CallRecord, Tool]] = field(default_factory=list)  # A heap, by when each ends.


class Trails:
    """Give it every call of the agents in question, in the order in which they began."""

    def __init__(self, log: AuditReader, tools: Iterable[Tool]) -> None:
        self._fallbacks = {tool.fallback for tool in tools if tool.untrusted}
        self._events = run_events(log)
        self._families: OrderedDict[tuple[str, str], _Family] = OrderedDict()
        self._roots: dict[tuple[str, str], str] = {}
        first = next(log.calls(), None)
        is_pruned = first and any(chain.pruned_through for chain in log.chains())
        self._pruned_before = datetime.fromisoformat(first.time).timestamp() if first and is_pruned else None

    def targets(self, record: CallRecord, now: float, tool: Tool, arguments: dict[str, Any]) -> list[str] | Unknown:
        if not has_targets(tool):
            return []
        family, found = self._enter(record, now), record.untrusted_targets
        # A read that had none may not have been `open_world` then.
        was_judged = found is not None and (bool(found) or record.effect != "read") and len(found) < MAX_HELD
        if was_judged and not family.marks_changed and set(record.supplied) == tool.supplied.keys():
            return [each.value for each in found or ()]
        if not family.has_read_untrusted and not family.may_be_pruned:
            return []
        if family.has_read_untrusted and not family.trail.has_read_untrusted:
            return Unknown("its run's untrusted read had not ended, or is of a tool that is gone")
        if holds_hidden({name: value for name, value in arguments.items() if name not in tool.supplied}):
            return Unknown("its arguments are redacted or cut in the log")
        if not any(candidates(tool, arguments)):
            return []
        if gap := _PRUNED if family.may_be_pruned else _forgotten(record, family, now):
            return Unknown(gap)
        goals = _goals(family, str(record.run_id))
        held = [each.value for each in family.trail.untrusted_targets(tool, arguments, goals)]
        if held and holds_hidden(goals):
            return Unknown("its run's goal is redacted or cut in the log")
        if gap := family.gap if held else family.cut:
            return Unknown(gap)
        return held

    def add(self, record: CallRecord, now: float, tool: Tool | None) -> None:
        """A call that was sent, or was given an earlier call's answer."""
        family = self._enter(record, now)
        if isinstance(tool, Offering) and tool.is_incidental:
            return
        if tool is None:
            family.gap = family.gap or f"{record.tool}, which its run called, is no longer a tool"
            family.has_read_untrusted |= bool(record.untrusted)
            return
        family.marks_changed |= record.untrusted != marks_of(tool)
        if record.stands_in_for and tool.name in self._fallbacks and not tool.untrusted:
            tool = replace(tool, untrusted=True)
        family.has_read_untrusted |= bool(tool.untrusted)
        if record.answered_by:  # The fallback has a record of its own.
            record = msgspec.structs.replace(record, result=None, result_cut=None)
        heapq.heappush(family.in_flight, (now + (record.duration_ms or 0) / 1000, record.call_id, record, tool))

    def _enter(self, record: CallRecord, now: float) -> _Family:
        while self._events and self._events[0][1].event_id < record.call_id:
            at, event = self._events.popleft()
            if event.action == "run_opened":
                self._open(event.detail, at)
        family = self._family(str(record.agent), record.root or str(record.run_id), now)
        family.first_call = family.first_call or now
        while family.in_flight and family.in_flight[0][0] <= now + TICK:
            _read(family, *heapq.heappop(family.in_flight)[2:])
        return family

    def _open(self, opened: dict[str, Any], at: float) -> None:
        agent, run_id, parent, goal = opened["agent"], opened["run_id"], opened["parent"], opened["goal"]
        root = self._roots.get((agent, parent or run_id), parent or run_id)
        if parent:
            self._roots[agent, run_id] = root
        family = self._family(agent, root, at)
        if root == run_id and family.first_call is None:
            family.may_be_pruned = False
        if parent:
            family.parents.setdefault(run_id, parent)
        if goal:
            family.goals.setdefault(run_id, "" if family.has_read_untrusted else goal)

    def _family(self, agent: str, root: str, now: float) -> _Family:
        """Forgets idle ones when the store would, which also bounds memory."""
        families, seconds = self._families, IMPLICIT_SECONDS if root == IMPLICIT_RUN else KEEP_SECONDS
        while families and next(iter(families.values())).last_call < now - KEEP_SECONDS:
            families.popitem(last=False)
        family = families.pop((agent, root), None)
        if family is None or family.last_call < now - seconds:
            family = _Family(now, may_be_pruned=self._pruned_before is not None and now - seconds < self._pruned_before)
        family.last_call, families[agent, root] = now, family
        return family


def _read(family: _Family, record: CallRecord, tool: Tool) -> None:
    failed = record.error is not None
    content = (record.error or {}).get("detail") if record.result is None else record.result
    could_vouch = tool.route is not None and tool.untrusted is not True and not failed
    if could_vouch and (record.result_cut or record.masks or holds_hidden(content)):
        family.gap = family.gap or f"the result of call {record.call_id} is masked, redacted or cut in the log"
    if could_vouch and record.result_cut and record.result_cut.bytes > MAX_WORDS:
        family.cut = family.cut or f"the result of call {record.call_id} is cut in the log"  # It may fill the bound.
    if tool.route and holds_hidden(record.arguments):
        family.cut = family.cut or f"the arguments of call {record.call_id} are redacted or cut in the log"
    arguments = record.arguments if isinstance(record.arguments, dict) else {}
    family.trail.read(record.call_id, tool, arguments, content, failed=failed)


def _goals(family: _Family, run_id: str) -> list[str]:
    lineage = [run_id]
    while lineage[-1] in family.parents and len(lineage) < MAX_DEPTH:
        lineage.append(family.parents[lineage[-1]])
    return [family.goals.get(each, "") for each in lineage]


def _forgotten(record: CallRecord, family: _Family, now: float) -> str | None:
    if record.run_id != IMPLICIT_RUN:
        return None
    if record.claims is not None:
        return "it names no run, and the log does not tell the agent's users apart"
    is_old = now - (family.first_call or now) > IMPLICIT_SECONDS
    return "it names no run, and the gateway may have forgotten what was read over an hour before" if is_old else None
