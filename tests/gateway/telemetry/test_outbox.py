"""Webhooks outlive the process that was to send them."""

import asyncio

import pytest

from tests.support.gateway import ALLOW_ALL, tool, write_deployment
from tests.support.http_service import HANG
from tests.support.server_process import server_process
from tests.support.telemetry import SECRET, scrape
from tests.support.waiting import until

PATH = "/the-path-that-is-its-key"
REFUND = tool("refund", "POST")


@pytest.fixture(params=["embedded", "redis"])
def store(request):
    return request.getfixturevalue("redis_store") if request.param == "redis" else None


@pytest.fixture
def files(receiver):
    rules = [ALLOW_ALL, {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]}]
    return {"rules": rules, "webhooks": {"team": {"url": receiver.url + PATH, "secret": SECRET}}}


@pytest.fixture
def no_retry(clock):
    clock.sleep = lambda _: asyncio.Event().wait()


async def delivered(gateway):
    return (await scrape(gateway))("webhooks_total", receiver="team", result="delivered")


async def test_a_restart_sends_what_was_undelivered_and_nothing_else(start, files, store, receiver, no_retry):
    gateway = await start(REFUND, store=store, **files)
    receiver.next(PATH, 500)
    for amount in (1, 2):
        await gateway.call("refund", {"amount": amount})
    await until(lambda: delivered(gateway))
    await gateway.restart()
    await until(lambda: delivered(gateway), 5)
    await gateway.restart()
    await gateway.call("refund", {"amount": 3})
    await until(lambda: delivered(gateway))
    failed, _, again, _ = receiver.received
    assert (again.headers["webhook-id"], again.body) == (failed.headers["webhook-id"], failed.body)


async def test_a_killed_gateway_sends_it_when_it_is_back(tmp_path, api, files, store, receiver):
    config = write_deployment(tmp_path, tools=[REFUND], upstreams={"api": {"url": api.url}}, store=store, **files)
    receiver.next(PATH, HANG)
    async with server_process(config) as server:
        await server.call("refund", {"amount": 1})
        await until(lambda: receiver.received)
        queued = (await server.error("refund", {"amount": 2}))["approval_id"]
        await server.kill()
    stored = b"".join(path.read_bytes() for path in (tmp_path / ".callgate").iterdir())
    assert PATH.encode() not in stored and SECRET[6:].encode() not in stored
    async with server_process(config):
        await until(lambda: len(receiver.received) == 3, 5)
    assert receiver.received[2].json["data"]["id"] == queued
    receiver.release()


@pytest.mark.parametrize("sender", ["stops", "falls silent"])
async def test_one_other_replica_takes_over(start, files, redis_store, receiver, clock, no_retry, sender):
    *others, first = [await start(REFUND, store=redis_store, **files) for _ in range(3)]
    receiver.next(PATH, 500)
    await first.call("refund")

    async def total(gateways, result):
        return sum([(await scrape(each))("webhooks_total", receiver="team", result=result) for each in gateways])

    await until(lambda: total([first], "retried"))
    if sender == "stops":
        await first.stop()
    else:
        clock.advance(60)
    await until(lambda: total(others, "delivered"), 5)
    for each in (first, *reversed(others)):
        await each.stop()
    assert len(receiver.received) == 2


async def test_the_bound_holds_across_replicas(start, files, redis_store, receiver, no_retry):
    replicas = [await start(REFUND, store=redis_store, **files) for _ in range(2)]
    receiver.always(PATH, HANG)
    for amount in range(1002):
        await replicas[amount % 2].record_event("run_paused")
    for each in replicas:
        metric = await scrape(each)
        assert metric("webhooks_waiting", receiver="team") == 500
        assert metric("webhooks_total", receiver="team", result="dropped") == 1
    receiver.always(PATH, 500)
    receiver.release()


async def test_a_message_leaves_while_redis_is_away(start, files, own_redis, receiver):
    gateway = await start(REFUND, store=own_redis.url, **files)
    own_redis.kill()
    (gateway.folder / "tools/tools.json").write_text("[")
    assert (await until(lambda: receiver.received))[0].json["type"] == "reload_failed"
