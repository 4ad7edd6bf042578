"""A write whose outcome the agent does not know is not sent again blindly."""

import asyncio

import httpx
import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool
from tests.support.http_service import DROP, HANG
from tests.support.waiting import until

FIVE = {"amount": 5}
ONCE = {"retry": {"attempts": 1}, "breaker": {"failures": 100}}


@pytest.fixture
async def gateway(start, api):
    return await start(
        tool("save", "POST", input_schema=schema(currency={"default": "usd"})),
        tool("hurried", "POST", timeout="50ms"),
        tool("charge", "POST", idempotency_header="X-Once"),
        tool("put", "PUT"),
        tool("read"),
        tool("cached", upstream="other", fallback="read"),
        tool("elsewhere", upstream="other"),
        upstreams={"other": {"url": api.url}},
        rules=[ALLOW_ALL, ALLOW_BUILTIN],
        defaults=ONCE,
    )


def sent(api, path="/save"):
    return [each for each in api.received if each.target == path]


async def lose(gateway, api, name="save", failure=DROP, **options):
    api.next(f"/{name}", failure)
    answer = await gateway.call(name, FIVE, **options)
    assert answer["error"]["executed"] == "unknown"
    return answer["call_id"]


@pytest.mark.parametrize(("name", "failure"), [("hurried", HANG), ("save", DROP), ("save", 502)])
async def test_the_repeat_waits_for_the_agents_own_read_of_that_upstream(gateway, api, clock, name, failure):
    await gateway.call("read", run="r")
    first = await lose(gateway, api, name, failure, run="r")
    await gateway.restart()
    clock.advance(86_400)
    error = await gateway.error(name, FIVE, run="r")
    assert (error["code"], error["executed"], error["detail"]["call_id"]) == ("duplicate_call", "no", first)
    assert "reads" in error["next_step"] and "approval_id" not in error
    assert await gateway.outcome("read", run="r") == "success"
    assert await gateway.outcome(name, FIVE, run="r") == "success"
    assert len(sent(api, f"/{name}")) == 2


async def test_no_other_call_counts_as_that_read(gateway, api):
    await gateway.call("read", run="r", key="seen")
    await lose(gateway, api, run="r")
    api.next("/read", 404)
    api.next("/cached", 503)
    await gateway.error("read", run="r")
    assert (await gateway.call("cached", run="r"))["answered_by"] == "read"
    assert "replay_of" in await gateway.call("read", run="r", key="seen")
    for name, options in [("elsewhere", {}), ("put", {}), ("gate_status", {}), ("read", {"agent": "bob"})]:
        assert await gateway.outcome(name, run="r", **options) == "success"
    await gateway.call("read", run="another")
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"


async def test_a_read_that_began_before_the_write_ended_proves_nothing(gateway, api):
    api.next("/read", HANG)
    reading = asyncio.create_task(gateway.outcome("read", run="r"))
    await until(lambda: api.received)
    await lose(gateway, api, run="r")
    api.release()
    assert (await reading, await gateway.outcome("save", FIVE, run="r")) == ("success", "duplicate_call")


async def test_each_lost_repeat_needs_a_read_of_its_own(gateway, api):
    await lose(gateway, api, run="r")
    await gateway.call("read", run="r")
    await lose(gateway, api, run="r")
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"


async def test_only_the_same_call_in_the_same_family_is_held(gateway, api):
    await lose(gateway, api, run="r")
    await gateway.runs("POST", body={"id": "child", "parent": "r"})
    assert await gateway.outcome("save", FIVE, run="child") == "duplicate_call"
    assert await gateway.outcome("save", {**FIVE, "currency": "usd"}, run="r") == "duplicate_call"
    assert await gateway.outcome("save", {"amount": 6}, run="r") == "success"
    assert await gateway.outcome("save", FIVE, run="another") == "success"
    await lose(gateway, api, "put", run="r")
    assert await gateway.outcome("put", FIVE, run="r") == "success"


async def test_a_new_key_sends_it_and_neither_a_dropped_nor_an_expired_one_is_new(gateway, api, clock):
    await lose(gateway, api, run="r", key="first")
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"
    clock.advance(2 * 86_400)
    assert await gateway.outcome("save", FIVE, run="r", key="first") == "duplicate_call"
    api.next("/save", 429)
    await gateway.error("save", FIVE, run="r", key="not-sent")
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"
    assert await gateway.outcome("save", FIVE, run="r", key="second") == "success"
    assert await gateway.outcome("save", FIVE, run="r") == "success"


async def test_an_operator_can_clear_it(gateway, api):
    await lose(gateway, api, run="r")
    body = {"agent": "alice", "run": "r"}
    assert (await gateway.admin("POST", "/runs/clear", body, who="auditor")).status_code == 403
    assert (await gateway.admin("POST", "/runs/clear", {**body, "run": "rr"})).status_code == 404
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"
    assert (await gateway.admin("POST", "/runs/clear", body, who="approver")).status_code == 200
    await lose(gateway, api, run="r")
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"
    assert [event["operator"] for event in gateway.events() if event["action"] == "clear_run"] == ["approver"]


async def test_the_implicit_run_holds_it_for_a_minute_whatever_is_read(gateway, api, clock):
    await lose(gateway, api)
    await gateway.call("read")
    clock.advance(59)
    error = await gateway.error("save", FIVE)
    assert (error["code"], "another task" in error["message"]) == ("duplicate_call", True)
    clock.advance(2)
    assert await gateway.outcome("save", FIVE) == "success"


@pytest.mark.parametrize("run", ["r", None])
@pytest.mark.parametrize("key", [None, "mine"])
async def test_with_an_idempotency_header_it_goes_under_the_first_key_until_it_is_answered(gateway, api, run, key):
    await lose(gateway, api, "charge", run=run, key=key)
    await gateway.call("read", run=run)
    api.next("/charge", 409, 429, DROP)
    outcomes = [await gateway.outcome("charge", FIVE, run=run) for _ in range(5)]
    assert outcomes == ["tool_error", "upstream_failed", "upstream_failed", "success", "success"]
    *same, last = [each.headers["X-Once"] for each in sent(api, "/charge")]
    assert len(set(same)) == 1 and last not in same


async def test_a_caller_that_gave_up_waiting_is_told_how_its_write_ended(gateway, api):
    api.next("/save", HANG)
    with pytest.raises(httpx.ReadTimeout):
        await gateway.call("save", FIVE, run="r", timeout=0.5)
    assert await gateway.outcome("save", FIVE, run="r") == "in_progress"
    api.release()
    await gateway.drain()
    error = await gateway.error("save", FIVE, run="r")
    assert (error["code"], error["detail"]["outcome"]) == ("duplicate_call", "success")
    assert (error["detail"]["result"]["target"], len(api.received)) == ("/save", 1)


async def test_identical_writes_whose_callers_all_wait_are_all_sent_and_one_that_is_lost_is_remembered(gateway, api):
    async def lost(_):
        await api.released.wait()
        return DROP

    api.next("/save", lost, HANG, HANG)
    calls = asyncio.gather(*(gateway.outcome("save", FIVE, run="r") for _ in range(3)))
    await until(lambda: len(api.received) == 3)
    api.release()
    assert sorted(await calls) == ["success", "success", "upstream_failed"]
    assert await gateway.outcome("save", FIVE, run="r") == "duplicate_call"


@pytest.mark.parametrize("status", [401, 403, 425])
async def test_a_resend_that_is_turned_away_says_nothing_of_the_first(gateway, api, status):
    await lose(gateway, api, "charge", run="r")
    api.next("/charge", status)
    assert [await gateway.outcome("charge", FIVE, run="r") for _ in range(2)] == ["tool_error", "success"]
    assert len({each.headers["X-Once"] for each in sent(api, "/charge")}) == 1


async def test_a_key_that_was_answered_is_not_used_for_the_next_write(gateway, api):
    async def lost(_):
        await api.released.wait()
        return DROP

    await lose(gateway, api, "charge", run="r")
    api.next("/charge", lost, lost)
    resends = asyncio.gather(*(gateway.outcome("charge", FIVE, run="r") for _ in range(2)))
    await until(lambda: len(api.received) == 3)
    api.release()
    await resends
    assert [await gateway.outcome("charge", FIVE, run="r") for _ in range(2)] == ["success"] * 2
    *same, last = [each.headers["X-Once"] for each in sent(api, "/charge")]
    assert len(set(same)) == 1 and last not in same


async def test_a_resend_does_not_make_the_first_key_last_longer(gateway, api, clock):
    for _ in range(2):
        await lose(gateway, api, "charge", run="r")
        clock.advance(20 * 3600)
    assert await gateway.outcome("charge", FIVE, run="r") == "duplicate_call"


async def change_effect(gateway, before, after):
    file = gateway.folder / "tools/tools.json"
    file.write_text(file.read_text().replace(f'"{before}"', f'"{after}"'))
    await gateway.reload()


@pytest.mark.parametrize("run", ["r", None])
@pytest.mark.parametrize(("before", "after"), [("write", "irreversible"), ("irreversible", "write")])
async def test_a_change_of_effect_does_not_release_a_lost_call(start, api, before, after, run):
    gateway = await start(tool("save", "POST", effect=before), defaults=ONCE)
    first = await lose(gateway, api, run=run)
    await change_effect(gateway, before, after)
    error = await gateway.error("save", FIVE, run=run)
    assert (error["code"], error["detail"]["call_id"]) == ("duplicate_call", first)
    [request] = (await gateway.admin("GET", "/approvals")).json()["approvals"]
    assert request["arguments"] == FIVE
    await gateway.admin("POST", f"/approvals/{error['approval_id']}/approve")
    assert await gateway.outcome("save", FIVE, run=run) == "success"
    expected = "success" if after == "write" else "duplicate_call"
    assert await gateway.outcome("save", FIVE, run=run) == expected


@pytest.mark.parametrize(("before", "after"), [("write", "irreversible"), ("irreversible", "write")])
async def test_nor_one_in_flight(start, api, before, after):
    gateway = await start(tool("save", "POST", effect=before))
    api.next("/save", HANG)
    first = asyncio.create_task(gateway.outcome("save", FIVE, run="r"))
    await until(lambda: api.received)
    await change_effect(gateway, before, after)
    again = await gateway.outcome("save", FIVE, run="r")
    api.release()
    assert (await first, again) == ("success", "in_progress")
