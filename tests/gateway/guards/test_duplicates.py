import asyncio

import pytest
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS, ListToolsResult, Tool

from tests.support.gateway import ALLOW_ALL, bearer, schema, tool
from tests.support.http_service import DROP, HANG
from tests.support.mcp_server import Fixture, http_server, text_result
from tests.support.waiting import until

FIVE = {"amount": 5}


@pytest.fixture
async def gateway(start):
    return await start(
        tool("save", "POST", retry={"attempts": 1}),
        tool("pay", "POST", effect="irreversible", retry={"attempts": 1}),
        tool("charge", "POST", idempotency_header="X-Once"),
        tool("read", retry={"attempts": 1}),
    )


async def test_a_key_gets_its_first_answer_for_a_day_across_a_restart(gateway, api, clock):
    api.next("/save", {"id": 1}, {"id": 2})
    first = await gateway.call("save", FIVE, key="k")
    await gateway.restart()
    clock.advance(86_000)
    for _ in range(5):
        again = await gateway.call("save", FIVE, key="k", run="another")
        assert (again["result"], again["replay_of"]) == ({"id": 1}, first["call_id"])
    assert [record["executed"] for record in gateway.audit()] == ["yes"] + ["no"] * 5
    clock.advance(500)
    assert (await gateway.call("save", FIVE, key="k"))["result"] == {"id": 2}


async def test_a_key_works_over_mcp(gateway, api):
    async with gateway.mcp() as client:
        results = [await client.call_tool("save", FIVE, meta={"dev.callgate/idempotency-key": "k"}) for _ in range(2)]
    assert results[0].structured_content.items() < results[1].structured_content.items()  # The replay adds a note.
    assert len(api.received) == 1


async def test_a_key_belongs_to_one_call_of_one_agent(gateway, api):
    await gateway.call("save", FIVE, key="k")
    assert await gateway.outcome("save", {"amount": 6}, key="k") == "idempotency_conflict"
    assert await gateway.outcome("pay", FIVE, key="k") == "idempotency_conflict"
    assert "replay_of" not in await gateway.call("save", FIVE, key="k", agent="bob")


async def test_racing_calls_with_one_key_are_one_execution_and_a_caller_that_left_can_come_back(gateway, api):
    api.next("/save", HANG)
    calls = [asyncio.create_task(gateway.outcome("save", FIVE, key="k")) for _ in range(10)]
    await until(lambda: sum(call.done() for call in calls) == 9)
    assert [call.result() for call in calls if not call.cancel()] == ["in_progress"] * 9
    api.release()
    await gateway.drain()
    assert (await gateway.outcome("save", FIVE, key="k"), len(api.received)) == ("success", 1)


@pytest.mark.parametrize(
    ("name", "failure", "sends"), [("save", 429, 2), ("save", DROP, 1), ("save", 404, 1), ("read", 503, 2)]
)
async def test_only_a_call_that_cannot_have_had_an_effect_gives_back_its_key(gateway, api, name, failure, sends):
    api.next(f"/{name}", failure)
    first, second = await gateway.call(name, key="k"), await gateway.call(name, key="k")
    assert len(api.received) == sends
    assert second["success"] or second["error"] == first["error"]


async def test_a_replay_needs_no_second_approval_and_spends_nothing(start, api):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["save"]}]
    gateway = await start(
        tool("save", "POST"), rules=rules, policy={"limits": [{"id": "one", "per": "agent", "calls": 1}]}
    )
    await gateway.admin("POST", f"/approvals/{(await gateway.error('save', key='k'))['approval_id']}/approve")
    assert [await gateway.outcome("save", key="k") for _ in range(2)] == ["success"] * 2


async def test_a_tool_with_an_idempotency_header_is_retried_under_one_key(gateway, api):
    api.next("/charge", DROP, 503)
    assert await gateway.outcome("charge", FIVE) == "success"
    await gateway.call("charge", FIVE)
    for agent in ("alice", "bob"):
        await gateway.call("charge", FIVE, key="my-own-key", agent=agent)
    keys = [received.headers["X-Once"] for received in api.received]
    assert keys[0] == keys[1] == keys[2]
    assert len(set(keys)) == 4
    assert "my-own-key" not in str(keys)


async def test_an_irreversible_call_is_not_repeated_in_its_run_without_a_new_key(gateway, api):
    api.next("/pay", {"receipt": 7})
    first = await gateway.call("pay", FIVE, run="r")
    await gateway.restart()
    error = await gateway.error("pay", FIVE, run="r")
    assert (error["code"], error["executed"]) == ("duplicate_call", "no")
    assert error["detail"] == {
        "call_id": first["call_id"],
        "outcome": "success",
        "executed": "yes",
        "result": {"receipt": 7},
    }
    assert await gateway.outcome("pay", FIVE, run="other") == "success"
    assert await gateway.outcome("pay", FIVE, run="r", key="on-purpose") == "success"
    api.next("/pay", 429)
    assert await gateway.outcome("pay", FIVE, run="r", key="not-sent") == "upstream_failed"
    assert await gateway.outcome("pay", FIVE, run="r") == "duplicate_call"


@pytest.mark.parametrize(
    ("failure", "then"), [(DROP, "duplicate_call"), (500, "duplicate_call"), (429, "success"), (402, "success")]
)
async def test_an_irreversible_call_that_may_have_happened_is_not_repeated(gateway, api, failure, then):
    api.next("/pay", failure)
    await gateway.call("pay", FIVE, run="r")
    assert await gateway.outcome("pay", FIVE, run="r") == then


async def test_the_implicit_run_remembers_an_irreversible_call_for_an_hour(gateway, clock):
    assert [await gateway.outcome("pay", FIVE) for _ in range(2)] == ["success", "duplicate_call"]
    clock.advance(3601)
    assert await gateway.outcome("pay", FIVE) == "success"


async def test_an_sdks_blind_resend_of_a_write_is_refused_for_a_minute(start, api, clock):
    gateway = await start(tool("pay", "POST"))

    async def pay(amount):
        response = await gateway.http.post("/proxy/api/pay", json={"amount": amount}, headers=bearer("alice"))
        return response.headers.get("Callgate-Error")

    assert [await pay(5), await pay(5)] == [None, None]
    api.next("/pay", DROP)
    assert [await pay(5), await pay(5), await pay(6)] == ["upstream_failed", "duplicate_call", None]
    clock.advance(61)
    assert await pay(5) is None


@pytest.mark.parametrize("first", [{}, DROP])
async def test_a_key_that_has_expired_is_not_a_new_key_for_an_irreversible_call(gateway, api, clock, first):
    api.next("/pay", first)
    for key in ("one", "two"):
        await gateway.call("pay", FIVE, run="r", key=key)
    clock.advance(2 * 86_400)
    outcomes = [await gateway.outcome("pay", FIVE, run="r", key=key) for key in ("one", "two", "three")]
    assert (outcomes, len(api.received)) == (["duplicate_call", "duplicate_call", "success"], 3)


@pytest.mark.parametrize(("first", "again"), [(5, 5.0), (0, -0.0), (10**22, 1e22), ([{"n": 2.0}], [{"n": 2}])])
async def test_a_number_written_another_way_is_the_same_call(gateway, first, again):
    assert await gateway.outcome("pay", {"amount": first}, run="r") == "success"
    assert await gateway.outcome("pay", {"amount": again}, run="r") == "duplicate_call"
    assert await gateway.outcome("pay", {"amount": 5.5}, run="r") == "success"


DEFAULTS = schema(
    currency={"type": "string", "default": "usd"},
    rush={"default": False},
    to=schema(bank={"default": "main"}),
)


@pytest.mark.parametrize(
    ("first", "again"),
    [
        (FIVE, {**FIVE, "currency": "usd"}),
        ({**FIVE, "currency": "usd"}, FIVE),
        ({**FIVE, "currency": "usd"}, {**FIVE, "rush": False}),
        ({"to": {"name": "a"}}, {"to": {"name": "a", "bank": "main"}}),
    ],
)
async def test_spelling_out_a_default_makes_the_same_call(start, api, first, again):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["held"]}]
    tools = [tool(name, "POST", input_schema=DEFAULTS) for name in ("save", "held")]
    gateway = await start(tool("pay", "POST", effect="irreversible", input_schema=DEFAULTS), *tools, rules=rules)
    assert [await gateway.outcome("pay", each, run="r") for each in (first, again)] == ["success", "duplicate_call"]
    assert api.received[0].json == first
    for other in ({"currency": "eur"}, {"rush": 0}):
        assert await gateway.outcome("pay", {**first, **other}, run="r") == "success"
    made = await gateway.call("save", first, key="k")
    assert (await gateway.call("save", again, key="k"))["replay_of"] == made["call_id"]
    await gateway.admin("POST", f"/approvals/{(await gateway.error('held', first))['approval_id']}/approve")
    assert await gateway.outcome("held", again) == "success"


async def test_a_new_default_in_the_schema_does_not_make_a_new_call(start):
    gateway = await start(tool("pay", "POST", effect="irreversible", input_schema=DEFAULTS))
    await gateway.call("pay", FIVE, run="r")
    file = gateway.folder / "tools/tools.json"
    file.write_text(file.read_text().replace('"rush"', '"memo": {"default": ""}, "rush"'))
    await gateway.restart()
    assert await gateway.outcome("pay", FIVE, run="r") == "duplicate_call"


class Payments(Fixture):
    async def list_tools(self, ctx, params):
        return ListToolsResult(tools=[Tool(name="pay", input_schema={"type": "object"})])

    async def call_tool(self, ctx, params):
        if "wrong" in params.arguments:
            raise MCPError(INVALID_PARAMS, "No such field.")
        return text_result("ReadTimeout", is_error=True)


async def test_an_irreversible_mcp_tools_own_error_does_not_show_that_nothing_happened(start):
    async with http_server(kind=Payments) as server:
        upstreams = {"bank": {"mcp": {"url": server.url}}}
        gateway = await start({"name": "bank_pay", "effect": "irreversible"}, upstreams=upstreams)
        error = await gateway.error("bank_pay", FIVE, run="r")
        assert (error["code"], "may have taken effect" in error["next_step"]) == ("tool_error", True)
        error = await gateway.error("bank_pay", FIVE, run="r")
        assert (error["code"], error["detail"]["result"]) == ("duplicate_call", "ReadTimeout")
        assert "as done" not in error["next_step"]
        outcomes = [await gateway.outcome("bank_pay", {"wrong": 1}, run="r") for _ in range(2)]
        assert outcomes == ["tool_error", "duplicate_call"]


@pytest.mark.parametrize("held", [False, True])
async def test_no_read_releases_an_irreversible_call_but_a_person_does_once(start, api, held):
    rules = [ALLOW_ALL, *[{"id": "ask", "decision": "require_approval", "tools": ["pay"]}] * held]
    gateway = await start(tool("pay", "POST", effect="irreversible"), tool("read"), rules=rules)
    if held:
        await gateway.admin("POST", f"/approvals/{(await gateway.error('pay', FIVE, run='r'))['approval_id']}/approve")
    api.next("/pay", DROP)
    first = await gateway.call("pay", FIVE, run="r")
    await gateway.call("read", run="r")
    errors = [await gateway.error("pay", FIVE, run="r") for _ in range(2)]
    [request] = (await gateway.admin("GET", "/approvals")).json()["approvals"]
    assert {(error["code"], error["approval_id"]) for error in errors} == {("duplicate_call", request["id"])}
    assert request["repeats"] == {"call_id": first["call_id"], "outcome": "upstream_failed", "executed": "unknown"}
    await gateway.admin("POST", f"/approvals/{request['id']}/approve", who="approver")
    outcomes = await asyncio.gather(*(gateway.outcome("pay", FIVE, run="r") for _ in range(5)))
    assert outcomes.count("success") == 1
    assert [record["approved_by"] for record in gateway.audit(tool="pay", outcome="success")] == ["approver"]
    again = (await gateway.error("pay", FIVE, run="r"))["approval_id"]
    await gateway.admin("POST", f"/approvals/{again}/reject", {"reason": "Paid already."})
    error = await gateway.error("pay", FIVE, run="r")
    assert (error["code"], "Paid already." in error["message"], len(api.received)) == ("duplicate_call", True, 3)


async def test_a_repeat_that_a_limit_would_refuse_is_a_duplicate_and_asks_nobody(start):
    limits = [{"id": "one", "per": "agent", "calls": 1}]
    gateway = await start(tool("pay", "POST", effect="irreversible"), policy={"limits": limits})
    await gateway.call("pay", FIVE, run="r")
    error = await gateway.error("pay", FIVE, run="r")
    assert (error["code"], "approval_id" in error) == ("duplicate_call", False)
    assert (await gateway.admin("GET", "/approvals")).json()["approvals"] == []


async def test_a_call_with_no_run_is_told_that_the_first_may_be_another_tasks(gateway, api):
    api.next("/pay", {"receipt": "of-the-first-task"})
    await gateway.call("pay", FIVE)
    error = await gateway.error("pay", FIVE)
    assert "another task" in error["message"]
    assert "run id" in error["next_step"] and "as done" not in error["next_step"]
    assert "of-the-first-task" not in str(error)
