"""Redis going, or coming back, at an awkward moment."""

import asyncio

from tests.support.gateway import ALLOW_ALL, tool
from tests.support.redis_servers import wait_for


async def test_a_gateway_that_starts_while_redis_loads_its_data_waits_for_it(start, own_redis):
    redis = own_redis.client
    redis.eval("for n = 1, 100000 do redis.call('INCR', 'filler') end", 0)
    redis.config_set("key-load-delay", 100)  # Microseconds for each command in the file.
    redis.config_rewrite()
    own_redis.kill()
    loading = asyncio.create_task(asyncio.to_thread(own_redis.start))
    await asyncio.to_thread(wait_for, lambda: redis.info()["loading"])
    try:
        gateway = await start(tool("look"), store=own_redis.url)
        assert (await gateway.http.get("/readyz")).status_code == 503
    finally:
        redis.config_set("key-load-delay", 0)
        await loading
    assert await gateway.outcome("look") == "success"


async def test_a_call_that_has_given_up_on_redis_does_not_wait_for_it_again(start, own_redis, monkeypatch):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["pay"]}]
    gateway = await start(tool("pay", "POST"), rules=rules, store=own_redis.url)
    store, visits = gateway.gateway.store, []
    begin, transact = store.begin, store.transact

    async def freeze_after_admission(*arguments, **options):
        try:
            return await begin(*arguments, **options)
        finally:
            own_redis.freeze()

    async def count(scope, body, **options):
        visits.extend([body] * (scope == "alice"))
        return await transact(scope, body, **options)

    monkeypatch.setattr(store, "begin", freeze_after_admission)
    monkeypatch.setattr(store, "transact", count)
    error = await gateway.error("pay", run="r")
    assert ("nobody could be asked" in error["message"], error["retryable"], "approval_id" in error) == (
        True,
        True,
        False,
    )
    assert len(visits) == 1
    monkeypatch.undo()
    own_redis.thaw()
    asked = await gateway.error("pay", run="r")
    assert [each["id"] for each in (await gateway.admin("GET", "/approvals")).json()["approvals"]] == [
        asked["approval_id"]
    ]
