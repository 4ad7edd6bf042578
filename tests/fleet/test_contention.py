"""A healthy Redis refuses nothing, however calls race and however little processor time a replica gets."""

import asyncio
import time
from collections import Counter
from contextlib import AsyncExitStack

import pytest

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.protocol import Spend
from callgate_gateway.store.redis.store import RedisStore


@pytest.fixture
async def open_store(own_redis, tmp_path):
    async def open_store():
        store = await RedisStore.open(StoreSettings(url=own_redis.url), tmp_path, Clock())
        stack.push_async_callback(store.close)
        assert await store.problem() is None
        return store

    async with AsyncExitStack() as stack:
        yield open_store


def increment(txn):
    count = int(txn.get("count") or 0) + 1
    txn.put("count", b"%d" % count, 60)
    return count


def before_each_script(store, step):
    run_script = store._run_script

    async def delayed(*arguments):
        await step()
        return await run_script(*arguments)

    store._run_script = delayed


@pytest.mark.parametrize("budget", [25, 600])
async def test_racing_writes_are_each_applied_once_and_rerun_only_a_few_times(open_store, budget):
    stores, runs = [await open_store() for _ in range(3)], []

    def pay(txn):
        runs.append(txn)
        txn.spends["budget"] = Spend("budget", 0, 1, time.time() + 60, most=budget)
        return increment(txn), txn

    answers = await asyncio.gather(*(stores[n % 3].transact("alice", pay) for n in range(600)))
    assert sorted(count for count, txn in answers if not txn.overspent) == list(range(1, budget + 1))
    assert len(runs) < 600 * 10


async def test_a_replica_that_stalls_for_longer_than_the_timeout_still_reads_its_reply(open_store):
    store = await open_store()
    stalls = [0.9]

    async def stall():
        if stalls:
            asyncio.get_running_loop().call_soon(time.sleep, stalls.pop())

    before_each_script(store, stall)
    assert await store.transact("alice", increment) == 1


async def test_a_slow_replica_gets_its_turn_among_busy_ones(open_store):
    slow, *busy = [await open_store() for _ in range(3)]
    trips = []

    async def lag():
        trips.append(None)
        await asyncio.sleep(0.15)

    async def keep_writing(store):
        while not writing.done() and len(trips) < 10:
            await store.transact("alice", increment)

    before_each_script(slow, lag)
    writing = asyncio.create_task(slow.transact("alice", increment))
    await asyncio.gather(*map(keep_writing, busy))
    assert len(trips) < 10
    assert await writing > 1


async def test_waiting_for_a_connection_is_not_a_timeout(open_store):
    store = await open_store()
    before_each_script(store, lambda: asyncio.sleep(0.1))
    answers = await asyncio.gather(*(store.transact(f"agent-{n}", increment) for n in range(400)))
    assert Counter(answers) == {1: 400}


async def test_a_frozen_redis_refuses_all_that_wait_and_applies_none_when_it_thaws(open_store, own_redis):
    store = await open_store()
    own_redis.freeze()
    calls = (store.transact(f"agent-{n % 40}", increment) for n in range(600))
    answers = await asyncio.gather(*calls, return_exceptions=True)
    own_redis.thaw()
    assert {type(answer) for answer in answers} == {Unavailable}
    for n in range(40):
        assert await store.transact(f"agent-{n}", increment) == 1
