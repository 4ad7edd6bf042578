"""What the built-in tools do."""

from collections.abc import Awaitable, Callable
from typing import Any

from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.run import Run
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.runs.inheritance import in_scope, scope_of
from callgate_gateway.runs.report import Memory
from callgate_gateway.runs.results import ResultStore
from callgate_gateway.runs.store import RunStore
from callgate_registry.tool import Tool


class Builtins:
    def __init__(self, runs: RunStore, results: ResultStore) -> None:
        self._runs = runs
        self._results = results
        self._handlers: dict[str, Callable[..., Awaitable[Any]]] = {
            "gate_find_tools": self._find_tools,
            "gate_status": self._status,
            "gate_remember": self._remember,
            "gate_checkpoint": self._checkpoint,
            "gate_read_result": self._read_result,
        }

    async def run(self, call: Call, lineage: list[Run], snapshot: Snapshot) -> Any:
        arguments = snapshot.tools[call.tool_name].schema.with_defaults(call.arguments)
        return await self._handlers[call.tool_name](call, arguments, lineage, snapshot)

    async def _find_tools(self, call: Call, arguments: dict[str, Any], lineage: list[Run], snapshot: Snapshot) -> Any:
        scope = scope_of(lineage)

        def among(tool: Tool) -> bool:
            return tool.name != call.tool_name and snapshot.offers(call.agent, tool) and in_scope(scope, tool)

        return {
            "tools": [
                {"name": tool.name, "description": tool.full_description, "input_schema": tool.published_schema}
                for tool in snapshot.search.rank(arguments["query"], among, arguments["limit"])
            ]
        }

    async def _status(self, call: Call, _: dict[str, Any], __: list[Run], snapshot: Snapshot) -> Any:
        return await self._runs.status(call.agent.name, call.run_id, snapshot.limits_on(call.agent))

    async def _remember(self, call: Call, arguments: dict[str, Any], *_: object) -> Any:
        def change(memory: Memory) -> None:
            memory.facts[arguments["key"]] = arguments["value"]
            if arguments["value"] is None:
                del memory.facts[arguments["key"]]

        memory = await self._runs.remember(call.agent.name, call.run_id, change)
        return {"stored": arguments["key"], "facts": len(memory.facts)}

    async def _checkpoint(self, call: Call, arguments: dict[str, Any], *_: object) -> Any:
        def change(memory: Memory) -> None:
            memory.checkpoint = {**arguments, "time": timestamp(call.started)}

        await self._runs.remember(call.agent.name, call.run_id, change)
        return {"stored": "checkpoint"}

    async def _read_result(self, call: Call, arguments: dict[str, Any], lineage: list[Run], _: Snapshot) -> Any:
        return await self._results.page(
            call, lineage[-1].id, arguments["result_id"], arguments["offset"], arguments.get("length")
        )
