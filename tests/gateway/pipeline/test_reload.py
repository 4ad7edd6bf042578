import asyncio
import os

import pytest

from callgate_gateway.config.deployment import load_deployment
from tests.support.gateway import ALLOW_ALL, KEYS, Running, tool, write_deployment
from tests.support.http_service import HANG, http_service
from tests.support.waiting import until

DENY_READ = {"id": "no", "decision": "deny", "tools": ["read"]}


@pytest.fixture
async def gateway(start):
    return await start(tool("read", loop=False))


def write(folder, api, **changes):
    write_deployment(folder, **{"tools": [tool("read", loop=False)], "upstreams": {"api": {"url": api.url}}, **changes})


async def test_edits_to_tools_and_keys_apply_with_no_call_dropped(gateway, api):
    outcomes = set()

    async def new_tool_works():
        outcomes.add(await gateway.outcome("read"))
        return await gateway.outcome("added", agent="carol-key") == "success"

    agents = {"alice": {"key": KEYS["alice"]}, "carol": {"key": "carol-key"}}
    write(gateway.folder, api, tools=[tool("read", loop=False), tool("added")], agents=agents)
    await until(new_tool_works)
    assert outcomes == {"success"}
    assert await gateway.outcome("read", agent="bob") == "unauthenticated"
    versions = [record["version"] for record in gateway.audit(outcome="success")]
    assert gateway.events()[0]["detail"].items() >= {"version": versions[-1], "replaces": versions[0]}.items()


async def test_a_config_map_swap_is_seen(tmp_path, api, clock):
    write(tmp_path / "..v1", api)
    write(tmp_path / "..v2", api, rules=[ALLOW_ALL, DENY_READ])
    (tmp_path / "..data").symlink_to("..v1")
    for name in ("callgate.yaml", "tools", "policies"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    gateway = await Running(tmp_path / "callgate.yaml", clock).start()

    async def denied():
        return await gateway.outcome("read") == "denied"

    try:
        assert not await denied()
        (tmp_path / "..next").symlink_to("..v2")
        os.replace(tmp_path / "..next", tmp_path / "..data")
        assert await until(denied)
    finally:
        await gateway.stop()


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        ({"rules": [{**DENY_READ, "tols": []}]}, "unknown key"),
        ({"tools": [{**tool("read"), "upstream": "gone"}]}, "no upstream is named"),
        ({"listen": "127.0.0.1:1"}, "needs a restart"),
    ],
)
async def test_a_broken_edit_leaves_the_last_good_version_serving_and_says_so(gateway, api, caplog, broken, cause):
    write(gateway.folder, api, **broken)
    await gateway.reload()
    assert await gateway.outcome("read") == "success"
    assert "NOT in force" in caplog.text
    assert cause in (await gateway.admin("GET", "/status")).json()["rejected_edit"][0]
    assert (await gateway.http.get("/readyz")).json()["files"].startswith("rejected")
    assert gateway.events()[0]["action"] == "reload_failed"
    write(gateway.folder, api)
    await gateway.reload()
    assert (await gateway.admin("GET", "/status")).json()["rejected_edit"] == []


async def test_a_call_in_flight_finishes_on_an_upstream_that_was_replaced(gateway, api):
    api.next("/read", HANG)
    in_flight = asyncio.create_task(gateway.outcome("read"))
    await until(lambda: api.received)
    async with http_service() as moved:
        write(gateway.folder, moved)
        await gateway.reload()
        await gateway.call("read")
        assert len(moved.received) == 1
    api.release()
    assert await in_flight == "success"


async def test_files_are_read_again_only_once_they_have_changed(start, timers, monkeypatch):
    polls = timers.hurry(0.3)
    monkeypatch.setenv("CAROLS_KEY", "key-of-carol-0123456789")
    gateway = await start(agents={"carol": {"key": "${CAROLS_KEY}"}})
    monkeypatch.delenv("CAROLS_KEY")  # Now the files would be rejected.
    enough = polls.count + 4
    await until(lambda: polls.count >= enough)
    assert (await gateway.status())["rejected_edit"] == []
    assert "CAROLS_KEY" in await gateway.reload()


async def test_an_edit_made_while_the_gateway_starts_is_seen(tmp_path, api, clock):
    write(tmp_path, api)
    deployment = load_deployment(tmp_path / "callgate.yaml")
    write(tmp_path, api, rules=[ALLOW_ALL, DENY_READ])
    gateway = Running(deployment.path, clock)
    try:
        await gateway.start(deployment)
        await gateway.until_status(lambda status: status["version"] != deployment.version)
    finally:
        await gateway.stop()
