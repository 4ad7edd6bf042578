"""What every store promises, on SQLite, one Redis, a three-node cluster, and a master that Sentinel has replaced."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from callgate_gateway.config.store import StoreSettings
from callgate_gateway.core.errors import Refused, Unavailable, conflict
from callgate_gateway.store.opening import open_store
from callgate_gateway.store.protocol import FOREVER, GLOBAL, Append, Bucket, Spend
from tests.support.redis_servers import redis_cluster, redis_with_sentinel, wait_for
from tests.support.waiting import until


@pytest.fixture(scope="module", params=["sqlite", "redis", "cluster", "after a failover"])
def server(request, tmp_path_factory):
    if request.param == "sqlite":
        yield None
    elif request.param == "redis":
        yield {"url": request.getfixturevalue("redis_server").url}
    elif request.param == "cluster":
        with redis_cluster(tmp_path_factory.mktemp("cluster")) as nodes:
            yield {"url": nodes[0].url, "cluster": True}
    else:
        with redis_with_sentinel(tmp_path_factory.mktemp("sentinel")) as watched:
            watched.lose_master()
            address = watched.sentinel.client.sentinel_get_master_addr_by_name
            wait_for(lambda: address("Main")[1] == watched.replica.port)
            wait_for(lambda: not watched.sentinel.client.sentinel_master("Main")["is_sdown"])
            yield watched.settings


@pytest.fixture
async def opener(server, tmp_path, clock):
    settings = server and StoreSettings(**server, prefix=os.urandom(4).hex())
    return lambda: open_store(settings, tmp_path, tmp_path / "state", clock)


@pytest.fixture
async def stores(opener):
    """Three processes' views of one store. An embedded store has one process."""
    async with AsyncExitStack() as stack:
        first = await stack.enter_async_context(opener())
        yield [first, *[await stack.enter_async_context(opener()) if first.shared else first for _ in range(2)]]


async def get(store, key, scope="a"):
    return await store.transact(scope, lambda txn: txn.get(key))


async def put(store, key, value, ttl=60, scope="a"):
    await store.transact(scope, lambda txn: txn.put(key, value, ttl))


async def spend(store, *spends, also=lambda txn: None):
    def body(txn):
        txn.spends.update({each.key: each for each in spends})
        also(txn)
        return txn

    return await store.transact("a", body)


async def buckets(store, key):
    return sorted((await spend(store, Spend(key, 0, 0, 0))).counters[key])


async def lines(store, key):
    return (await store.transact("a", lambda txn: txn.logs.update({key: b""}) or txn)).logs[key]


async def test_each_process_sees_the_latest_value(stores):
    for value in (b"one", b"", bytes(range(256)), os.urandom(3 << 20)):
        await put(stores[0], "k", value)
        assert [await get(store, "k") for store in stores] == [value] * 3
    await stores[1].transact("a", lambda txn: txn.delete("k"))
    assert [await get(store, "k") for store in stores] == [None] * 3


async def test_scopes_are_apart_whatever_their_names(stores):
    places = [
        (GLOBAL, "k"),
        ("a", "k"),
        ("a}:b", "k"),
        ("a", "b}:k"),
        ("{}", "{é}"),
        *((f"s{n}", "k") for n in range(9)),
    ]
    for number, (scope, key) in enumerate(places):
        await put(stores[0], key, b"%d" % number, scope=scope)
    assert [int(await get(stores[1], key, scope)) for scope, key in places] == list(range(len(places)))


async def test_entries_expire_by_the_clock(stores, clock):
    await put(stores[0], "short", b"x", 60)
    await put(stores[0], "kept", b"x", FOREVER)
    clock.advance(59)
    assert await get(stores[1], "short") == b"x"
    clock.advance(1)
    assert [await get(stores[1], "short"), await get(stores[1], "kept")] == [None, b"x"]


async def test_racing_read_modify_writes_lose_no_update(stores):
    def increment(txn):
        txn.put("n", b"%d" % (seen := int(txn.get("n") or 0) + 1), 60)
        return seen

    async def work(store):
        return [await store.transact("a", increment) for _ in range(20)]

    seen = await asyncio.gather(*(work(store) for store in stores for _ in range(5)))
    assert sorted(number for each in seen for number in each) == list(range(1, 301))


async def test_a_refusal_writes_nothing_and_rests_on_current_values(stores):
    def take(txn):
        txn.put("trace", b"x", 60)
        if txn.get("ticket") is None:
            raise conflict("There is none.")
        txn.delete("ticket")

    with pytest.raises(Refused):
        await stores[1].transact("a", take)
    assert await get(stores[0], "trace") is None
    await put(stores[0], "ticket", b"x")
    taken = await asyncio.gather(*(store.transact("a", take) for store in stores * 3), return_exceptions=True)
    assert sorted(type(each).__name__ for each in taken) == ["NoneType"] + ["Refused"] * 8


async def test_racing_spends_stop_exactly_at_the_limit(stores, clock):
    each = Spend("c", 0, 3, clock.now() + 60, most=100)
    txns = await asyncio.gather(*(spend(store, each) for store in stores * 30))
    assert sum(not txn.overspent for txn in txns) == 33
    assert await buckets(stores[0], "c") == [Bucket(0, 99, clock.now() + 60)]


async def test_overspending_one_counter_stops_the_whole_transaction(stores, clock):
    def also(txn):
        txn.put("k", b"x", 60)
        txn.appends.append(Append("log", b"x", 5, 60))

    later = clock.now() + 60
    assert (await spend(stores[0], Spend("c", 0, 1, later, 5), Spend("d", 0, 6, later, 5), also=also)).overspent
    assert [await buckets(stores[0], "c"), await get(stores[0], "k"), await lines(stores[0], "log")] == [[], None, b""]


async def test_amounts_past_the_precision_of_a_double_are_exact(stores, clock):
    most, later = 9 * 10**18, clock.now() + 60
    amounts = (most - 2, 3, 2, 1)
    assert [(await spend(stores[0], Spend("c", 0, n, later, most))).overspent for n in amounts] == [0, 1, 0, 1]
    await spend(stores[1], Spend("c", 0, -1, 0))
    assert await buckets(stores[2], "c") == [Bucket(0, most - 1, later)]


async def test_buckets_expire_apart_and_are_never_negative(stores, clock):
    now = clock.now()
    await spend(stores[0], Spend("c", 1, 5, now + 10.5))
    await spend(stores[1], Spend("c", 2, 7, now + 20))
    await spend(stores[1], Spend("c", 2, -9, 0))
    assert await buckets(stores[2], "c") == [Bucket(1, 5, now + 10.5), Bucket(2, 0, now + 20)]
    clock.advance(11)
    await spend(stores[0], Spend("c", 1, -5, 0))
    assert await buckets(stores[2], "c") == [Bucket(2, 0, now + 20)]


async def test_a_log_keeps_its_last_lines_and_is_read_as_it_was(stores):
    def body(txn):
        txn.logs["log"] = b""
        txn.appends.append(Append("log", b"%d" % number, 3, 60))
        return txn

    for number in range(5):
        txn = await stores[number % 3].transact("a", body)
    assert [txn.logs["log"], await lines(stores[0], "log")] == [b"1\n2\n3\n", b"2\n3\n4\n"]


async def test_a_log_expires(stores, clock):
    await stores[0].transact("a", lambda txn: txn.appends.append(Append("log", b"x", 3, 0.01)))
    clock.advance(1)

    async def gone():
        return await lines(stores[1], "log") == b""

    assert await until(gone)


async def test_everything_outlives_the_process(opener, clock):
    async with opener() as store:
        await put(store, "k", b"x")
        await spend(
            store, Spend("c", 0, 2, clock.now() + 60), also=lambda txn: txn.appends.append(Append("log", b"x", 3, 60))
        )
    async with opener() as store:
        assert [await get(store, "k"), await lines(store, "log"), await store.problem()] == [b"x", b"x\n", None]
        assert await buckets(store, "c") == [Bucket(0, 2, clock.now() + 60)]


def reserve(clock, *, dry_run=False):
    def admit(txn):
        txn.spends["c"] = Spend("c", 0, 2, clock.now() + 60, most=3)
        txn.put("k", b"x", 60)
        txn.dry_run, txn.undo = dry_run, undo

    def undo(txn):
        txn.spends["c"] = Spend("c", 0, -2, 0)
        txn.delete("k")

    return admit


async def held(store):
    return sum(bucket.amount for bucket in await buckets(store, "c")), await get(store, "k")


@pytest.mark.parametrize("failing", ["confirm", "intent"])
async def test_a_begin_that_gives_no_ticket_holds_nothing(stores, clock, failing):
    async def record_intent():
        raise Unavailable("The log is full.")

    def confirm(txn, admitted):
        if failing == "confirm":
            raise conflict("It is a loop.")
        return record_intent

    with pytest.raises(Refused if failing == "confirm" else Unavailable):
        await stores[0].begin("a", reserve(clock), confirm, sync=True)
    assert await held(stores[1]) == (0, None)


async def test_a_ticket_holds_until_it_is_finished_and_a_dry_run_only_judges(stores, clock):
    overspent = []

    def confirm(txn, admitted):
        overspent.append(txn.overspent)
        return lambda: asyncio.sleep(0)

    await stores[0].begin("a", reserve(clock, dry_run=True), confirm, sync=False)
    assert await held(stores[1]) == (0, None)
    ticket = await stores[0].begin("a", reserve(clock), confirm, sync=False)
    await stores[1].begin("a", reserve(clock, dry_run=True), confirm, sync=False)
    assert (overspent, await held(stores[2])) == ([False, False, True], (2, b"x"))
    await stores[0].finish(ticket, lambda txn: txn.delete("k"))
    assert await held(stores[1]) == (2, None)
