"""The official clients answer the questions of server-everything, a legacy server, through the gateway."""

import json
from pathlib import Path

import mcp_types as types
import pytest

from tests.support.gateway import KEYS

CALLS = [("trigger-elicitation-request", {}), ("trigger-sampling-request", {"prompt": "Hi"}), ("get-roots-list", {})]


@pytest.fixture
async def gateway(node, start):
    gateway = await start(upstreams={"all": {"mcp": {"command": node.command("mcp-server-everything")}, "prefix": ""}})
    await gateway.until_listed("get-roots-list")
    return gateway


def check(gateway, name, results):
    for result, words in zip(results, (f"User of {name}", f"Model of {name}", f"folder-of-{name}"), strict=True):
        assert words in str(result)
    records = [(record["tool"], record["outcome"]) for record in gateway.audit(run_id=name)]
    assert records == [(tool, "success") for tool, _ in CALLS]


async def test_both_typescript_clients_answer(node, gateway):
    env = {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"], "CALLS": json.dumps(CALLS)}
    status, output = await node.run(node.path, Path(__file__).with_name("answering.js"), **env)
    assert status == 0, output
    for name in ("first", "second"):
        check(gateway, name, json.loads(output)[name])


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_python_client_answers(gateway, mode):
    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": f"User of {mode}"})

    async def sample(context, params):
        return types.CreateMessageResult(
            role="assistant", model="none", content=types.TextContent(text=f"Model of {mode}")
        )

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=f"file:///folder-of-{mode}")])

    callbacks = {"elicitation_callback": elicit, "sampling_callback": sample, "list_roots_callback": roots}
    async with gateway.mcp(mode=mode, headers={"X-Run-Id": mode}, **callbacks) as client:
        check(gateway, mode, [await client.call_tool(*call) for call in CALLS])


async def test_a_tool_that_fails_for_want_of_an_answer_says_what_is_needed(gateway):
    error = await gateway.error("trigger-sampling-request", {"prompt": "Hi"})
    assert (error["code"], error["executed"]) == ("tool_error", "yes")
    assert "needs an MCP client that supports sampling" in error["message"]
    assert "change the call" not in error["next_step"]
