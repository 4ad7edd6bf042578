"""The official TypeScript clients in front of the gateway, and the official filesystem server behind it."""

import json
from pathlib import Path

from tests.support.gateway import ALLOW_ALL, KEYS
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
