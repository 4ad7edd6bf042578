import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, bearer, tool
from tests.support.http_service import DROP

TOOLS = [
    tool("read", loop=False, alternatives=["save"]),
    tool("save", "POST"),
    tool("browse", labels=["web"], inline_limit=500),
    tool("pay", "POST", effect="irreversible"),
]
NO_SAVE_AFTER_WEB = {"id": "taint", "decision": "deny", "tools": ["save"], "when": "'web' in run.labels"}
RULES = [ALLOW_ALL, ALLOW_BUILTIN, NO_SAVE_AFTER_WEB]


@pytest.fixture
async def gateway(start):
    return await start(*TOOLS, rules=RULES)


async def opened(gateway, run_id, **fields):
    response = await gateway.runs("POST", body={"id": run_id, **fields})
    assert response.status_code == 200, response.text
    return response.json()


async def test_a_run_moves_through_its_states_and_an_ended_one_takes_no_calls(gateway):
    async def status():
        return (await gateway.runs("GET", "/r")).json()["status"]

    assert (await opened(gateway, "r"))["status"] == "pending"
    await gateway.call("read", run="r")
    assert await status() == "running"
    await gateway.runs("PATCH", "/r", {"status": "needs_input"})
    assert await status() == "needs_input"
    await gateway.runs("PATCH", "/r", {"status": "completed"})
    assert await gateway.outcome("read", run="r") == "halted"
    assert (await gateway.runs("PATCH", "/r", {"status": "running"})).status_code == 409
    assert (await opened(gateway, "r"))["status"] == "completed"


async def test_a_run_belongs_to_its_agent(gateway):
    await opened(gateway, "r", goal="Alice's goal.")
    assert (await gateway.runs("GET", "/r", agent="bob")).status_code == 404
    assert (await gateway.runs("POST", body={"parent": "r"}, agent="bob")).status_code == 404


async def test_a_runs_tools_narrow_calls_lists_and_offers(gateway, api):
    await opened(gateway, "r", tools=["re*"])
    assert await gateway.outcome("save", run="r") == "denied"
    api.next("/read", 404)
    assert (await gateway.error("read", run="r"))["alternatives"] == []
    listed = (await gateway.http.get("/v1/tools", headers={**bearer("alice"), "X-Run-Id": "r"})).json()["tools"]
    async with gateway.mcp(path="/runs/r/mcp") as client:
        assert [entry.name for entry in (await client.list_tools()).tools] == [entry["name"] for entry in listed]
    assert [entry["name"] for entry in listed if not entry["name"].startswith("gate_")] == ["read"]


async def test_reopening_never_widens_or_resets(gateway):
    await opened(gateway, "r", goal="First.", tools=["read"], budget={"calls": 2})
    await gateway.call("read", run="r")
    again = await opened(gateway, "r", goal="Second.", tools=["*"], budget={"calls": 100, "tokens": 5})
    assert (again["goal"], again["budget_left"]) == ("First.", {"calls": 1, "tokens": 5})
    assert await gateway.outcome("save", run="r") == "denied"
    await opened(gateway, "other")
    assert (await gateway.runs("POST", body={"id": "r", "parent": "other"})).status_code == 409


async def test_a_child_only_narrows_its_parent_and_spends_from_its_budget(gateway):
    await opened(gateway, "parent", goal="Close the books.", tools=["read", "browse"], budget={"calls": 3})
    await opened(gateway, "child", parent="parent", tools=["read", "save"], budget={"calls": 50})
    assert [await gateway.outcome(name, run="child") for name in ("save", "browse")] == ["denied"] * 2
    assert [await gateway.outcome("read", run=run) for run in ("child", "child", "parent")] == ["success"] * 3
    error = await gateway.error("read", run="child")
    assert (error["code"], error["rule"]) == ("budget_exceeded", "run_budget")
    assert error["next_step"].endswith("Your goal: Close the books.")


async def test_a_family_shares_labels_limits_irreversible_calls_halts_and_its_end(start):
    limit = {"id": "reads", "per": "run", "tools": ["read"], "calls": 1}
    gateway = await start(*TOOLS, rules=RULES, policy={"limits": [limit]})
    await opened(gateway, "parent")
    for child in ("one", "two"):
        await opened(gateway, child, parent="parent")
    assert [await gateway.outcome(name, run="one") for name in ("browse", "read", "pay")] == ["success"] * 3
    outcomes = [await gateway.outcome(name, run="two") for name in ("save", "read", "pay")]
    assert outcomes == ["denied", "budget_exceeded", "duplicate_call"]
    halt = (await gateway.admin("POST", "/halts", {"scope": "run", "name": "parent", "agent": "alice"})).json()
    assert await gateway.outcome("browse", run="two") == "halted"
    await gateway.admin("DELETE", f"/halts/{halt['id']}")
    await gateway.runs("PATCH", "/parent", {"status": "cancelled"})
    assert await gateway.outcome("browse", run="two") == "halted"


async def test_a_child_whose_parent_has_expired_is_not_set_free(gateway, clock):
    await opened(gateway, "parent", tools=["read"])
    clock.advance(20 * 86_400)
    await opened(gateway, "child", parent="parent")
    clock.advance(20 * 86_400)
    assert await gateway.outcome("save", run="child") == "halted"


async def test_reported_usage_counts_against_budgets_and_limits(start):
    gateway = await start(*TOOLS, rules=RULES, policy={"limits": [{"id": "spend", "per": "agent", "cost": 1}]})
    await opened(gateway, "parent", budget={"tokens": 1000})
    await opened(gateway, "child", parent="parent")
    report = (await gateway.runs("POST", "/child/usage", {"tokens": 900, "cost": 0.25})).json()
    assert (report["usage"], report["budget_left"]) == ({"tokens": 900, "cost": 0.25}, {"tokens": 100, "cost": 0.75})
    assert "900" in (await gateway.call("read", run="parent"))["notes"][0]
    await gateway.runs("POST", "/child/usage", {"tokens": 100})
    assert await gateway.outcome("read", run="parent") == "budget_exceeded"
    await gateway.runs("POST", "/unopened/usage", {"cost": 0.75})
    assert (await gateway.error("read", run="fresh"))["rule"] == "spend"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/r/usage", {"tokens": -1}),
        ("/r/usage", {"cost": -0.5}),
        ("/r/usage", {"tokens": "many"}),
        ("", {"budget": {"cals": 5}}),
        ("", {"budget": {"duration": "soon"}}),
        ("", {"budget": {"duration": "9" * 400}}),
        ("", {"id": "implicit"}),
        ("", {"id": "r "}),
        ("", {"tools": "read"}),
    ],
)
async def test_a_bad_request_names_its_fault(gateway, path, body):
    assert (await gateway.runs("POST", path, body)).json()["error"]["code"] == "malformed_request"


async def test_a_restarted_agent_is_told_all_that_it_needs_even_with_no_budget_left(gateway, api):
    await opened(gateway, "r", goal="Refund the orders.", tools=["save", "read"], budget={"calls": 2, "duration": "1h"})
    await gateway.call("read", {"password": "hunter22"}, run="r")
    api.next("/save", DROP)
    lost = await gateway.call("save", {"order": 7}, run="r")
    await gateway.call("gate_remember", {"key": "customer", "value": {"id": 3}}, run="r")
    await gateway.call("gate_checkpoint", {"summary": "Order 7 is next.", "state": [1]}, run="r")
    await gateway.restart()
    status = (await gateway.call("gate_status", run="r"))["result"]
    assert (status["goal"], status["facts"]) == ("Refund the orders.", {"customer": {"id": 3}})
    assert (status["checkpoint"]["summary"], status["checkpoint"]["state"]) == ("Order 7 is next.", [1])
    assert [(step["tool"], step["outcome"]) for step in status["recent_steps"]][:2] == [
        ("read", "success"),
        ("save", "upstream_failed"),
    ]
    assert status["recent_steps"][0]["arguments"] == {"password": "[redacted]"}
    [pending] = status["unknown_outcomes"]
    assert (pending["call_id"], pending["arguments"], pending["still_running"]) == (
        lost["call_id"],
        {"order": 7},
        False,
    )
    assert status["budget_left"] == {"calls": 0, "duration": 3600}


async def test_a_runs_memory_is_bounded_and_the_implicit_run_has_none(gateway):
    assert await gateway.outcome("gate_remember", {"key": "a", "value": "x" * 60_000}, run="r") == "success"
    assert await gateway.outcome("gate_remember", {"key": "b", "value": "x" * 60_000}, run="r") == "too_large"
    assert (await gateway.call("gate_remember", {"key": "a", "value": None}, run="r"))["result"]["facts"] == 0
    assert "run id" in (await gateway.error("gate_remember", {"key": "a", "value": 1}))["next_step"]


async def test_an_answer_replayed_in_another_run_brings_its_labels(gateway):
    await gateway.call("browse", run="first", key="k")
    assert "replay_of" in await gateway.call("browse", run="second", key="k")
    assert await gateway.outcome("save", run="second") == "denied"


async def test_a_stored_result_brings_back_labels_that_the_implicit_run_has_forgotten(gateway, api, clock):
    api.next("/browse", {"page": "x" * 1000})
    stored = (await gateway.call("browse"))["result"]["result_id"]
    clock.advance(2 * 3600)
    assert await gateway.outcome("save", {"n": 1}) == "success"
    assert await gateway.outcome("gate_read_result", {"result_id": stored}) == "success"
    assert await gateway.outcome("save", {"n": 2}) == "denied"


async def test_reopening_an_old_run_keeps_its_spending_labels_and_facts_as_long_as_the_run(start, clock):
    limit = {"id": "pages", "per": "run", "tools": ["browse"], "calls": 1}
    gateway = await start(*TOOLS, rules=RULES, policy={"limits": [limit]})
    await opened(gateway, "r", budget={"calls": 5})
    await gateway.call("browse", run="r")
    await gateway.call("gate_remember", {"key": "a", "value": 1}, run="r")
    clock.advance(29 * 86_400)
    await opened(gateway, "r")
    clock.advance(2 * 86_400)
    status = (await gateway.runs("GET", "/r")).json()
    assert (status["budget_left"], status["facts"]) == ({"calls": 4}, {"a": 1})
    assert [await gateway.outcome(name, run="r") for name in ("save", "browse")] == ["denied", "budget_exceeded"]


async def test_a_run_does_not_outlive_its_spending(gateway, clock):
    await opened(gateway, "r", budget={"calls": 1})
    await gateway.call("read", run="r")
    clock.advance(29 * 86_400)
    await gateway.runs("PATCH", "/r", {"status": "needs_input"})
    clock.advance(2 * 86_400)
    assert (await gateway.runs("GET", "/r")).status_code == 404


async def test_a_child_says_which_run_has_stopped_it_and_does_not_start(gateway):
    await opened(gateway, "parent")
    assert (await opened(gateway, "child", parent="parent"))["stopped_by"] is None
    await gateway.runs("PATCH", "/parent", {"status": "cancelled"})
    status = (await gateway.call("gate_status", run="child"))["result"]
    assert (status["status"], status["stopped_by"]) == ("pending", {"id": "parent", "status": "cancelled"})


async def test_a_wrong_status_is_answered_with_the_right_ones(gateway):
    await opened(gateway, "r")
    assert "completed" in (await gateway.runs("PATCH", "/r", {"status": "done"})).json()["error"]["next_step"]


async def test_a_refusal_says_when_the_spent_budget_is_a_parents(start):
    gateway = await start(tool("look"))
    for run in ({"id": "top", "budget": {"calls": 1}}, {"id": "child", "parent": "top"}):
        await gateway.runs("POST", body=run)
    await gateway.call("look", run="top")
    assert "for a parent run" in (await gateway.error("look", run="child"))["message"]
    assert "for this run" in (await gateway.error("look", run="top"))["message"]
