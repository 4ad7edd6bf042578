import json
import subprocess
import tomllib

import pytest

from callgate_gateway.cli.client_settings import CLIENTS
from tests.support.gateway import KEYS, tool, write_deployment


@pytest.mark.parametrize("client", CLIENTS)
async def test_it_prints_only_settings_and_no_key_and_writes_nothing(callgate, tmp_path, monkeypatch, client):
    write_deployment(tmp_path, listen="0.0.0.0:9123")
    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
    monkeypatch.setenv("HOME", str(tmp_path))
    before = set(tmp_path.rglob("*"))

    ran = await callgate("connect", client)

    assert (tomllib.loads if client == "codex" else json.loads)(ran.out)
    assert "http://127.0.0.1:9123" in ran.out and KEYS["alice"] not in ran.out + ran.err
    assert " run" in ran.err
    assert set(tmp_path.rglob("*")) == before


async def test_the_url_loses_its_password_and_has_one_mcp(callgate, monkeypatch):
    monkeypatch.setenv("CALLGATE_URL", "https://me:secret@gate.example/team/mcp/")
    assert (await callgate("connect", "cursor")).json["mcpServers"]["callgate"][
        "url"
    ] == "https://gate.example/team/mcp"


async def test_bad_input_is_named(callgate, tmp_path):
    assert (await callgate("connect", "emacs")).failed_with("choose one of claude-code, ")
    assert (await callgate("connect", "codex")).failed_with("set CALLGATE_URL")
    write_deployment(tmp_path, listen="127.0.0.1:0")
    assert (await callgate("connect", "codex")).failed_with("picks its port")
    assert (await callgate("stdio", "--follow", "codex", "--run", "a")).failed_with("takes no --run")


def test_a_hook_that_cannot_start_stops_the_call(tmp_path):
    settings = json.loads(CLIENTS["claude-code"]({"CALLGATE_URL": "http://gate"}, f"{tmp_path}/it's gone; true").text)
    command = settings["hooks"]["PreToolUse"][0]["hooks"][0]["command"]
    assert subprocess.run(["sh", "-c", command], capture_output=True).returncode == 2


@pytest.mark.parametrize(
    ("turn", "run_id"),
    [
        ({"session_id": "first", "thread_id": "sub", "parent_thread_id": "first"}, "first"),
        ({"session_id": "fork", "thread_id": "fork", "forked_from_thread_id": "first"}, "first"),
    ],
)
async def test_over_http_a_codex_subagent_or_fork_is_in_its_parents_run(start, turn, run_id):
    gateway = await start(tool("look"))
    async with gateway.mcp() as client:
        await client.call_tool("look", meta={"x-codex-turn-metadata": turn})
    assert gateway.audit()[0]["run_id"] == run_id
