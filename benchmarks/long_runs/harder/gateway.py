"""The Callgate arm: what an operator would declare for these tools, and the two routes that the agent uses."""

from collections import defaultdict
from typing import Any

import aiohttp

from benchmarks.long_runs import arms
from benchmarks.long_runs.agent import Answer
from benchmarks.long_runs.harder import tasks
from benchmarks.long_runs.harder.agent import Claim
from benchmarks.long_runs.tasks import Tool
from callgate_registry.definition import Verify

LAG_SECONDS = Verify.model_fields["within"].default

_ITEM = {"item": "args.item"}
_READ = {"tool": tasks.GET_RECORD.name, "args": _ITEM}
_BY_ITEM = {"type": "object", "properties": {"item": {"type": "integer"}}, "required": ["item"]}


def definitions() -> list[dict[str, Any]]:
    check = {**_READ, "within": LAG_SECONDS}
    # Someone else may change a region, so a false check of one proves nothing. Nobody else touches the notes.
    region_is_set = {**check, "expect": "result.region == args.region"}
    declared: dict[Tool, dict[str, Any]] = {
        tasks.SET_REGION: {
            "before": _READ,
            "verify": region_is_set,
            "undo": {"tool": tasks.RESTORE_REGION.name, "args": {**_ITEM, "region": "before.region"}},
        },
        tasks.ADD_NOTE: {
            "verify": {**check, "expect": "result.notes > 0", "conclusive": True},
            "undo": {"tool": tasks.REMOVE_NOTE.name, "args": _ITEM},
        },
        tasks.RESTORE_REGION: {"input_schema": _BY_ITEM | {"additionalProperties": True}, "verify": region_is_set},
        tasks.REMOVE_NOTE: {
            "input_schema": _BY_ITEM,
            "verify": {**check, "expect": "result.notes == 0", "conclusive": True},
        },
        tasks.GET_RECORD: {"input_schema": _BY_ITEM},
    }
    return [arms.definition(tool) | declared.get(tool, {}) for tool in tasks.BY_NAME.values()]


class Callgate:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self._http = http
        self._conflicts: defaultdict[str, list[str]] = defaultdict(list)

    async def send(self, tool: Tool, arguments: dict[str, Any], run: str) -> Answer:
        return await arms.call_gateway(self._http, tool, arguments, run)

    async def roll_back(self, run: str) -> Claim:
        """Like the careful client, it leaves a write that is in conflict and goes on with the rest."""
        skip = self._conflicts[run]
        while True:
            async with self._http.post(f"/v1/runs/{run}/rollback", json={"skip": skip}) as response:
                if not response.ok:
                    return Claim.STUCK
                report = await response.json()
            if not (conflicts := [each["call_id"] for each in report["failed"] if each["reason"] == "conflict"]):
                break
            skip += conflicts
        if report["failed"] or any(each["reason"] != "skipped" for each in report["cannot_undo"]):
            return Claim.STUCK
        return Claim.CONFLICT if skip else Claim.ROLLED_BACK
