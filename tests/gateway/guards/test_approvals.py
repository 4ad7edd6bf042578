import asyncio

import pytest

from tests.support.gateway import ALLOW_ALL, tool

HOLD = {"id": "ask-first", "decision": "require_approval", "tools": ["refund"], "message": "Refunds need a person."}
REFUND = tool("refund", "POST", retry={"attempts": 1})
FIVE = {"amount": 5}


@pytest.fixture
async def gateway(start):
    return await start(REFUND, rules=[ALLOW_ALL, HOLD])


async def approved(gateway, arguments=FIVE):
    approval_id = (await gateway.error("refund", arguments, run="r"))["approval_id"]
    assert (await gateway.admin("POST", f"/approvals/{approval_id}/approve", who="approver")).status_code == 200
    return approval_id


async def edit(gateway, *, tools=(REFUND,), rules=(ALLOW_ALL, HOLD)):
    gateway.write("tools/tools.json", tools)
    gateway.write("policies/policy.json", {"rules": rules})
    await gateway.reload()


async def test_asking_again_gives_the_same_id_and_is_no_loop(gateway, api):
    errors = [await gateway.error("refund", {**FIVE, "password": "hunter22"}, run="r") for _ in range(8)]
    assert {(error["code"], error["approval_id"]) for error in errors} == {
        ("approval_required", errors[0]["approval_id"])
    }
    assert "Refunds need a person." in errors[0]["message"]
    [waiting] = (await gateway.admin("GET", "/approvals", who="auditor")).json()["approvals"]
    assert (waiting["id"], waiting["agent"], waiting["tool"]) == (errors[0]["approval_id"], "alice", "refund")
    assert waiting["arguments"] == {"amount": 5, "password": "[redacted]"}
    assert api.received == []


async def test_approve_restart_and_send_twice_at_once_is_one_execution(gateway, api):
    approval_id = await approved(gateway)
    await gateway.restart()
    outcomes = await asyncio.gather(*(gateway.outcome("refund", FIVE, run="r") for _ in range(10)))
    assert sorted(outcomes) == ["approval_required"] * 9 + ["success"]
    assert len(api.received) == 1
    [record] = gateway.audit(outcome="success")
    assert (record["approval_id"], record["approved_by"]) == (approval_id, "approver")
    assert ("approver", "approve") in [(event["operator"], event["action"]) for event in gateway.events()]


@pytest.mark.parametrize(
    ("arguments", "options"), [({"amount": 500}, {}), (FIVE, {"run": "x"}), (FIVE, {"agent": "bob"})]
)
async def test_another_call_needs_its_own_approval(gateway, arguments, options):
    approval_id = await approved(gateway)
    assert (await gateway.error("refund", arguments, **{"run": "r", **options}))["approval_id"] != approval_id


async def test_an_approval_does_not_outlive_the_tools_definition(gateway, api):
    await approved(gateway)
    await edit(gateway, tools=[tool("refund", "POST", "/refund-everything")])
    assert await gateway.outcome("refund", FIVE, run="r") == "approval_required"


async def test_policy_is_checked_again_on_use(gateway, api):
    await approved(gateway)
    await edit(gateway, rules=[{**ALLOW_ALL, "when": "args.amount < 5"}, HOLD])
    assert await gateway.outcome("refund", FIVE, run="r") == "denied"


async def test_an_approval_expires(gateway, clock):
    approval_id = await approved(gateway)
    clock.advance(3601)
    assert (await gateway.error("refund", FIVE, run="r"))["approval_id"] != approval_id
    assert (await gateway.admin("POST", f"/approvals/{approval_id}/approve")).status_code == 404


async def test_a_call_that_did_not_run_keeps_its_approval(gateway, api):
    await approved(gateway)
    api.next("/refund", 429)
    outcomes = [await gateway.outcome("refund", FIVE, run="r") for _ in range(3)]
    assert outcomes == ["upstream_failed", "success", "approval_required"]


async def test_a_rejection_reaches_the_agent_with_its_reason_and_is_final(gateway):
    approval_id = await approved(gateway)
    await gateway.admin("POST", f"/approvals/{approval_id}/reject", {"reason": "Wrong order."})
    error = await gateway.error("refund", FIVE, run="r")
    assert (error["code"], error["message"][-12:]) == ("denied", "Wrong order.")
    assert (await gateway.admin("POST", f"/approvals/{approval_id}/approve")).status_code == 409


async def test_an_approval_that_is_given_back_does_not_undo_a_later_rejection(gateway, api):
    await approved(gateway)

    async def reject_a_repeat(_):
        repeat = await gateway.error("refund", FIVE, run="r")
        await gateway.admin("POST", f"/approvals/{repeat['approval_id']}/reject")
        return 429

    api.next("/refund", reject_a_repeat)
    assert [await gateway.outcome("refund", FIVE, run="r") for _ in range(2)] == ["upstream_failed", "denied"]


@pytest.mark.parametrize(("who", "status"), [("alice", 401), ("auditor", 403)])
async def test_neither_the_agent_nor_an_auditor_can_approve(gateway, who, status):
    approval_id = (await gateway.error("refund", FIVE))["approval_id"]
    assert (await gateway.admin("POST", f"/approvals/{approval_id}/approve", who=who)).status_code == status
    assert await gateway.outcome("refund", FIVE) == "approval_required"


async def test_an_approval_rule_grants_nothing(start):
    assert await (await start(REFUND, rules=[HOLD])).outcome("refund", FIVE) == "denied"


async def test_one_agent_cannot_flood_the_inbox(gateway):
    outcomes = [await gateway.outcome("refund", {"amount": n}) for n in range(101)]
    assert outcomes == ["approval_required"] * 100 + ["rate_limited"]
    assert await gateway.outcome("refund", FIVE, agent="bob") == "approval_required"


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": "login password='; rm -rf /srv'"},
        {"command": "DELETE FROM users WHERE token = token"},
        {"command": '{"secret": "rm -rf /srv"}'},
        {"command": "echo -----BEGIN PRIVATE KEY----- ; reboot"},
        {"command": "drop production", "password": "drop production"},
    ],
)
async def test_redaction_hides_no_part_of_a_command_from_the_approver_alone(gateway, arguments):
    await gateway.error("refund", {**arguments, "note": "use ghp_" + "a" * 30}, run="r")
    [shown], [audited] = [
        (await gateway.admin("GET", "/approvals", who=who)).json()["approvals"] for who in ("approver", "auditor")
    ]
    hidden = {"password": "[redacted]"} if "password" in arguments else {}
    assert shown["arguments"] == {**arguments, **hidden, "note": "use [redacted]"}
    assert "[redacted]" in audited["arguments"]["command"]
    await gateway.admin("POST", f"/approvals/{shown['id']}/approve")
    assert [event["detail"]["arguments"] for event in gateway.events()] == [audited["arguments"]] * 2


async def test_the_record_names_the_rule_that_granted_the_call_the_one_that_held_it_and_the_person(gateway):
    await approved(gateway)
    await gateway.call("refund", FIVE, run="r")
    sent = gateway.audit()[-1]
    assert (sent["allowed_by"], sent["rule"], sent["approved_by"]) == ("everything", "ask-first", "approver")


@pytest.mark.parametrize(
    ("limit", "code"),
    [
        ({"per": "run", "sum": {"of": "args.amount", "max": 4}}, "budget_exceeded"),
        ({"per": "agent", "calls": 0, "window": "1d"}, "rate_limited"),
    ],
)
async def test_nobody_is_asked_about_a_call_that_a_limit_would_refuse(start, limit, code):
    gateway = await start(REFUND, rules=[ALLOW_ALL, HOLD], policy={"limits": [{"id": "cap", **limit}]})
    error = await gateway.error("refund", FIVE, run="r")
    assert (error["code"], error["rule"], "approval_id" in error) == (code, "cap", False)
    assert (await gateway.admin("GET", "/approvals")).json()["approvals"] == []


async def test_asking_spends_nothing(start):
    gateway = await start(REFUND, rules=[ALLOW_ALL, HOLD], policy={"limits": [{"id": "one", "per": "run", "calls": 1}]})
    await gateway.error("refund", FIVE, run="r")
    await approved(gateway)
    assert await gateway.outcome("refund", FIVE, run="r") == "success"


async def test_nobody_is_asked_about_a_call_that_would_be_refused_as_a_loop(gateway):
    for _ in range(3):
        await approved(gateway)
        await gateway.call("refund", FIVE, run="r")
    assert await gateway.outcome("refund", FIVE, run="r") == "loop_detected"
    assert (await gateway.admin("GET", "/approvals")).json()["approvals"] == []


async def test_refused_repeats_leave_room_to_ask_for_an_approval(start):
    rules = [ALLOW_ALL, {"id": "ask", "decision": "require_approval", "tools": ["held"]}]
    gateway = await start(tool("pay", "POST", effect="irreversible"), tool("held", "POST"), rules=rules)
    for number in range(100):
        outcomes = [await gateway.outcome("pay", {"n": number}, run=f"r{number}") for _ in range(2)]
        assert outcomes == ["success", "duplicate_call"]
    assert await gateway.outcome("held") == "approval_required"
