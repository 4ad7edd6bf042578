"""`callgate stdio` as a real process, between real clients and a real gateway."""

import asyncio
import json
import os
import subprocess
import sys
from contextlib import asynccontextmanager

import mcp_types as types
import pytest
from mcp import Client, StdioServerParameters

from tests.support.gateway import KEYS, unused_port
from tests.support.mcp_server import http_server
from tests.support.mcp_wire import initialize_params, modern_message
from tests.support.needs import ROOT
from tests.support.odd_tools import large_upstream
from tests.support.waiting import until

COMMAND = ["-m", "callgate_gateway.cli", "stdio"]
INITIALIZE = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": initialize_params()}


@pytest.fixture
async def server():
    async with http_server() as fixture:
        yield fixture


@pytest.fixture
async def gateway(server, start):
    return await start(upstreams={"fx": {"mcp": {"url": server.url}, "prefix": ""}})


def environment(url, key=KEYS["alice"]):
    return {"CALLGATE_URL": url, "CALLGATE_KEY": key}


@asynccontextmanager
async def launched(env, *lines, options=()):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        sys.executable, *COMMAND, *options, env=os.environ | env, cwd=ROOT, **pipes
    )
    try:
        process.stdin.write(b"".join((ln if type(ln) is bytes else json.dumps(ln).encode()) + b"\n" for ln in lines))
        yield process
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def give_name(context, params):
    return types.ElicitResult(action="accept", content={"name": "Ada"})


@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_a_client_of_either_version_has_every_feature_in_one_run(gateway, server, mode, revision):
    heard = []

    async def hear(progress, total, message):
        heard.append(progress)

    command = StdioServerParameters(command=sys.executable, args=COMMAND, env=environment(gateway.url), cwd=ROOT)
    async with Client(command, mode=mode, elicitation_callback=give_name) as client:
        assert client.protocol_version == revision
        hanging = asyncio.create_task(client.call_tool("hang"))
        await until(lambda: server.calls)
        assert (await client.call_tool("regional", {"region": "Åland"})).structured_content == {"region": "Åland"}
        await client.call_tool("progress", {"steps": 3}, progress_callback=hear)
        await until(lambda: heard == [1, 2, 3])
        assert (await client.call_tool("ask")).structured_content["answers"]["name"]["content"] == {"name": "Ada"}
        assert len((await client.call_tool("big", {"size": 2_000_000})).content[0].text) == 2_000_000
        assert server.cancelled == []
        hanging.cancel()
        await until(lambda: server.cancelled == ["hang"])
    (run_id,) = {record["run_id"] for record in gateway.audit()}
    assert run_id.startswith("stdio-")


async def test_bad_lines_get_errors_and_the_end_of_input_cancels_what_is_left(gateway, server):
    hang = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "hang"}}
    lines = [b"{not json", b"", {"id": None, "method": "ping"}, INITIALIZE, hang]
    async with launched(environment(gateway.url), *lines, options=["--run", "tâche 1"]) as process:
        await until(lambda: server.calls)
        process.stdin.close()
        output, errors = await process.communicate()
    answers = [json.loads(line) for line in output.splitlines()]
    assert [answer.get("error", {}).get("code") for answer in answers] == [-32700, -32600, None]
    assert (process.returncode, errors) == (0, b"")
    await until(lambda: server.cancelled == ["hang"])
    assert gateway.audit()[0]["run_id"] == "tâche 1"


@pytest.mark.parametrize("words", ["Cannot reach a gateway", "does not accept CALLGATE_KEY", "without /mcp"])
async def test_a_wrong_setting_is_named_to_the_client_and_on_standard_error(gateway, words):
    env = {
        "Cannot reach a gateway": environment(f"http://127.0.0.1:{unused_port()}"),
        "does not accept CALLGATE_KEY": environment(gateway.url, "a-wrong-key-0123456789"),
        "without /mcp": environment(f"{gateway.url}/mcp"),
    }[words]
    async with launched(env, modern_message("server/discover"), INITIALIZE) as process:
        answers = [json.loads(await process.stdout.readline()) for _ in range(2)]
        process.terminate()  # With its input still open.
        errors = (await process.stderr.read()).decode()
        assert await process.wait() == 0
    assert {answer["id"] for answer in answers if words in answer["error"]["message"]} == {0, 1}
    assert words in errors and env["CALLGATE_KEY"] not in errors


async def test_five_thousand_tools_come_on_one_page(start, api):
    gateway = await start(upstreams=large_upstream(api, 5000, characters=1000))
    command = StdioServerParameters(command=sys.executable, args=COMMAND, env=environment(gateway.url), cwd=ROOT)
    async with Client(command, mode="legacy") as client:
        assert len((await client.list_tools()).tools) == 5000
