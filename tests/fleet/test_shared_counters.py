"""A shared counter stays right whichever of Redis's replies is lost or late."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.opening import open_store
from callgate_gateway.store.protocol import Spend
from tests.support.waiting import until

RESERVATION, ADMISSION = 1, 2  # The scripts that follow an admission's trial.


class Relay:
    """Passes commands on to Redis, and spoils the reply to one script."""

    def __init__(self, port):
        self.port, self.links, self.released = port, [], asyncio.Event()
        self.scripts, self.lose, self.hold = 0, None, None

    async def __call__(self, reader, writer):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.port)
        self.links += writer, to_redis
        number = -1  # Of the script whose reply is due on this connection.

        async def commands():
            nonlocal number
            while command := await reader.read(1 << 16):
                if b"EVALSHA" in command:
                    number, self.scripts = self.scripts, self.scripts + 1
                to_redis.write(command)

        async def replies():
            while (reply := await from_redis.read(1 << 16)) and number != self.lose:
                if self.hold is not None and number >= self.hold:
                    await self.released.wait()
                writer.write(reply)
            writer.close()

        await asyncio.gather(commands(), replies(), return_exceptions=True)


@pytest.fixture
async def relayed(redis_server, redis_store, tmp_path, clock):
    proxy = await asyncio.start_server(relay := Relay(redis_server.port), "127.0.0.1")
    settings = StoreSettings(**redis_store | {"url": f"redis://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"})
    async with open_store(settings, tmp_path, tmp_path / "state", clock) as store:
        await store.problem()  # Loads the script.
        relay.scripts = 0
        yield store, relay
    for link in (*relay.links, proxy):
        link.close()


def spend(amount, txn, most=None):
    txn.spends["own"] = Spend("own", 0, amount, txn.now + 60)
    txn.shared["all"] = Spend("all", 0, amount, txn.now + 60, most)


async def begin(store, amount):
    def admit(txn):
        spend(amount, txn, most=10)
        txn.undo = partial(spend, -amount)

    def confirm(txn, _):
        assert not (txn.overspent or txn.dry_run)
        return partial(asyncio.sleep, 0)

    return await store.begin("alice", admit, confirm, sync=True)


async def totals(store):
    txn = await store.transact("alice", lambda txn: spend(0, txn) or txn)
    return [sum(bucket.amount for bucket in txn.counters[key]) for key in ("own", "all")]


async def test_a_call_that_only_a_doomed_admission_keeps_out_waits_for_its_share(relayed):
    store, relay = relayed
    reserved, doomed = asyncio.Event(), asyncio.Event()

    async def record_intent():
        reserved.set()
        await doomed.wait()
        raise Unavailable("The log is full.")

    first = asyncio.create_task(store.begin("bob", partial(spend, 7, most=10), lambda *_: record_intent, sync=True))
    await reserved.wait()
    before, second = relay.scripts, asyncio.create_task(begin(store, 7))
    await until(lambda: relay.scripts > before + 2 or second.done())  # Its first reservation has been refused.
    doomed.set()
    with pytest.raises(Unavailable):
        await first
    await second
    assert await totals(store) == [7, 7]


@pytest.mark.parametrize("reply", range(6))
async def test_a_lost_reply_neither_spends_nor_refunds_twice(relayed, reply):
    store, relay = relayed
    relay.lose = reply
    await store.finish(await begin(store, 7), partial(spend, -2))
    assert relay.scripts > reply + 1
    assert await totals(store) == [5, 5]


@pytest.mark.parametrize("reply", [RESERVATION, ADMISSION])
async def test_an_admission_that_times_out_gives_its_share_back_once(relayed, reply):
    store, relay = relayed
    await begin(store, 3)
    await until(lambda: relay.scripts == 4)  # Until it is no longer pending.
    relay.hold = relay.scripts + reply
    with pytest.raises(Unavailable):
        await begin(store, 2)
    relay.released.set()

    async def restored():
        with suppress(Unavailable):
            return await totals(store) == [3, 3]

    await until(restored)
    await begin(store, 7)
    assert await totals(store) == [10, 10]
