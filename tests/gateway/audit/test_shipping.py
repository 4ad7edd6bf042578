"""The fleet's audit log, in a real PostgreSQL."""

import asyncio
import json
import shutil
import time
from contextlib import closing, suppress

import pytest

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.sources import database_class
from callgate_gateway.core.errors import CannotStart, Unavailable
from tests.support.gateway import KEYS, tool
from tests.support.postgres_server import PASSWORD
from tests.support.waiting import until

LOOK = tool("look", loop=False)


@pytest.fixture
def database(postgres):
    return postgres.new_database()


@pytest.fixture
def replica(start, postgres, database):
    return lambda: start(LOOK, audit={"database": postgres.url(database)})


@pytest.fixture
def shipped(postgres, database, tmp_path):
    def calls():
        with suppress(Unavailable), AuditReader(tmp_path, postgres.url(database)) as log:
            return [call for call in log.calls(Filter()) if call.outcome != "running"]
        return []

    return lambda count: until(lambda: len(calls()) == count)


async def test_every_reader_covers_the_whole_fleet(replica, shipped, callgate):
    first, second = await replica(), await replica()
    ids = [(await each.call("look", {"q": "Zoë\0%s?"}, run="r"))["call_id"] for each in (first, second, first)]
    await shipped(3)
    files = "-c", second.config

    exported = [json.loads(line) for line in (await callgate("audit", "export", *files)).out.splitlines()]
    assert [(call["call_id"], call["arguments"]) for call in exported] == [(each, {"q": "Zoë\0%s?"}) for each in ids]
    assert len((await callgate("audit", "list", "--local", "--json", *files)).json["calls"]) == 1
    verified = (await callgate("audit", "verify", "--json", *files)).json
    assert (verified["ok"], verified["records"], verified["head"].count(",")) == (True, 6, 1)
    page = (await second.admin("GET", "/calls?run=r&tool=look&outcome=success&limit=2")).json()
    assert [call["call_id"] for call in page["calls"]] == ids[:0:-1]
    trajectory = (await callgate("runs", "export", "r", *files)).out
    assert all(each in trajectory for each in ids)
    for command in (("runs", "list"), ("runs", "report"), ("policy", "replay"), ("policy", "learn")):
        ran = await callgate(*command, *files)
        assert ran.status == 0 and "3" in ran.out + ran.err, ran

    await second.http.post("/console/sign-in", data={"key": KEYS["auditor"]})
    for path in ("/", "/runs", "/calls?run=r", f"/calls/{ids[0]}", "/run?agent=alice&run=r"):
        page = await second.http.get(f"/console{path}")
        assert page.status_code == 200 and ("alice" in page.text or "look" in page.text), path


async def test_an_outage_delays_review_and_no_call(replica, shipped, postgres, callgate, caplog):
    gateway = await replica()
    await gateway.call("look")
    await shipped(1)
    postgres.stop()
    try:
        assert await gateway.outcome("look") == "success"
        await gateway.until_status(lambda status: status["audit_database"] != "shipping")
        readiness = await gateway.http.get("/readyz")
        assert readiness.status_code == 200 and "not shipping" in readiness.json()["audit_database"]
        assert (await gateway.admin("GET", "/calls")).json()["error"]["code"] == "gateway_unavailable"
        assert PASSWORD not in caplog.text
        assert (await callgate("audit", "list", "-c", gateway.config)).failed_with("database cannot be used")
        await gateway.stop()
    finally:
        await asyncio.to_thread(postgres.start)
    for records in (2, 0):
        assert (await callgate("audit", "ship", "--json", "-c", gateway.config)).json == {"records": records}
    await shipped(2)


@pytest.mark.parametrize(
    "damage", ["UPDATE callgate.records SET body = replace(body, 'alice', 'bob')", "DELETE FROM callgate.records"]
)
async def test_verify_finds_damage_in_the_database(replica, postgres, database, callgate, damage):
    gateway = await replica()
    await asyncio.gather(gateway.call("look"), gateway.call("look"))
    await gateway.stop()
    assert (await callgate("audit", "verify", "-c", gateway.config)).status == 0
    postgres.execute(database, f"{damage} WHERE seq = 2")
    assert (await callgate("audit", "verify", "-c", gateway.config)).status == 1


async def test_each_copy_is_pruned_by_itself_and_both_still_verify(replica, callgate, clock):
    clock.advance(time.time() - 3600 - clock.now())
    gateway = await replica()
    await gateway.call("look")
    await gateway.stop()
    files = "-c", gateway.config

    async def count(*where):
        assert (await callgate("audit", "verify", *where, *files)).status == 0
        return len((await callgate("audit", "list", "--json", *where, *files)).json["calls"])

    await callgate("audit", "prune", "--before", "30m", "--local", *files)
    assert (await count("--local"), await count()) == (0, 1)
    await gateway.start()
    await gateway.call("look")
    await gateway.stop()
    assert await count() == 2
    await callgate("audit", "prune", "--before", "30m", *files)
    assert (await count("--local"), await count()) == (1, 1)


async def test_a_copied_folder_is_reported_and_never_merged(replica, shipped, caplog):
    first, second = await replica(), await replica()
    await second.stop()
    await first.stop()
    shutil.rmtree(second.folder / ".callgate")
    shutil.copytree(first.folder / ".callgate", second.folder / ".callgate")
    await (await first.start()).call("look")
    await shipped(1)
    await (await second.start()).call("look")
    await until(lambda: "was copied or restored" in caplog.text)
    await shipped(1)


async def test_a_later_format_is_refused(replica, postgres, database, tmp_path):
    await (await replica()).stop()
    postgres.execute(database, "INSERT INTO callgate.format VALUES (99)")
    with pytest.raises(CannotStart, match="format 99"):
        AuditReader(tmp_path, postgres.url(database))


@pytest.mark.parametrize("login", ["user:a@canary", "user:a/canary", "user:1/a@canary"])
async def test_a_password_that_breaks_the_url_stops_the_start_unshown(start, login):
    with pytest.raises(CannotStart, match="%40 and %2F") as refused:
        await start(audit={"database": f"postgresql://{login}@127.0.0.1:1/callgate"})
    assert "canary" not in str(refused.value)


async def test_a_database_that_takes_no_writes_is_reported(replica, postgres, database, shipped, internals):
    gateway = await replica()
    await gateway.call("look")
    await shipped(1)
    internals.lower_limit("seconds behind in shipping", 1)
    with closing(database_class()(postgres.url(database))) as rival, rival.transaction():
        rival.query("LOCK TABLE writers")
        await gateway.until_status(lambda status: "behind" in status["audit_database"])
    await gateway.until_status(lambda status: status["audit_database"] == "shipping")
