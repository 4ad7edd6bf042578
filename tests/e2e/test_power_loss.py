"""What is left when the machine loses power: only what was synced.

The gateway runs on a simulated disk, which is copied as each write reaches its upstream. A second gateway is then
started on each copy.
"""

from contextlib import asynccontextmanager
from itertools import cycle, repeat

import pytest

from callgate_gateway.core.clock import Clock
from tests.support.commands import process
from tests.support.disk import build_library, simulated_disk
from tests.support.gateway import Running, tool, write_deployment
from tests.support.server_process import server_process
from tests.support.waiting import until

TOOLS = [tool("pay", "POST", effect="irreversible"), tool("save", "POST"), tool("look", loop=False)]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("disk"))


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def config(tmp_path, api, settings):
    return write_deployment(tmp_path, tools=TOOLS, upstreams={"api": {"url": api.url}}, **settings)


@pytest.fixture
async def disk(config, library):
    async with simulated_disk(config.parent, library) as disk:
        yield disk


@pytest.fixture
async def gateway(config, disk):
    async with server_process(config, env=disk.env) as gateway:
        yield gateway


@pytest.fixture
def writes(api, disk):
    """The tool and arguments of each write that was sent, with the disk as it was when that arrived."""
    arrived = []

    def note(received):
        arrived.append((received.target[1:], received.json, disk.image()))
        return {"done": True}

    api.always("/pay", note)
    api.always("/save", note)
    return arrived


@asynccontextmanager
async def after_power_loss(gateway, disk, image):
    await gateway.kill()
    disk.restore(image)
    restarted = await Running(gateway.config, Clock()).start()
    try:
        yield restarted
    finally:
        await restarted.stop()


async def write(gateway, name, number):
    return await gateway.outcome(name, {"n": number}, run="r", key=str(number) if name == "save" else None)


async def assert_none_is_forgotten(gateway, disk, writes):
    sent = list(writes)
    for count, (_, _, image) in enumerate(sent, 1):
        async with after_power_loss(gateway, disk, image) as restarted:
            for name, arguments, _ in sent[:count]:
                calls = (await restarted.admin("GET", "/calls", params={"tool": name})).json()["calls"]
                assert arguments in [call["arguments"] for call in calls], "its intent was lost"
                await write(restarted, name, arguments["n"])
                assert len(writes) == len(sent), "its mark was lost, so it was sent again"


async def test_a_write_is_not_sent_until_its_intent_and_its_mark_are_on_disk(gateway, disk, writes):
    # Each of a call's syncs is in turn the slow one, so that one that is begun but not awaited is caught.
    for number, (name, slow) in enumerate([("pay", 0), ("pay", 1), ("save", 0), ("save", 1)]):
        disk.delays = cycle([0, 0.1] if slow else [0.1, 0])
        assert await write(gateway, name, number) == "success"
    disk.delays = repeat(0)
    await assert_none_is_forgotten(gateway, disk, writes)


async def test_a_halt_is_on_disk_once_it_is_acknowledged(gateway, disk):
    (await gateway.admin("POST", "/halts", {"scope": "all"})).raise_for_status()
    async with after_power_loss(gateway, disk, disk.image()) as restarted:
        assert await restarted.outcome("look") == "halted"


async def test_nothing_is_lost_as_a_write_ahead_log_starts_again(gateway, disk, writes):
    def each_has_started_again():
        logs = [gateway.folder / ".callgate" / f"{name}.db-wal" for name in ("audit", "state")]
        return all(int.from_bytes(log.read_bytes()[12:16]) for log in logs)

    for number in range(10):
        last_round = each_has_started_again()
        assert await write(gateway, "pay", number) == "success"
        if last_round:
            break
        for step in range(200):
            await gateway.call("look", run=f"r-{number}-{step}")  # A run's first success is committed.
    assert last_round
    await assert_none_is_forgotten(gateway, disk, writes)
    with process("audit", "verify", "-c", gateway.config) as verifying:
        assert verifying.wait() == 0


@pytest.mark.parametrize("broken", ["audit", "state"])
async def test_a_failed_sync_refuses_its_write_and_loses_no_later_one(gateway, disk, writes, broken):
    async def readiness():
        return (await gateway.http.get("/readyz")).status_code

    async def is_ready():
        return await readiness() == 200

    disk.failing = lambda path: path.name.startswith(broken)
    error = await gateway.error("pay", {"n": 0}, run="r")
    assert (error["code"], error["executed"], writes) == ("gateway_unavailable", "no", [])
    assert (await gateway.outcome("look"), await readiness()) == ("success", 503)

    disk.failing = lambda path: False
    await until(is_ready)
    assert await write(gateway, "pay", 0) == "success"  # The refusal left no mark.
    await assert_none_is_forgotten(gateway, disk, writes)


async def test_a_failed_sync_loses_no_write_of_the_next_process(gateway, disk, writes):
    disk.failing = lambda path: True
    assert await write(gateway, "pay", 0) == "gateway_unavailable"
    await gateway.stop()
    disk.failing = lambda path: False
    await gateway.start()
    assert await write(gateway, "pay", 1) == "success"
    await assert_none_is_forgotten(gateway, disk, writes)


class TestWithAFleetsLog:
    @pytest.fixture
    def settings(self, postgres):
        return {"audit": {"database": postgres.url(postgres.new_database())}}

    async def test_a_record_is_on_disk_before_it_is_shipped(self, gateway, disk):
        """Or the replica would write another in its place, and the two chains would differ."""

        async def shipped():
            return (await gateway.admin("GET", "/calls", params={"outcome": "success"})).json()["calls"]

        await gateway.call("look")
        await until(shipped)
        async with after_power_loss(gateway, disk, disk.image()) as restarted:
            assert [record["outcome"] for record in restarted.audit()] == ["success"]
