"""A store that fails once a call has been judged."""

from callgate_gateway.core.errors import Code, Error, Refused
from callgate_gateway.guards.guard import Guard
from tests.support.faults import store_full
from tests.support.gateway import ALLOW_ALL, tool
from tests.support.waiting import until

NO_LEAKS = {"id": "no-leaks", "decision": "deny", "tools": ["send"], "when": "'private' in run.labels"}


async def test_a_replay_is_withheld_if_its_labels_cannot_be_stored(start):
    gateway = await start(tool("look", labels=["private"]), tool("send", "POST"), rules=[ALLOW_ALL, NO_LEAKS])
    await gateway.call("look", run="first", key="k")
    with store_full(gateway):
        assert await gateway.outcome("look", run="second", key="k") == "gateway_unavailable"
    assert await gateway.outcome("look", run="second", key="k") == "success"
    assert await gateway.outcome("send", run="second") == "denied"


async def thaw(redis, gateway):
    async def is_ready():
        return (await gateway.http.get("/readyz")).status_code == 200

    redis.thaw()
    await until(is_ready)


async def test_a_call_is_not_charged_for_the_time_that_redis_was_away(start, api, clock, own_redis):
    limit = {"id": "time", "tools": ["look"], "per": "agent", "duration": "10s", "window": "1h"}
    gateway = await start(tool("look"), store=own_redis.url, policy={"limits": [limit]})
    api.next("/look", lambda _: own_redis.freeze() or {})
    assert await gateway.outcome("look") == "success"
    clock.advance(20)
    await thaw(own_redis, gateway)
    await gateway.runs("GET", "/implicit")  # It queues behind the settlement.
    assert await gateway.outcome("look") == "success"


async def test_a_refusal_gives_back_what_it_took_although_redis_was_away(start, internals, own_redis):
    class RefusesLate(Guard):
        @classmethod
        def build(cls, context):
            return cls()

        def confirm(self, call, hold, txn, admission):
            if call.arguments:
                own_redis.freeze()
                raise Refused(Error(Code.DENIED, "No.", "Stop."))

    internals.add_guard(RefusesLate)
    limit = {"id": "one", "per": "run", "calls": 1}
    gateway = await start(tool("look"), store=own_redis.url, policy={"limits": [limit]})
    assert await gateway.outcome("look", {"n": 1}, run="r") == "denied"
    await thaw(own_redis, gateway)
    assert await gateway.outcome("look", run="r") == "success"
