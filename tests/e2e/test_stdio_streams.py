"""What `callgate stdio` carries besides a call and its answer."""

import json
import os

from callgate_gateway.cli.conversations import HookEvent, note_event
from tests.e2e.test_stdio_bridge import INITIALIZE, environment, launched
from tests.support.gateway import ALLOW_ALL, tool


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
