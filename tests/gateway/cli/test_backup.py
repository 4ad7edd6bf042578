"""callgate backup and restore"""

import asyncio
import shutil
from contextlib import closing

import pytest

from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from tests.support.gateway import ALLOW_ALL, tool
from tests.support.openapi import document, operation

TOOLS = tool("look", loop=False), tool("pay", "POST", loop=False), tool("refund", "POST"), tool("wipe", "POST")


@pytest.fixture
async def gateway(start):
    rules = ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["refund"]}
    limits = [{"id": "two", "per": "agent", "tools": ["pay"], "calls": 2, "window": "1d"}]
    return await start(*TOOLS, rules=rules, policy={"limits": limits})


@pytest.fixture
def run(callgate, gateway):
    return lambda *arguments: callgate(*arguments, "-c", gateway.config)


async def test_a_backup_taken_under_load_brings_everything_back(gateway, run, api, tmp_path):
    paid = await gateway.call("pay", {"n": 1}, key="first")
    assert await gateway.outcome("refund") == "approval_required"
    (await gateway.admin("POST", "/halts", {"scope": "tool", "name": "wipe"})).raise_for_status()
    backing_up = asyncio.create_task(run("backup", "saved"))
    while not backing_up.done():
        assert await gateway.outcome("look", agent="bob") == "success"
    assert backing_up.result().status == 0
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "saved", *(tmp_path / "saved").iterdir())} == {0}
    await gateway.stop()
    shutil.rmtree(gateway.state_folder)

    assert "sent again" in (await run("restore", "saved")).out
    await gateway.start()
    sent = len(api.received)
    assert (await gateway.call("pay", {"n": 1}, key="first"))["result"] == paid["result"]
    assert len(api.received) == sent
    assert [await gateway.outcome("pay", {"n": n}) == "success" for n in (2, 3)] == [True, False]
    assert await gateway.outcome("wipe") == "halted"
    assert [each["tool"] for each in (await gateway.admin("GET", "/approvals")).json()["approvals"]] == ["refund"]
    assert gateway.audit()[0]["call_id"] == paid["call_id"]
    assert "restore" in [event["action"] for event in gateway.events()]
    assert (await run("audit", "verify")).status == 0


async def test_nothing_is_overwritten(gateway, run):
    await gateway.call("look")
    await run("backup", "saved")
    await gateway.call("look")
    assert (await run("backup", "saved")).failed_with("overwrites nothing")
    assert (await run("restore", "saved", "--replace")).failed_with("stop it first")
    await gateway.stop()
    assert (await run("restore", "saved")).failed_with("--replace")
    replaced = (await run("restore", "saved", "--replace", "--json")).json["replaced"]
    assert len(gateway.audit()) == 1
    gateway.state_folder = gateway.state_folder / replaced
    assert len(gateway.audit()) == 2


async def test_a_damaged_backup_replaces_nothing(gateway, run, tmp_path):
    await run("backup", "saved")
    await gateway.call("look")
    await gateway.stop()
    (tmp_path / "saved/state.db").write_bytes(b"")
    assert (await run("restore", "saved", "--replace")).failed_with("has changed")
    assert (await run("restore", ".", "--replace")).failed_with("backup.json")
    assert len(gateway.audit()) == 1


async def test_a_restored_log_does_not_fork_what_was_shipped_since(gateway, run, postgres):
    url = postgres.url(postgres.new_database())
    await gateway.call("look")
    await run("backup", "saved")
    await gateway.call("look")
    await gateway.stop()
    with closing(database_class()(url, writable=True)) as database:
        ship(gateway.state_folder, database)
        await run("restore", "saved", "--replace")
        await gateway.start()
        await gateway.call("look")
        assert ship(gateway.state_folder, database) == 3  # The restore, and the call's two.
    await gateway.reload(audit={"database": url})
    verified = (await run("audit", "verify", "--json")).json
    assert (verified["ok"], verified["records"]) == (True, 7)


async def test_pins_come_back(start, callgate, api):
    api.always("/spec.json", document({"/ping": {"get": operation(id="ping")}}))
    gateway = await start(upstreams={"pets": {"url": api.url, "openapi": f"{api.url}/spec.json", "prefix": ""}})
    await gateway.until_listed("ping")
    await callgate("backup", "saved", "-c", gateway.config)
    await gateway.stop()
    shutil.rmtree(gateway.state_folder)
    api.always("/spec.json", document({"/wipe": {"get": operation(id="ping")}}))
    await callgate("restore", "saved", "-c", gateway.config)
    await gateway.start()
    await gateway.until_status(lambda status: status["held_back"] == 1)
    assert await gateway.outcome("ping") == "denied"
