import asyncio

import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool
from tests.support.http_service import DROP

TOOLS = [
    tool("look", loop=False, input_schema=schema(order={"type": "integer"})),
    tool("reserve", "PUT", loop=False, undo={"tool": "release"}),
    tool("release", "PUT"),
    tool("pay", "POST", effect="irreversible"),
    tool("ship", "PUT"),
    tool("wipe_ledger", "DELETE"),
    tool("read_ledger", input_schema=schema(["vault"], vault={"type": "string"})),
]
RULES = [ALLOW_ALL, ALLOW_BUILTIN, {"id": "no-ledger", "decision": "deny", "tools": ["*_ledger"]}]
HELD = {"tool": "look", "args": {"order": 7}, "expect": "result.held"}
RESERVE = {"id": "reserve", "goal": "Hold the stock.", "tools": ["reserve"], "check": HELD}
PAY = {"id": "pay", "goal": "Pay for it.", "tools": ["pay"], "needs": ["reserve"]}
PLAN = [RESERVE, PAY]


@pytest.fixture(params=["embedded", "redis"])
def store(request):
    return {"store": request.getfixturevalue("redis_store")} if request.param == "redis" else {}


@pytest.fixture
async def gateway(start, store, api):
    api.always("/look", {"held": True})
    return await start(*TOOLS, rules=RULES, **store)


@pytest.fixture
async def embedded(start, api):
    api.always("/look", {"held": True})
    return await start(*TOOLS, rules=RULES)


async def opened(gateway, run="r", **fields):
    response = await gateway.runs("POST", body={"id": run, **fields})
    assert response.status_code == 200, response.text
    return response.json()


async def done(gateway, name, run="r", **arguments):
    answer = await gateway.call(name, arguments, run=run)
    assert answer["success"], answer
    return answer["result"]


async def faults(gateway, plan, run="r"):
    error = await gateway.error("gate_plan", {"plan": plan}, run=run)
    assert error["code"] == "invalid_arguments", error
    return {each["path"]: each["message"] for each in error["violations"]}


def open_ids(state):
    return [step["id"] for step in state["open"]]


def events(gateway, action):
    return [event["detail"] for event in gateway.events() if event["action"] == action]


async def test_only_the_tools_of_open_steps_run_and_a_refusal_says_what_to_do(gateway, api):
    state = await opened(gateway, goal="Buy a lamp.", constraints=["Spend under 50."], plan=PLAN)
    assert (open_ids(state["plan"]), state["plan"]["cannot_undo"]) == (["reserve"], ["pay"])
    error = await gateway.error("pay", run="r")
    assert (error["code"], error["rule"], error["alternatives"]) == ("denied", "run_plan", [])
    assert 'Open steps: "reserve" (Hold the stock.), with reserve.' in error["message"]
    assert error["next_step"].endswith("Your goal: Buy a lamp. Your constraints: (1) Spend under 50.")
    await done(gateway, "look")
    await done(gateway, "gate_remember", key="a", value=1)
    assert await gateway.outcome("reserve", run="r", key="k") == "success"

    assert open_ids(await done(gateway, "gate_finish_step", id="reserve")) == ["pay"]
    assert await gateway.outcome("reserve", run="r") == "denied"
    assert await gateway.outcome("reserve", run="r", key="k") == "success"
    await done(gateway, "pay")
    assert (await done(gateway, "gate_finish_step", id="pay"))["unfinished"] == 0
    assert (await done(gateway, "gate_finish_step", id="pay"))["finished"] == ["reserve", "pay"]

    assert [each["step"] for each in gateway.audit(tool="pay") if each["outcome"] == "success"] == ["pay"]
    ends = {each["step"]: each for each in events(gateway, "step_finished")}
    [check] = [each for each in gateway.audit() if each["purpose"] == "check"]
    assert (check["call_id"], check["parent_id"]) == (ends["reserve"]["check_call_id"], ends["reserve"]["call_id"])
    assert len(events(gateway, "step_finished")) == 2
    assert events(gateway, "run_planned")[0]["steps"] == PLAN


async def test_every_fault_is_told_at_once_and_nothing_is_opened(gateway):
    plan = [
        {"id": "a", "tools": ["resrve"], "needs": ["b"]},
        {"id": "b", "tools": ["ship"], "needs": ["a", "nowhere"], "check": {"tool": "pay"}},
        {"id": "c", "check": {"tool": "look", "args": {"order": "x"}, "expect": "result.held ="}},
        {"id": "d", "output_schema": {"type": "objet"}},
        {"id": "d", "tools": ["ship"]},
    ]
    response = await gateway.runs("POST", body={"id": "r", "plan": plan, "budget": {"calls": 2}})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (422, "invalid_arguments")
    found = {each["path"]: each["message"] for each in error["violations"]}
    expected = {
        "/plan": "at least 5 calls",
        "/plan/0/tools/0": 'Did you mean "reserve"?',
        "/plan/1/needs": '"a" needs "b" needs "a"',
        "/plan/1/needs/1": 'No step has the id "nowhere"',
        "/plan/1/check/tool": "pay is not a read",
        "/plan/2/check/args/order": "integer",
        "/plan/2/check/expect": "not a valid CEL condition",
        "/plan/3/output_schema": 'Did you mean "object"?',
        "/plan/4/id": "Two steps",
    }
    assert found.keys() == expected.keys()
    assert [path for path, words in expected.items() if words not in found[path]] == []
    assert (await gateway.runs("GET", "/r")).status_code == 404


async def test_a_forbidden_tool_reads_as_one_that_does_not_exist(embedded):
    async def told(name):
        found = await faults(embedded, [{"id": "a", "tools": [name], "check": {"tool": name}}])
        return {path: text.replace(name, "X") for path, text in found.items()}

    assert await told("wipe_ledger") == await told("read_ledger") == await told("wipe_ledgr") == await told("zzzz")


async def test_a_limit_on_one_tool_counts_the_steps_that_need_it(start):
    limits = [{"id": "one-payment", "per": "run", "tools": ["pay"], "calls": 1}]
    gateway = await start(*TOOLS, rules=RULES, policy={"limits": limits})
    twice = [{"id": "a", "tools": ["pay"]}, {"id": "b", "tools": ["pay"]}]
    assert "the limit one-payment leaves 1" in (await faults(gateway, twice))["/plan"]
    await done(gateway, "gate_plan", plan=[twice[0], {"id": "b", "tools": ["pay", "ship"]}])


async def test_a_failing_step_says_why_and_pauses_the_run_after_its_attempts(gateway, api):
    wanted = schema(["ref"], ref={"type": "string"})
    await opened(gateway, plan=[{**RESERVE, "attempts": 5, "output_schema": wanted}, PAY])
    error = await gateway.error("gate_finish_step", {"id": "reserve", "output": {"ref": 1}}, run="r")
    assert (error["code"], error["violations"][0]["path"]) == ("invalid_output", "/output/ref")
    assert all(way in error["next_step"] for way in ("Repair", "roll back", "gate_plan", "Hold the stock."))

    api.always("/look", {"held": False})
    finish = {"id": "reserve", "output": {"ref": "R1"}}
    for attempt in (2, 3, 4, 5):
        await done(gateway, "gate_plan", plan=[{"id": f"extra{attempt}"}])  # It gives no new attempts.
        error = await gateway.error("gate_finish_step", finish, run="r")
        assert f"`result.held` is false. That was attempt {attempt} of 5." in error["message"]
    assert error["detail"] == {"held": False}
    for name, arguments in (("reserve", {}), ("gate_finish_step", finish), ("gate_plan", {"plan": [{"id": "x"}]})):
        assert await gateway.outcome(name, arguments, run="r") == "halted"
    assert events(gateway, "run_paused")[0]["reason"] == 'the step "reserve" failed 5 times'

    (await gateway.admin("POST", "/runs/resume", {"agent": "alice", "run": "r"})).raise_for_status()
    assert "attempt 1 of 5" in (await gateway.error("gate_finish_step", finish, run="r"))["message"]


async def test_a_check_that_cannot_run_uses_no_attempt_and_a_missing_record_does(embedded, api):
    await opened(embedded, plan=PLAN)
    api.next("/look", 404)
    assert await embedded.outcome("gate_finish_step", {"id": "reserve"}, run="r") == "invalid_output"
    embedded.write("policies/more.json", {"rules": [{"id": "blind", "decision": "deny", "tools": ["look"]}]})
    await embedded.reload()
    error = await embedded.error("gate_finish_step", {"id": "reserve"}, run="r")
    assert (error["code"], "uses no attempt" in error["message"]) == ("denied", True)
    assert (await done(embedded, "gate_status"))["plan"]["open"][0]["attempts_left"] == 2


async def test_a_check_cannot_spell_out_what_a_mask_hides(start, api):
    gateway = await start(*TOOLS, rules=RULES, policy={"masks": [{"id": "m", "tools": ["look"], "fields": ["pin"]}]})
    api.always("/look", {"pin": "4711"})
    await done(gateway, "gate_plan", plan=[{"id": "a", "check": {"tool": "look", "expect": "result.pin == '4711'"}}])
    error = await gateway.error("gate_finish_step", {"id": "a"}, run="r")
    assert (error["code"], "policy masks" in error["message"]) == ("denied", True)

    api.always("/look", {"pin": "4711", "rows": [{"pin": "4711", "n": 1}]})
    for number, (expect, outcome) in enumerate(
        {
            "result.pin != '4711'": "denied",
            "result.rows.all(row, row.pin != '4711')": "denied",
            "result.rows[0]['pin'] != '4711'": "denied",
            "string(result.rows[0]['p' + 'in']) == '4711'": "invalid_output",
            "has(result.pin)": "success",
            "result.rows.all(row, row.n == 1)": "success",
        }.items()
    ):
        await done(gateway, "gate_plan", plan=[{"id": f"s{number}", "check": {"tool": "look", "expect": expect}}])
        assert await gateway.outcome("gate_finish_step", {"id": f"s{number}"}, run="r") == outcome, expect


async def test_only_an_open_step_can_be_finished(embedded):
    assert "no plan" in (await embedded.error("gate_finish_step", {"id": "pay"}, run="r"))["message"]
    await opened(embedded, plan=PLAN)
    assert "it needs reserve" in (await embedded.error("gate_finish_step", {"id": "pay"}, run="r"))["message"]
    assert 'Did you mean "reserve"' in (await embedded.error("gate_finish_step", {"id": "resrve"}, run="r"))["message"]
    assert await embedded.outcome("gate_plan", {"plan": PLAN}) == "malformed_request"  # It names no run.


async def test_a_new_plan_keeps_finished_steps(gateway):
    await done(gateway, "gate_plan", plan=PLAN)
    await done(gateway, "gate_finish_step", id="reserve")
    assert "is finished" in (await faults(gateway, [{"id": "reserve", "tools": ["ship"]}]))["/plan/0"]
    state = await done(gateway, "gate_plan", plan=[{"id": "ship", "tools": ["ship"], "needs": ["reserve"]}])
    assert (state["finished"], open_ids(state), state["steps"]) == (["reserve"], ["ship"], 2)
    assert [await gateway.outcome(name, run="r") for name in ("pay", "ship")] == ["denied", "success"]


@pytest.mark.parametrize(
    ("step", "path"),
    [
        ({"id": "more", "tools": ["ship"]}, "tools/0"),
        ({**RESERVE, "tools": ["reserve", "pay"]}, "tools"),
        ({**RESERVE, "check": {**HELD, "expect": "true"}}, "check"),
        ({"id": "reserve", "goal": RESERVE["goal"]}, "check"),
        ({**RESERVE, "attempts": 4}, "attempts"),
        ({**PAY, "needs": []}, "needs"),
    ],
)
async def test_a_model_cannot_loosen_its_harnesss_plan(embedded, step, path):
    await opened(embedded, plan=PLAN)
    assert list(await faults(embedded, [step])) == [f"/plan/0/{path}"]


async def test_a_models_own_step_opens_no_tool_early_and_the_harness_can_replan(gateway):
    await opened(gateway, plan=PLAN)
    for _ in range(2):  # The second is held to the harness's plan too, and not to the first.
        state = await done(gateway, "gate_plan", plan=[{"id": "early", "tools": ["pay"]}])
        assert [(step["id"], step["tools"]) for step in state["open"]] == [("reserve", ["reserve"]), ("early", [])]
        assert await gateway.outcome("pay", run="r") == "denied"
    await opened(gateway, plan=[{"id": "ship", "tools": ["ship"]}])
    await done(gateway, "ship")


async def test_a_child_run_is_bound_by_every_plan_above_it(gateway):
    await opened(gateway, plan=PLAN, constraints="Be brief.")
    assert (await opened(gateway, "child", parent="r"))["constraints"] == ["Be brief."]
    await opened(gateway, "grandchild", parent="child")
    assert "parent run's plan" in (await faults(gateway, [{"id": "a", "tools": ["ship"]}], "child"))["/plan/0/tools/0"]
    await done(gateway, "gate_plan", "child", plan=[{"id": "a", "tools": ["pay"]}])
    assert 'the parent run "r"' in (await gateway.error("pay", run="grandchild"))["message"]
    await done(gateway, "gate_finish_step", id="reserve")
    await done(gateway, "pay", "grandchild")


async def test_a_harness_finishes_steps_with_no_grant(start, store, api):
    gateway = await start(*TOOLS, **store)
    await opened(gateway, plan=PLAN)
    assert "gate_" not in (await gateway.error("pay", run="r"))["next_step"]
    api.next("/look", {"held": False}, {"held": True})
    assert (await gateway.runs("POST", "/r/finish_step", {"id": "reserve"})).json()["error"]["code"] == "invalid_output"
    assert open_ids((await gateway.runs("POST", "/r/finish_step", {"id": "reserve"})).json()["plan"]) == ["pay"]


async def test_policy_can_demand_a_plan_and_hold_it_for_a_person(start, store):
    rules = [
        {"id": "plan-first", "decision": "deny", "effects": ["idempotent", "irreversible"], "when": "!run.planned"},
        {"id": "review", "decision": "require_approval", "tools": ["gate_plan"], "when": "!run.planned"},
        {"id": "payments", "decision": "require_approval", "tools": ["pay"]},
    ]
    gateway = await start(*TOOLS, rules=RULES + rules, **store)
    assert [(await gateway.error("reserve", run=run))["rule"] for run in ("r", None)] == ["plan-first"] * 2
    await faults(gateway, [{"id": "a", "tools": ["nothing"]}])
    assert (await gateway.admin("GET", "/approvals")).json()["approvals"] == []

    held = await gateway.error("gate_plan", {"plan": PLAN}, run="r")
    (await gateway.admin("POST", f"/approvals/{held['approval_id']}/approve")).raise_for_status()
    assert (await done(gateway, "gate_plan", plan=PLAN))["needs_approval"] == ["pay"]
    await opened(gateway, "child", parent="r")
    await done(gateway, "reserve", "child")


async def test_replicas_share_a_plan_and_racing_finishes_all_count(start, redis_store):
    one, two = [await start(*TOOLS, rules=RULES, store=redis_store) for _ in range(2)]
    await opened(one, plan=[*({"id": each} for each in "abcd"), {**PAY, "needs": list("abcd")}])
    assert await two.outcome("pay", run="r") == "denied"
    await asyncio.gather(
        *(done(at, "gate_finish_step", id=each) for at, each in zip([one, two] * 2, "abcd", strict=True))
    )
    await done(two, "pay")


async def test_a_plan_lives_as_long_as_its_run(gateway, clock):
    await opened(gateway, plan=PLAN)
    for _ in range(3):
        clock.time += 20 * 86_400
        await done(gateway, "reserve")
    await done(gateway, "gate_finish_step", id="reserve")


async def test_a_thousand_steps_give_short_answers_and_more_are_refused(gateway):
    chain = [{**RESERVE, "id": f"s{n}", "needs": [f"s{n - 1}"] if n else []} for n in range(1001)]
    assert list(await faults(gateway, chain)) == ["/plan"]
    assert (
        '"s0" needs "s999"'
        in (await faults(gateway, [{"id": "s0", "needs": ["s999"]}, *chain[1:1000]]))["/plan/1/needs"]
    )
    await opened(gateway, plan=chain[:1000])
    assert len(str(await done(gateway, "gate_finish_step", id="s0"))) < 1000


DOUBLING = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}


@pytest.mark.parametrize(
    ("costly", "words"),
    [
        ({"$ref": "#/$defs/d0", "$defs": DOUBLING}, "over 1,000 values"),
        ({"items": {"$ref": "#"}}, "refers to itself"),
        ({"$ref": "other.json"}, "not in this schema"),
        ({"unevaluatedProperties": False}, "cannot use"),
        ({"pattern": "(\\p{L}{100}){100}"}, "too slow"),
    ],
)
async def test_a_costly_schema_is_refused(embedded, costly, words):
    assert words in (await faults(embedded, [{"id": "a", "output_schema": costly}]))["/plan/0/output_schema"]


async def test_a_costly_condition_fails_its_step(embedded, api):
    api.always("/look", list(range(2000)))
    check = {"tool": "look", "expect": "result.all(a, result.all(b, result.all(c, a + b + c >= 0)))"}
    await done(embedded, "gate_plan", plan=[{"id": "a", "check": check}])
    assert "cannot be tested" in (await embedded.error("gate_finish_step", {"id": "a"}, run="r"))["message"]


async def test_constraints_only_grow_and_are_restated_with_the_goal(embedded):
    await opened(embedded, goal="Tidy.", constraints=["Ask first."], budget={"calls": 0})
    assert (await opened(embedded, constraints=["No pay.", "Ask first."]))["constraints"] == ["Ask first.", "No pay."]
    assert (await embedded.error("look", run="r"))["next_step"].endswith("(1) Ask first. (2) No pay.")
    assert (await embedded.runs("POST", body={"id": "r", "constraints": ["x" * 4000]})).status_code == 413


async def test_a_usage_note_is_recorded(embedded):
    for usage in ({"tokens": 5, "note": "Chose the cheap lamp."}, {"tokens": 1}):
        state = (await embedded.runs("POST", "/r/usage", usage)).json()
    assert state["usage"]["tokens"] == 6
    noted = {"agent": "alice", "run_id": "r", "note": "Chose the cheap lamp.", "tokens": 5, "cost": 0}
    assert events(embedded, "run_note") == [noted]


async def test_a_plan_works_over_mcp(start, api):
    refund = {
        "id": "refund",
        "goal": "Refund the order in full.",
        "input": {"order_id": 1042},
        "tools": ["refund"],
        "output_schema": {"type": "object", "required": ["refund_id"]},
        "check": {"tool": "get_order", "args": {"order_id": 1042}, "expect": "result.status == 'refunded'"},
    }
    plan = [refund, {"id": "tell", "goal": "Mail the customer.", "tools": ["send_mail"], "needs": ["refund"]}]
    gateway = await start(tool("get_order"), tool("refund", "POST"), tool("send_mail", "POST"), rules=RULES)
    api.always("/get_order", {"status": "refunded"})
    async with gateway.mcp(path="/runs/r/mcp") as client:
        assert not (await client.call_tool("gate_plan", {"plan": plan})).is_error
        assert "Refund the order in full." in (await client.call_tool("send_mail", {})).content[0].text
        await client.call_tool("gate_finish_step", {"id": "refund", "output": {"refund_id": "R1"}})
        assert not (await client.call_tool("send_mail", {})).is_error


async def test_the_rollback_that_a_failure_offers_returns_to_the_last_finished_step(start, store, api, clock):
    undoing = {"id": "undoing", "decision": "allow", "agents": ["*"], "tools": ["gate_rollback"]}
    gateway = await start(*TOOLS, rules=[*RULES, undoing], **store)
    api.always("/look", {"held": False})
    await opened(gateway, plan=[{"id": "first", "tools": ["reserve"]}, {**RESERVE, "needs": ["first"]}])
    await done(gateway, "reserve", n=1)
    await done(gateway, "gate_finish_step", id="first")
    clock.time -= 5  # As on a replica whose clock is behind.
    second = (await gateway.call("reserve", {"n": 2}, run="r"))["call_id"]
    clock.time += 5
    error = await gateway.error("gate_finish_step", {"id": "reserve"}, run="r")
    assert 'call gate_rollback with {"to":"first"}' in error["next_step"]
    assert [each["call_id"] for each in (await done(gateway, "gate_rollback", to="first"))["undone"]] == [second]
    assert open_ids((await done(gateway, "gate_status"))["plan"]) == ["reserve"]

    assert len((await done(gateway, "gate_rollback"))["undone"]) == 1
    assert open_ids((await done(gateway, "gate_status"))["plan"]) == ["first"]


async def test_a_childs_rollback_reopens_only_the_parents_steps_that_built_on_it(embedded):
    await opened(embedded, plan=[{"id": "before"}, {"id": "after", "tools": ["reserve"]}])
    await opened(embedded, "child", parent="r")
    await done(embedded, "gate_finish_step", id="before")
    await done(embedded, "reserve", "child")
    await done(embedded, "gate_finish_step", "child", id="after")
    (await embedded.runs("POST", "/child/rollback")).raise_for_status()
    assert (await done(embedded, "gate_status"))["plan"]["finished"] == ["before"]


UNDOING = {"id": "undoing", "decision": "allow", "agents": ["*"], "tools": ["gate_rollback"]}


async def test_a_models_finished_step_never_becomes_the_harnesss(start):
    gateway = await start(*TOOLS, rules=[*RULES, UNDOING])
    await opened(gateway, plan=PLAN)
    await done(gateway, "gate_plan", plan=[{"id": "early", "tools": ["pay"]}])
    await done(gateway, "gate_finish_step", id="early")
    await opened(gateway, plan=PLAN)
    await done(gateway, "gate_rollback")
    assert "early" in open_ids((await done(gateway, "gate_status"))["plan"])
    assert await gateway.outcome("pay", run="r") == "denied"


async def test_a_harness_can_send_its_plan_again_after_a_model_tightened_a_step(embedded):
    await opened(embedded, plan=PLAN)
    await done(embedded, "gate_plan", plan=[{**RESERVE, "attempts": 1}])
    await done(embedded, "gate_finish_step", id="reserve")
    assert open_ids((await opened(embedded, plan=PLAN))["plan"]) == ["pay"]


async def test_true_does_not_pass_for_one_in_a_harnesss_step(embedded):
    await opened(embedded, plan=[{"id": "a", "output_schema": {"const": 1}}])
    assert list(await faults(embedded, [{"id": "a", "output_schema": {"const": True}}])) == ["/plan/0/output_schema"]


@pytest.mark.parametrize(
    ("rules", "outcome"),
    [
        ([{"decision": "allow", "agents": ["*"], "tools": ["*"], "when": "run.planned"}], "denied"),
        ([*RULES, {"decision": "deny", "tools": ["gate_*"], "when": "!run.planned"}], "denied"),
        ([*RULES, {"decision": "require_approval", "tools": ["*_plan"], "when": "!run.planned"}], "approval_required"),
        ([*RULES, {"decision": "deny", "when": "!run.planned || run.id == 'r'"}], "denied"),
        ([*RULES, {"decision": "deny", "tools": ["*"], "when": "!run.planned"}], "success"),
        ([*RULES, {"decision": "deny", "effects": ["idempotent"], "when": "run.planned"}], "success"),
    ],
)
async def test_a_first_plan_is_excused_only_from_a_blanket_demand_for_one(start, rules, outcome):
    gateway = await start(*TOOLS, rules=[{"id": "under-test"} | rule for rule in rules])
    assert await gateway.outcome("gate_plan", {"plan": [{"id": "a"}]}, run="r") == outcome


async def test_faults_of_shape_are_told_with_the_others(embedded):
    plan = [
        {"id": "a", "attempts": 99, "tools": ["resrve"]},
        {"goal": "It has no id.", "tools": ["nothing"]},
        7,
        {"id": "c", "needs": ["a", "nowhere"], "check": {"args": {}}},
    ]
    expected = {"/plan/0/attempts", "/plan/0/tools/0", "/plan/1/id", "/plan/1/tools/0", "/plan/2"}
    expected |= {"/plan/3/needs/1", "/plan/3/check/tool"}
    assert (await faults(embedded, plan)).keys() == expected
    error = (await embedded.runs("POST", body={"id": "other", "plan": plan})).json()["error"]
    assert {each["path"] for each in error["violations"]} == expected


@pytest.mark.parametrize("slow", ["reserve", "look"])
async def test_a_step_does_not_end_while_its_write_could_change_what_was_checked(gateway, api, slow):
    reached = asyncio.Event()

    async def held_back(_):
        reached.set()
        await api.released.wait()
        return {"held": True}

    await opened(gateway, plan=PLAN)
    await opened(gateway, "child", parent="r")
    await done(gateway, "gate_plan", plan=[{"id": "cover", "tools": ["reserve"]}])
    api.next(f"/{slow}", held_back)
    calls = [gateway.outcome("reserve", run="child"), gateway.outcome("gate_finish_step", {"id": "reserve"}, run="r")]
    first, second = calls if slow == "reserve" else calls[::-1]
    begun = asyncio.create_task(first)
    await reached.wait()
    meanwhile = await second
    api.release()
    outcomes = [await begun, meanwhile]
    assert outcomes == (["success", "in_progress"] if slow == "reserve" else ["in_progress", "success"])
    assert events(gateway, "step_failed") == []
    assert "pay" in open_ids(await done(gateway, "gate_finish_step", id="reserve"))


async def test_a_write_in_doubt_needs_a_check_or_a_repeat(gateway, api):
    await opened(gateway, plan=[{"id": "a", "tools": ["ship"]}, {"id": "b", "tools": ["pay"]}])
    for name, step in (("ship", "a"), ("pay", "b")):
        api.always(f"/{name}", DROP)
        assert (await gateway.error(name, run="r"))["executed"] == "unknown"
        assert "may not have taken" in (await gateway.error("gate_finish_step", {"id": step}, run="r"))["message"]
    api.always("/ship", {})
    await done(gateway, "ship")
    await done(gateway, "gate_finish_step", id="a")
    await done(gateway, "gate_plan", plan=[{"id": "b", "tools": ["pay"], "check": HELD}])
    assert (await done(gateway, "gate_finish_step", id="b"))["unfinished"] == 0


async def test_a_step_can_check_a_deletion(embedded, api):
    await opened(embedded, plan=[{"id": "a", "check": {"tool": "look", "expect": "result == null"}}])
    assert await embedded.outcome("gate_finish_step", {"id": "a"}, run="r") == "invalid_output"
    api.always("/look", 404)
    await done(embedded, "gate_finish_step", id="a")


async def test_a_run_is_not_completed_with_a_step_of_its_harness_unfinished(embedded):
    await opened(embedded, plan=PLAN)
    assert (await embedded.runs("PATCH", "/r", {"status": "completed"})).status_code == 409
    assert "has ended" in (await embedded.runs("PATCH", "/r", {"status": "failed"})).json()["plan"]["next_step"]
    await done(embedded, "gate_plan", "own", plan=PLAN)
    assert (await embedded.runs("PATCH", "/own", {"status": "completed"})).status_code == 200
