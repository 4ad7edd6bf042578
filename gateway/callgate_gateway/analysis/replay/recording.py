"""A recorded run with its relatives: what its agent asked for, and what tools answered."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from callgate_gateway.analysis.review.whole_run import Review
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import SUCCESS, CallRecord, EventRecord
from callgate_gateway.core.call import seconds_of
from callgate_gateway.core.outcome import Try
from callgate_gateway.core.result import HttpReply, McpReply, Reply
from callgate_gateway.upstreams.delivery import Delivery, Fault
from callgate_registry.routes import McpRoute
from callgate_registry.tool import Tool

_ROUNDING_SECONDS = 0.002
_JSON = "application/json"


@dataclass
class Recording:
    entries: list[CallRecord | EventRecord] = field(default_factory=list)  # The agent's own calls, and events.
    made_for: dict[str, list[CallRecord]] = field(default_factory=lambda: defaultdict(list))  # By the agent's call.
    others: list[CallRecord] = field(default_factory=list)  # The calls of rollbacks, and of a harness's checks.
    numbers: dict[str, int] = field(default_factory=dict)  # Of steps, by call id.
    judged: set[str] = field(default_factory=set)  # The run and those beneath it. The rest only make up its past.
    pruned: int = 0


def read_recording(log: AuditReader, agent: str, run_id: str) -> Recording:
    review, found = Review(log, agent), Recording()
    lineage = [run_id]
    while (parent := review.state(lineage[-1]).parent) and parent not in lineage:
        lineage.append(parent)
    found.judged = {run_id, *review.descendants(run_id)}
    calls: list[CallRecord] = []
    for each in {*lineage, *review.descendants(lineage[-1]), *found.judged}:
        outline = review.outline(each)
        calls += outline.read(outline.ids)
        found.numbers |= {call_id: outline.number(call_id) for call_id in outline.ids}
        found.pruned += outline.pruned
        found.entries += log.events(agent=agent, run_id=each)
    owners: dict[str | None, CallRecord] = {}
    for call in sorted(calls, key=id_of):
        owner = owners.get(call.parent_id or call.stands_in_for)
        if not (call.purpose or call.stands_in_for):
            found.entries.append(owners.setdefault(call.call_id, call))
        elif owner and call.purpose != "undo" and is_during(call.call_id, owner):
            found.made_for[owners.setdefault(call.call_id, owner).call_id].append(call)
        else:
            found.others.append(call)
    found.entries.sort(key=id_of)
    return found


def id_of(entry: CallRecord | EventRecord) -> str:
    return entry.call_id if isinstance(entry, CallRecord) else entry.event_id


def ended(call: CallRecord) -> float:
    return seconds_of(call.call_id) + (call.duration_ms or 0) / 1000


def is_during(record_id: str, call: CallRecord) -> bool:
    return seconds_of(record_id) <= ended(call) + _ROUNDING_SECONDS


class Answers:
    """Recorded attempts, each given out once, in order."""

    def __init__(self, calls: Iterable[CallRecord]) -> None:
        self._left: dict[tuple[str | None, str | None], deque[tuple[CallRecord, Try]]] = defaultdict(deque)
        for call in calls:
            self._left[call.tool, call.purpose].extend((call, each) for each in call.tries)

    def take(self, tool: str, purpose: str | None) -> tuple[CallRecord, Try] | None:
        left = self._left[tool, purpose]
        return left.popleft() if left else None


def delivery_of(tool: Tool, call: CallRecord, attempt: Try) -> Delivery:
    """What the upstream gave for this attempt, as nearly as the record tells."""
    error = call.error or {}
    if attempt.outcome == SUCCESS:
        return Delivery(_reply(tool, call.result))
    if attempt.outcome.startswith("http_"):
        reply = HttpReply(int(attempt.outcome.removeprefix("http_")), *_body(error.get("detail")))
        return Delivery(reply, Fault.STATUS, error.get("retry_after") if attempt is call.tries[-1] else None)
    fault = Fault.__members__.get(attempt.outcome.upper(), Fault.DROPPED)
    if fault in (Fault.TOOL_ERROR, Fault.NEEDS_USER):
        return Delivery(McpReply({"content": _text_blocks(error.get("detail")), "isError": True}), fault)
    return Delivery(fault=fault)


def _reply(tool: Tool, content: Any) -> Reply:
    if not isinstance(tool.route, McpRoute):
        return HttpReply(200, *_body(content))
    if isinstance(content, list) and all(isinstance(each, dict) and "type" in each for each in content):
        return McpReply({"content": content})
    return McpReply({"content": _text_blocks(content), "structuredContent": content})


def _body(content: Any) -> tuple[str, bytes]:
    if isinstance(content, str):
        return "text/plain", content.encode()
    return _JSON, b"" if content is None else msgspec.json.encode(content)


def _text_blocks(content: Any) -> list[dict[str, str]]:
    return [{"type": "text", "text": _body(content)[1].decode()}]
