"""Real MCP servers behind the gateway, and the official client in front of it."""

import subprocess
import sys

import pytest
from mcp import Client

from tests.support.gateway import ALLOW_ALL, tool, unused_port
from tests.support.mcp_server import http_server
from tests.support.needs import program
from tests.support.waiting import until


async def test_the_git_server_works_through_the_gateway_in_both_revisions(start, tmp_path):
    repo = tmp_path / "repo"
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    subprocess.run([*git, "init", "-q", repo], check=True)
    subprocess.run([*git, "-C", repo, "commit", "-q", "--allow-empty", "-m", "The first commit"], check=True)
    gateway = await start(
        {"name": "git_log", "when_not_to_use": "For uncommitted work."},
        upstreams={"git": {"mcp": {"command": [program("mcp-server-git"), "--repository", str(repo)]}, "prefix": ""}},
        rules=[ALLOW_ALL, {"id": "no-commits", "decision": "deny", "tools": ["git_commit"]}],
    )
    await until(gateway.tool_names)
    for mode, revision in (("auto", "2026-07-28"), ("legacy", "2025-11-25")):
        async with gateway.mcp(mode=mode) as client:
            assert client.protocol_version == revision
            tools = {entry.name: entry for entry in (await client.list_tools()).tools}
            assert "git_commit" not in tools
            assert "When not to use: For uncommitted work." in tools["git_log"].description
            assert "The first commit" in (await client.call_tool("git_log", {"repo_path": str(repo)})).content[0].text
            assert (await client.call_tool("git_commit", {"repo_path": str(repo), "message": "No"})).is_error
    records = [(record["tool"], record["outcome"]) for record in gateway.audit()]
    assert records == [("git_log", "success"), ("git_commit", "denied")] * 2


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_mixed_result_is_the_same_as_from_a_direct_call(start, mode):
    async with http_server(False) as server:
        gateway = await start(upstreams={"fx": {"mcp": {"url": server.url}}})
        async with Client(server.url) as direct, gateway.mcp(mode=mode) as governed:
            expected, got = await direct.call_tool("mixed"), await governed.call_tool("fx_mixed")
        assert (got.content, got.structured_content) == (expected.content, expected.structured_content)
        own = [
            {k: v for k, v in r.meta.items() if "callgate" not in k and "serverInfo" not in k} for r in (got, expected)
        ]
        assert own[0] == own[1] != {}
        assert (await gateway.call("fx_mixed"))["result"] == expected.structured_content
        await gateway.stop()


async def test_is_error_keeps_its_words_and_never_opens_the_circuit(start):
    async with http_server(False) as server:
        gateway = await start(upstreams={"fx": {"mcp": {"url": server.url}, "loop": False}})
        async with Client(server.url) as direct, gateway.mcp() as governed:
            words = (await direct.call_tool("fail")).content[0].text
            await governed.list_tools()
            for _ in range(10):
                result = await governed.call_tool("fx_fail")
                assert (result.is_error, result.meta["dev.callgate/error"]["code"]) == (True, "tool_error")
                assert words in result.content[0].text
        await gateway.stop()


async def test_good_tools_work_beside_a_silent_upstream_and_a_late_one_joins(start):
    port = unused_port()
    upstreams = {
        "silent": {"mcp": {"command": [sys.executable, "-c", "import sys; sys.stdin.read()"]}},
        "late": {"mcp": {"url": f"http://127.0.0.1:{port}/mcp"}},
    }
    gateway = await start(tool("good"), upstreams=upstreams)

    async def states():
        return (await gateway.http.get("/readyz")).json()["upstreams"]

    assert await gateway.outcome("good") == "success"
    await gateway.until_status(lambda status: status["upstreams"]["late"]["state"] == "down")
    assert await states() == {"silent": "connecting", "late": "down"}
    async with http_server(False, port):
        await gateway.until_listed("late_echo")
        assert await gateway.outcome("late_echo") == "success"
        await gateway.stop()
