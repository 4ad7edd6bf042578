"""What the built-in tools do."""

from typing import Any

import msgspec

from gateway.call import Call, Try
from gateway.errors import Executed
from gateway.results import Result
from gateway.snapshot import Snapshot
from gateway.upstreams.delivery import HttpReply
from tool_registry.tool import Tool


class Builtins:
    async def run(self, call: Call, tool: Tool, snapshot: Snapshot) -> None:
        handler = {"gate_find_tools": self._find_tools}[tool.name]
        value = await handler(call, tool.schema.with_defaults(call.arguments), snapshot)
        reply = HttpReply(200, "application/json", msgspec.json.encode(value))
        call.result, call.executed = Result(reply, snapshot.deployment.secrets.in_results), Executed.YES
        call.tries.append(Try("success", 0))

    async def _find_tools(self, call: Call, arguments: dict[str, Any], snapshot: Snapshot) -> Any:
        def among(tool: Tool) -> bool:
            return tool is not call.tool and snapshot.offers(call.agent, tool)

        return {
            "tools": [
                {"name": tool.name, "description": tool.full_description, "input_schema": tool.published_schema}
                for tool in snapshot.search.rank(arguments["query"], among, arguments["limit"])
            ]
        }
