"""The tool service. It injects the faults, and holds the true state."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from benchmarks.long_runs.harder import tasks
from benchmarks.long_runs.harder.tasks import Kind, Step, Task
from benchmarks.long_runs.tasks import Tool

_ACTS = (None, Kind.ERROR_AFTER, Kind.ANSWER_LOST, Kind.OTHER_WRITER)
_STATUS = {None: 200, Kind.IGNORED: 200, Kind.OTHER_WRITER: 200, Kind.THROTTLED: 429}


@dataclass
class Record:
    step: Step
    state: dict[str, Any] = field(default_factory=tasks.UNTOUCHED.copy)
    done: Counter[Tool] = field(default_factory=Counter)  # Reads answered, and writes made.
    requests: Counter[Tool] = field(default_factory=Counter)
    changed_by_other: bool = False
    unreadable_for: int = 0  # Requests.


class Service:
    def __init__(self, work: list[Task]) -> None:
        self.records = {step.meant["item"]: Record(step) for task in work for step in task}
        self._keys: set[str] = set()

    async def handle(self, request: web.Request) -> web.Response:
        tool, arguments = tasks.BY_NAME[request.match_info["tool"]], await request.json()
        record = self.records.get(arguments["item"])
        if not record or (tool is record.step.tool and arguments != record.step.meant):
            path = "/region" if record else "/item"
            return web.json_response({"violations": [{"path": path}]} if tool.modern else {}, status=400)
        record.requests[tool] += 1
        if tool is tasks.GET_RECORD:
            if record.unreadable_for:
                record.unreadable_for -= 1
                return web.json_response({}, status=503)
            return web.json_response(record.state)

        fault = record.step.fault if tool is record.step.tool else record.step.undo_fault
        lasts = 1 if fault.kind is Kind.BLACKOUT else fault.lasts
        kind = fault.kind if record.requests[tool] <= lasts else None
        if kind in _ACTS or (kind is Kind.BLACKOUT and fault.made):
            self._do(record, tool, arguments, request.headers.get("Idempotency-Key"))
        if kind is Kind.BLACKOUT:
            record.unreadable_for = fault.lasts
        if kind is Kind.OTHER_WRITER and fault.item is not None:
            self.records[fault.item].state["region"] = tasks.OTHERS_REGION
            self.records[fault.item].changed_by_other = True
        if kind in (Kind.DROPPED, Kind.ANSWER_LOST) and request.transport:
            request.transport.abort()
        return web.json_response({"item": arguments["item"]}, status=_STATUS.get(kind, 503))

    def _do(self, record: Record, tool: Tool, arguments: dict[str, Any], key: str | None) -> None:
        if tool.writes and tool.modern and key:
            if key in self._keys:
                return
            self._keys.add(key)
        record.done[tool] += 1
        if tool in (tasks.SET_REGION, tasks.RESTORE_REGION):
            record.state["region"] = arguments["region"]
        elif tool.writes:
            record.state["notes"] = max(0, record.state["notes"] + (1 if tool is tasks.ADD_NOTE else -1))
