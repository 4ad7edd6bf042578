"""The official TypeScript clients in front of the gateway, and the official filesystem server behind it."""

import json
from pathlib import Path

from tests.support.gateway import ALLOW_ALL, KEYS
from tests.support.needs import program
from tests.support.odd_tools import ODD, REPAIRED, SOUND, large_upstream, odd_upstream, split_notes
from tests.support.waiting import until


async def test_both_typescript_clients_use_the_filesystem_server_through_the_gateway(node, start, tmp_path):
    folder = tmp_path / "files"
    folder.mkdir()
    gateway = await start(
        upstreams={"fs": {"mcp": {"command": [*node.command("mcp-server-filesystem"), str(folder)]}}},
        rules=[ALLOW_ALL, {"id": "no-moves", "decision": "deny", "tools": ["fs_move_file"]}],
    )
    await until(gateway.tool_names)
    env = {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"], "FOLDER": str(folder)}
    status, output = await node.run(node.path, Path(__file__).with_name("client.js"), **env)
    assert status == 0, output
    clients = json.loads(output)
    assert [seen["revision"] for seen in clients.values()] == ["2025-11-25", "2026-07-28"]
    for name, seen in clients.items():
        assert "fs_read_text_file" in seen["tools"] and "fs_move_file" not in seen["tools"]
        words = f"From the {name} client"
        assert (folder / f"{name}.txt").read_text() == seen["read"]["structuredContent"]["content"] == words
        for step, said in (("invalid", "/path: Required"), ("missing", "ENOENT"), ("denied", "denied")):
            assert seen[step]["isError"] and said in seen[step]["content"][0]["text"]
        outcomes = [record["outcome"] for record in gateway.audit(run_id=name)]
        assert outcomes == ["success", "success", "invalid_arguments", "tool_error", "denied"]


async def every_tool(node, gateway, **env):
    env |= {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"]}
    status, output = await node.run(node.path, Path(__file__).with_name("every_tool.js"), **env)
    assert status == 0, output
    clients = json.loads(output)
    return clients["first"], clients["second"]


async def test_both_list_odd_tools_and_accept_their_results_with_notes(node, start, api):
    gateway = await start(upstreams=odd_upstream(api))
    own = {name: {"n": 1} for name in ODD} | {name: result for name, (_, result, _) in SOUND.items()}
    for seen in await every_tool(node, gateway, CALLS=json.dumps([[name, REPAIRED] for name in own])):
        assert set(seen["tools"]) >= own.keys()
        for name, result in own.items():
            assert "limit" in split_notes(seen["results"][name], result)


async def test_both_get_a_list_through_the_bridge_that_is_larger_than_their_buffer(node, start, api):
    gateway = await start(upstreams=large_upstream(api, 120, characters=100_000))
    for seen in await every_tool(node, gateway, BRIDGE=program("callgate")):
        assert sorted(seen["tools"]) == sorted(f"tool_{n}" for n in range(120))
