"""What `callgate stdio` carries besides a call and its answer."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager, closing, suppress

import pytest
from mcp import Client, StdioServerParameters
from mcp.server.subscriptions import ResourceUpdated

from callgate_gateway.cli.conversations import HookEvent, note_event
from tests.e2e.test_stdio_bridge import COMMAND, INITIALIZE, environment, launched
from tests.support.gateway import ALLOW_ALL, tool
from tests.support.mcp_offerings import Offerings
from tests.support.mcp_server import http_server
from tests.support.needs import ROOT
from tests.support.waiting import until


@pytest.fixture
async def server():
    async with http_server(legacy=True, kind=Offerings) as fixture:
        yield fixture


@pytest.fixture
async def gateway(start, server):
    rules = [{**ALLOW_ALL, "resources": ["*"], "prompts": ["*"]}]
    return await start(upstreams={"fx": {"mcp": {"url": server.url}}}, rules=rules)


def request(number, method, **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


async def read(process):
    return json.loads(await process.stdout.readline())


async def ask(process, message):
    process.stdin.write(json.dumps(message).encode() + b"\n")
    return await read(process)


async def test_a_legacy_client_sends_a_batch_and_hears_of_a_changed_list(start):
    gateway = await start(tool("look"), tool("other"))
    initialize = {**INITIALIZE, "params": {**INITIALIZE["params"], "protocolVersion": "2025-03-26"}}
    initialized = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    async with launched(environment(gateway.url)) as process:
        await ask(process, initialize)
        answers = await ask(process, [initialized, request(1, "ping"), request(2, "tools/call", name="look")])
        assert [answer["id"] for answer in answers if "result" in answer] == [1, 2]

        gateway.write("policies/policy.json", {"rules": [{**ALLOW_ALL, "tools": ["look"]}]})
        await gateway.reload()
        assert (await read(process))["method"] == "notifications/tools/list_changed"


async def test_a_followed_client_is_refused_until_its_hook_names_the_conversation(start, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    gateway = await start(tool("look"))
    call = request(1, "tools/call", name="look")
    async with launched(environment(gateway.url), options=["--follow", "gemini"]) as process:
        await ask(process, INITIALIZE)
        assert (await ask(process, request(1, "tools/list")))["result"]["tools"]
        for refused in (call, request(1, "resources/read", uri="a://b"), request(1, "prompts/get", name="p")):
            assert "nothing was sent" in (await ask(process, refused))["error"]["message"]
        assert gateway.audit() == []

        for conversation in ("first", "second"):
            note_event(os.getpid(), HookEvent(conversation))
            await ask(process, call)
    assert sorted(record["run_id"] for record in gateway.audit()) == ["first", "second"]


async def test_a_modern_client_reads_and_gets_prompts(gateway):
    command = StdioServerParameters(command=sys.executable, args=COMMAND, env=environment(gateway.url), cwd=ROOT)
    async with Client(command) as client:  # The gateway refuses each of these unless its name is in a header too.
        assert client.protocol_version == "2026-07-28"
        assert json.loads((await client.read_resource("note://day/Å")).contents[0].text) == {"day": "Å"}
        assert "Ada" in (await client.get_prompt("fx_greet", {"who": "Ada"})).messages[0].content.text


async def test_a_legacy_clients_subscription_outlasts_a_broken_stream(gateway, server):
    updated = {"jsonrpc": "2.0", "method": "notifications/resources/updated", "params": {"uri": "note://a"}}
    async with relay(gateway.url) as (url, cut), launched(environment(url)) as process:
        await ask(process, INITIALIZE)
        assert "result" in await ask(process, request(1, "resources/subscribe", uri="note://a"))
        await until(lambda: server.subscribed)

        cut()
        missed = [await read(process) for _ in range(4)]
        assert missed[0] == updated
        assert [each["method"].split("/")[1] for each in missed[1:]] == ["tools", "resources", "prompts"]

        reading = asyncio.create_task(read(process))

        async def heard():  # The gateway's own stream from the server may not be open yet.
            await server.announce(ResourceUpdated(uri="note://a"))
            return reading.done()

        await until(heard)
        assert reading.result() == updated


@asynccontextmanager
async def relay(url):
    """Its own URL, and a function that cuts every connection through it."""
    writers = []

    async def pump(reader, writer):
        with suppress(OSError, RuntimeError), closing(writer):
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)

    async def join(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*url.removeprefix("http://").split(":"))
        writers.append(writer)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    with closing(await asyncio.start_server(join, "127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}", lambda: [each.close() for each in writers]


async def test_gemini_is_spared_its_own_argument_and_its_reading_of_a_list(start, api):
    api.always("/rows", [1, 2])
    gateway = await start(tool("rows"))
    info = {"name": "gemini-cli-mcp-client", "version": "1"}
    async with launched(environment(gateway.url)) as process:
        await ask(process, {**INITIALIZE, "params": {**INITIALIZE["params"], "clientInfo": info}})
        answer = await ask(process, request(1, "tools/call", name="rows", arguments={"wait_for_previous": True}))
    assert (json.loads(answer["result"]["content"][0]["text"]), answer["result"]["structuredContent"]) == ([1, 2], {})
    assert api.received[0].target == "/rows"
