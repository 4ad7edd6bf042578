"""What the built-in tools do."""

from functools import partial
from typing import Any

import msgspec

from callgate_gateway.core.call import Call
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.run import Run
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline import fetching
from callgate_gateway.pipeline.planning import Planning
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.pipeline.users import principal_at
from callgate_gateway.runs import step_pages
from callgate_gateway.runs.inheritance import Scope, in_scope, scope_of
from callgate_gateway.runs.report import Memory
from callgate_gateway.runs.store import Opening
from callgate_gateway.runs.undo_report import Asker, RollbackRequest
from callgate_registry.tool import Tool


async def run_builtin(call: Call, lineage: list[Run], snapshot: Snapshot, services: Services) -> Any:
    if call.tool_name not in snapshot.tools:  # The tool for signing in, whose user has a token by now.
        return {"signed_in": True, "next_step": "List your tools again."}
    arguments = snapshot.tools[call.tool_name].schema.with_defaults(call.arguments)
    agent, runs = call.agent.name, services.runs

    def remember(memory: Memory) -> None:
        memory.facts[arguments["key"]] = arguments["value"]
        if arguments["value"] is None:
            del memory.facts[arguments["key"]]

    def checkpoint(memory: Memory) -> None:
        memory.checkpoint = {**arguments, "time": timestamp(call.started)}

    match call.tool_name:
        case "gate_find_tools":
            return {"tools": _find_tools(call, arguments, scope_of(lineage), snapshot)}
        case "gate_status" if "before" in arguments:
            recent = await runs.recent_steps(agent, call.run_id)
            steps = await step_pages.earlier(
                services.read_audit, recent, agent, call.run_id, call.user, arguments["before"]
            )
            return await runs.with_undone(agent, call.run_id, steps)
        case "gate_status":
            return await runs.status(agent, call.run_id, snapshot.limits_on(call.agent), call.user, call.agent)
        case "gate_remember":
            memory = await runs.remember(agent, call.run_id, remember, call.user)
            return {"stored": arguments["key"], "facts": len(memory.facts)}
        case "gate_checkpoint":
            await runs.remember(agent, call.run_id, checkpoint, call.user)
            return {"stored": "checkpoint"}
        case "gate_plan":
            return await Planning(call, snapshot, services).set_plan(Opening(call.run_id), call.arguments["plan"])
        case "gate_finish_step":
            return await Planning(call, snapshot, services).finish_step(arguments["id"], arguments.get("output"))
        case "gate_rollback":
            request = msgspec.convert(arguments, RollbackRequest)
            asker = Asker(agent, call.api, call.agent, trace=call.trace)
            return msgspec.to_builtins(await services.roll_back(asker, call.run_id, request))
        case "gate_wait":
            return await fetching.report(call, arguments["id"], services)
        case "gate_read_result":
            page = arguments["result_id"], arguments["offset"], arguments.get("length")
            principals = {principal_at(snapshot, name, call.agent) for name in snapshot.upstreams}
            if snapshot.deployment.policy.masks:
                await services.results.mask_again(agent, page[0], partial(snapshot.masks_on, call.agent))
            return await services.results.page(call, lineage[-1].id, *page, principals)
    raise NotImplementedError(call.tool_name)


def _find_tools(call: Call, arguments: dict[str, Any], scope: Scope, snapshot: Snapshot) -> list[dict[str, Any]]:
    def among(tool: Tool) -> bool:
        return tool.name != call.tool_name and snapshot.offers(call.agent, tool) and in_scope(scope, tool)

    return [
        {"name": tool.name, "description": tool.full_description, "input_schema": tool.published_schema}
        for tool in snapshot.search.rank(arguments["query"], among, arguments["limit"])
    ]
