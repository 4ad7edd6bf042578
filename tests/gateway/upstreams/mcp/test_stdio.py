import asyncio
import logging
import sys

import pytest

from callgate_gateway.upstreams.delivery import Attempt, Fault
from tests.support.mcp_client import call, http, running, stdio
from tests.support.mcp_server import http_server, stdio_command
from tests.support.processes import is_running
from tests.support.waiting import until

# A legacy server that ignores the probe, prints a banner, pings, and puts each id last as the TypeScript SDK does.
HANDWRITTEN_SERVER = """
import json, sys
print("Starting up", flush=True)
for line in sys.stdin:
    message = json.loads(line)
    method, params = message.get("method"), message.get("params", {})
    if method == "initialize":
        result = {"protocolVersion": "2025-03-26", "capabilities": {}, "serverInfo": {"name": "n", "version": "1"}}
    elif method == "tools/list":
        result = {"tools": []}
    elif method == "tools/call":
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], "method": "ping"}), flush=True)
        pong = json.loads(sys.stdin.readline())["result"]
        value = {"huge": "x" * 17_000_000, "broken": "?", "pong": pong}[params["name"]]
        result = {"content": [], "structuredContent": {"value": value, "id": 0}}
    else:
        continue
    print(json.dumps({"result": result, "jsonrpc": "2.0", "id": message["id"]}).replace('"?"', "?"), flush=True)
"""


@pytest.fixture(autouse=True)
async def short_grace(timers):
    timers.hurry(1, to=0.1)


async def test_a_server_that_exits_in_mid_call_is_restarted_and_no_process_is_left():
    async with running(stdio(stdio_command())) as upstream:
        orphan = (await call(upstream, "spawn_stubborn"))["pid"]
        assert is_running(orphan)
        attempt = Attempt({})
        assert ((await upstream.send("exit", attempt)).fault, attempt.sent) == (Fault.DROPPED, True)
        await until(lambda: upstream.problem == "The server exited with status 3.")
        record = await call(upstream, "record")
        assert record["calls"] == []
        assert not is_running(orphan)
        grandchild = (await call(upstream, "spawn_stubborn"))["pid"]
    assert not is_running(record["pid"])
    assert not is_running(grandchild)
    assert (await upstream.send("echo", Attempt({}))).fault is Fault.UNREACHABLE


async def test_a_child_gets_only_its_own_environment_and_its_errors_are_logged(monkeypatch, caplog):
    monkeypatch.setenv("GATEWAY_SECRET", "ours")
    caplog.set_level(logging.INFO, "callgate.upstream")
    async with running(stdio(stdio_command(), TOKEN="theirs"), wait=False) as upstream:
        assert upstream.state == "connecting"
        environment = await call(upstream, "environment")
        assert (environment["TOKEN"], "GATEWAY_SECRET" in environment) == ("theirs", False)
        await call(upstream, "log", text="one\x1b[2J\n" + "x" * 100_000 + "\ntwo")
        await until(lambda: "fixture: two" in caplog.messages)
    assert caplog.messages == ["fixture: one [2J", "fixture: (a line of more than 8192 bytes)", "fixture: two"]


async def test_a_modern_server_that_starts_after_the_probe_gave_up_still_joins(timers):
    timers.hurry(5)
    async with running(stdio(stdio_command())) as upstream:
        assert upstream.state == "up"
        assert (await call(upstream, "record"))["version"] == "2026-07-28"


async def test_a_silent_server_blocks_no_other_and_is_tried_again(timers, tmp_path):
    (pids := tmp_path / "pids").touch()
    async with http_server() as server, running(http(server.url)) as good:
        timers.hurry(120, to=0.2)
        async with running(stdio(["sh", "-c", 'echo $$ >> "$0"; exec sleep 60', str(pids)]), wait=False) as silent:
            attempt = Attempt({})
            waiting = asyncio.create_task(silent.send("echo", attempt))
            assert await call(good, "echo", a=1) == {"a": 1}
            assert ((await waiting).fault, attempt.sent) == (Fault.UNREACHABLE, False)
            assert (silent.state, silent.problem) == (
                "down",
                "The server did not start within 2m (mcp.startup_timeout).",
            )
            await until(lambda: len(pids.read_text().split()) > 1)
    assert not any(is_running(pid) for pid in pids.read_text().split())


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["./no-such-program"], "The command could not be started: its program is not on the PATH, nor at that path."),
        (["a\0b"], "The command could not be started: it or its environment is malformed."),
        (["sh", "-c", "exit 7"], "The server exited with status 7."),
    ],
)
async def test_a_command_that_does_not_serve_says_why(command, problem):
    async with running(stdio(command)) as upstream:
        attempt = Attempt({})
        assert ((await upstream.send("echo", attempt)).fault, attempt.sent) == (Fault.UNREACHABLE, False)
        assert (upstream.state, upstream.problem, upstream.tools) == ("down", problem, None)


async def test_an_unreadable_answer_fails_its_own_call_wherever_its_id_is(timers):
    timers.hurry(5, to=0.05)
    async with running(stdio([sys.executable, "-Sc", HANDWRITTEN_SERVER])) as upstream:
        assert (await upstream.send("huge", Attempt({}))).fault is Fault.TOO_LARGE
        assert (await upstream.send("broken", Attempt({}))).fault is Fault.GARBLED
        assert (await call(upstream, "pong"))["value"] == {}
