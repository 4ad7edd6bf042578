"""The official TypeScript clients' tasks in front of the gateway, and the official server's task tool behind it."""

import asyncio
import json
from pathlib import Path

from tests.support.gateway import KEYS

TOOL = "simulate-research-query"


async def test_every_kind_of_client_completes_a_tool_that_requires_a_task(node, start):
    gateway = await start(upstreams={"all": {"mcp": {"command": node.command("mcp-server-everything")}, "prefix": ""}})
    await gateway.until_listed(TOOL)
    env = {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"], "TOOL": TOOL}

    (status, output), plain = await asyncio.gather(
        node.run(node.path, Path(__file__).with_name("tasks.js"), **env), gateway.call(TOOL, {"topic": "soup"})
    )

    assert status == 0, output
    assert plain["success"] and "Research Report: soup" in str(plain["result"])
    clients = json.loads(output)
    for name, seen in clients.items():
        assert f"Research Report: {name} python (snake)" in seen["result"]["content"][0]["text"]
        assert "input_required" in [state["status"] for state in seen["states"]]
        assert [record["outcome"] for record in gateway.audit(run_id=name)] == ["success"]
    assert [task["status"] for task in clients["first"]["listed"]] == ["completed"]
