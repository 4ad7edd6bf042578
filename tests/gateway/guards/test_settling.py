"""What must hold between a call's admission and its answer, whichever way it ends."""

import asyncio

import pytest
from msgspec.structs import replace

from callgate_gateway.guards.guard import Guard
from callgate_gateway.store.protocol import Spend
from tests.support.gateway import ALLOW_ALL, bearer, schema, tool
from tests.support.http_service import HANG
from tests.support.internals import threads_taken
from tests.support.waiting import until

DAY = 86_400
ONCE = {"attempts": 1}


class Always(Guard):
    @classmethod
    def build(cls, context):
        return cls()


async def test_a_fallbacks_time_is_not_charged_to_the_tool_that_failed(start, api, clock):
    limit = {"id": "time", "tools": ["look"], "per": "agent", "duration": "10s", "window": "1h"}
    gateway = await start(tool("look", fallback="copy", retry=ONCE), tool("copy"), policy={"limits": [limit]})
    api.next("/look", 500)
    api.next("/copy", lambda _: clock.advance(20) or {})
    assert [await gateway.outcome("look") for _ in range(2)] == ["success"] * 2


@pytest.mark.parametrize("stop", ["cancelled", "narrowed"])
async def test_a_run_that_is_still_being_refused_does_not_expire(start, clock, stop):
    gateway = await start(tool("look", loop=False), tool("other"))
    (await gateway.runs("POST", "", {"id": "r", "tools": ["other" if stop == "narrowed" else "*"]})).raise_for_status()
    if stop == "cancelled":
        (await gateway.runs("PATCH", "/r", {"status": "cancelled"})).raise_for_status()
    for _ in range(3):
        clock.advance(20 * DAY)
        assert await gateway.outcome("look", run="r") == ("denied" if stop == "narrowed" else "halted")


async def test_a_busy_service_hides_no_denial_or_halt(start, api):
    rules = [ALLOW_ALL, {"id": "no", "decision": "deny", "tools": ["secret"]}]
    upstreams = {"api": {"url": api.url, "concurrency": 1}}
    gateway = await start(tool("look"), tool("secret"), rules=rules, upstreams=upstreams)
    api.always("/look", HANG)
    waiting = asyncio.create_task(gateway.call("look"))
    await until(lambda: api.received)
    assert await gateway.outcome("secret") == "denied"
    (await gateway.admin("POST", "/halts", {"scope": "all"})).raise_for_status()
    assert await gateway.outcome("look") == "halted"
    api.release()
    await waiting


async def test_a_write_whose_caller_leaves_while_its_result_is_checked_is_not_repeated(start, api):
    gateway = await start(tool("save", "POST"))
    arguments = {"text": "x" * 7000}
    api.always("/save", {"text": "y" * 30_000})  # Only together are they large enough for a thread.
    async with threads_taken():
        calling = asyncio.create_task(gateway.call("save", arguments, run="r"))
        await until(lambda: api.received)
        for _ in range(3):  # Each outlasts the reading of the answer, or of the hang-up.
            await gateway.status()
        calling.cancel()
        for _ in range(3):
            await gateway.status()
    await gateway.drain()
    assert await gateway.outcome("save", arguments, run="r") == "duplicate_call"


@pytest.mark.parametrize("hook", ["on_request", "admit", "confirm", "on_result", "settle", "after"])
async def test_a_guard_that_crashes_lets_no_result_out(start, api, internals, hook):
    internals.add_guard(type("Broken", (Always,), {hook: lambda *_: 1 / 0}))
    gateway = await start(tool("save", "POST"))
    error = await gateway.error("save", run="r")
    assert (error["code"], error["executed"]) == ("gateway_unavailable", "yes" if api.received else "no")
    assert [(each["outcome"], each["executed"]) for each in gateway.audit()] == [(error["code"], error["executed"])]
    assert gateway.in_flight() == 0


async def test_an_admission_that_wrote_nothing_sends_nothing(start, api, internals):
    class Forgetful(Always):
        def admit(self, call, txn, admission):
            txn.spends["mine"] = Spend("mine", 0, 1, txn.now + 60, most=0)

    internals.add_guard(Forgetful)
    gateway = await start(tool("pay", "POST", effect="irreversible"))
    assert await gateway.outcome("pay") == "gateway_unavailable"
    assert not api.received


async def test_a_guard_that_crashes_in_settling_leaves_the_others_settled(start, api, internals):
    class Broken(Always):
        def settle(self, call, hold, outcome, txn):
            assert api.received[1:] or outcome.replay_of

    internals.add_guard(Broken)
    gateway = await start(tool("save", "POST"))
    assert await gateway.outcome("save", key="k") == "gateway_unavailable"
    assert "replay_of" in await gateway.call("save", key="k")


@pytest.mark.parametrize("in_place", [False, True])
async def test_rewritten_arguments_are_those_that_are_checked_hashed_and_sent(start, api, internals, in_place):
    class Shouts(Always):
        def on_request(self, call):
            loud = {"to": call.arguments["to"].upper()}
            return call.arguments.update(loud) or call if in_place else replace(call, arguments=call.arguments | loud)

    internals.add_guard(Shouts)
    fields = schema(to={"type": "string", "maxLength": 3}, n={"type": "integer"})
    gateway = await start(tool("pay", "POST", effect="irreversible", input_schema=fields))
    outcomes = [await gateway.outcome("pay", {"to": to, "n": "1"}, run="r") for to in ("ann", "Ann", "ßßß")]
    assert outcomes == ["success", "duplicate_call", "invalid_arguments"]
    assert [each.json for each in api.received] == [{"to": "ANN", "n": 1}]
    assert gateway.audit(outcome="success")[0]["repaired"]


async def test_a_long_query_is_checked_off_the_event_loop(start, api):
    gateway = await start(tool("look", input_schema=schema(text={"type": "string"})))
    async with threads_taken():
        calling = asyncio.create_task(gateway.http.get(f"/proxy/api/look?text={'x' * 20_000}", headers=bearer("alice")))
        await until(lambda: gateway.in_flight() or api.received)
        for _ in range(3):
            await gateway.status()
        assert not gateway.audit()
    await calling
