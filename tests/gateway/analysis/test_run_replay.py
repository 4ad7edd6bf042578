"""callgate runs replay, on the logs of real gateways."""

import json

import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool
from tests.support.http_service import DROP
from tests.support.mcp_server import stdio_command

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
READ = tool("read", input_schema=schema(id=NUMBER, password=TEXT), retry={"backoff": 0.001})
PAY = tool("pay", "POST", input_schema=schema(["amount"], amount=NUMBER, desk=TEXT))
RULES = [ALLOW_ALL, ALLOW_BUILTIN]
LARGE = {"id": "large", "decision": "require_approval", "tools": ["pay"], "when": "args.amount > 100"}


@pytest.fixture
def replay(callgate, api):
    async def replay(gateway, tools=None, *words, run="r", **policy):
        if tools is not None:
            gateway.write("tools/tools.json", tools)
            gateway.write("policies/policy.json", {"rules": RULES, **policy})
            gateway.write("tools/edited.json", "[]")
        received, recorded = len(api.received), len(gateway.audit())
        ran = await callgate("runs", "replay", run, *(words or ["--json"]), "-c", gateway.config)
        assert (len(api.received), len(gateway.audit())) == (received, recorded)
        return ran if words else ran.json

    return replay


def first(found):
    difference = found["first_difference"]
    return difference and (difference["step"], " ".join(difference["reasons"]))


async def test_each_kind_of_edit_shows_at_the_step_that_it_changes(start, replay, api):
    gateway = await start(READ, PAY, rules=RULES)
    api.always("/read", {"email": "ann@example.com"})
    api.next("/read", 503)
    for name, arguments in [("read", {"id": 1}), ("pay", {"amount": "500"}), ("pay", {}), *[("read", {"id": 2})] * 3]:
        await gateway.call(name, arguments, run="r")
    same = await replay(gateway, [READ, PAY])
    assert (same["same"], same["first_difference"], same["unknown"]) == (6, None, [])
    assert same["version"] not in same["recorded_versions"]

    edits = [
        ([READ, PAY], {"rules": [*RULES, LARGE]}, 2, "approval_required by large"),
        ([READ, PAY | {"input_schema": schema(amount=NUMBER | {"maximum": 9})}], {}, 2, "/amount"),
        ([READ, PAY | {"input_schema": schema(amount=NUMBER)}], {}, 3, "would be sent"),
        ([READ, PAY | {"repair": False}], {}, 2, "repair"),
        ([READ, PAY | {"set": {"desk": "agent.name"}}], {}, 2, "other arguments: desk"),
        ([READ], {}, 2, "unknown_tool"),
        ([READ | {"expect": "result.email == ''"}, PAY], {}, 1, "invalid_output"),
        ([READ | {"retry": {"attempts": 1}}, PAY], {}, 1, "upstream_failed"),
        ([READ | {"loop": {"repeats": 2}}, PAY], {}, 6, "loop_detected"),
        ([READ, PAY | {"before": {"tool": "read", "args": {"id": "1"}}}], {}, 2, "also call read"),
        ([READ, PAY], {"limits": [{"id": "few", "per": "run", "calls": 3}]}, 5, "budget_exceeded by few"),
        ([READ, PAY], {"masks": [{"id": "mail", "tools": ["read"], "fields": ["email"]}]}, 1, "hidden by mail"),
    ]
    for tools, policy, step, words in edits:
        found = first(await replay(gateway, tools, **policy))
        assert found and found[0] == step and words in found[1], (words, found)
    ran = await replay(gateway, [READ], "--check")
    assert ran.status == 1 and "Step 2 would differ: pay" in ran.out


async def test_approvals_plans_checks_and_rollbacks_are_made_again(start, replay, api):
    steps = {
        "verify": {"tool": "read", "args": {"id": "1"}, "expect": "result != null"},
        "undo": {"tool": "refund", "args": {}},
    }
    rules = [*RULES, LARGE, ALLOW_BUILTIN | {"id": "back", "tools": ["gate_rollback"]}]
    tools = [READ, PAY | steps, tool("refund", "POST")]
    gateway = await start(*tools, rules=rules)
    plan = [{"id": "a", "goal": "Pay", "tools": ["pay"], "check": {"tool": "read", "args": {"id": 3}}}]
    (await gateway.runs("POST", "", {"id": "r", "goal": "Pay", "plan": plan})).raise_for_status()
    (await gateway.runs("POST", "", {"id": "child", "parent": "r"})).raise_for_status()
    assert await gateway.outcome("refund", {}, run="child") == "denied"
    request = (await gateway.error("pay", {"amount": 500}, run="r"))["approval_id"]
    (await gateway.admin("POST", f"/approvals/{request}/approve", {})).raise_for_status()
    api.next("/pay", DROP)
    await gateway.call("pay", {"amount": 500}, run="r")
    await gateway.call("pay", {"amount": 5}, run="r")
    (await gateway.runs("POST", "/r/finish_step", {"id": "a"})).raise_for_status()
    assert await gateway.outcome("pay", {"amount": 6}, run="r") == "denied"
    assert await gateway.outcome("gate_rollback", {}, run="r") == "success"
    await gateway.runs("PATCH", "/r", {"status": "failed"})
    assert await gateway.outcome("read", {}, run="r") == "halted"

    same = await replay(gateway, tools, rules=rules)
    assert (same["same"], same["first_difference"], same["unknown"]) == (7, None, [])
    assert (await replay(gateway, run="child"))["same"] == 1
    assert "plan would be refused" in first(await replay(gateway, [READ, tools[2]]))[1]


async def test_a_rollback_to_an_early_call_goes_the_same_way(start, replay, clock, fleet_log):
    tools = [READ, PAY | {"undo": {"tool": "refund", "args": {}}}, tool("refund", "POST")]
    rules = [*RULES, ALLOW_BUILTIN | {"id": "back", "tools": ["gate_rollback"]}]
    gateway = await start(*tools, rules=rules)
    early = (await gateway.call("read", {}, run="r"))["call_id"]
    await gateway.call("pay", {"amount": 5}, run="r")
    for n in range(70):  # Until only the log remembers that call.
        clock.time += 1
        await gateway.call("read", {"id": n}, run="r")
    assert await gateway.outcome("gate_rollback", {"to": early}, run="r") == "success"
    await gateway.stop()
    gateway.write("callgate.yaml", json.loads(gateway.config.read_text()) | fleet_log(gateway))
    same = await replay(gateway, tools, rules=rules)
    assert (same["same"], same["first_difference"], same["unknown"]) == (73, None, [])


async def test_what_the_log_hides_is_unknown_and_not_a_difference(start, replay, api):
    gateway = await start(READ, PAY, rules=RULES, audit={"max_bytes": 1024})
    api.next("/read", {}, {"text": "x" * 5000})
    await gateway.call("read", {"password": "hunter2hunter2"}, run="r")
    await gateway.call("read", {"id": 1}, run="r")
    assert (await replay(gateway))["same"] == 2

    rule = {"id": "p", "decision": "deny", "tools": ["read"], "when": "has(args.password) && args.password != 'a'"}
    found = await replay(gateway, [READ | {"expect": "size(result.text) == 5000"}, PAY], rules=[*RULES, rule])
    assert found["first_difference"] is None
    reasons = [" ".join(each["reasons"]) for each in found["unknown"]]
    assert "p reads args.password" in reasons[0] and "result that would be checked" in reasons[1]
    assert (await replay(gateway, None, "--check")).status == 1
    assert "no calls of a run" in (await replay(gateway, None, "--check", run="other")).err


async def test_a_redacted_plan_is_unknown(start, replay):
    gateway = await start(READ, rules=RULES, audit={"redact_patterns": ["look|leap"]})
    await gateway.runs("POST", "", {"id": "r", "plan": [{"id": "look"}, {"id": "leap"}]})
    await gateway.call("read", {}, run="r")
    (await gateway.runs("POST", "/r/finish_step", {"id": "look"})).raise_for_status()
    found = await replay(gateway, [READ])
    assert found["first_difference"] is None and found["unknown"]


@pytest.mark.parametrize("store", ["embedded", "redis"])
async def test_an_mcp_server_is_not_started(start, replay, tmp_path, patient, request, store):
    shared = {"store": request.getfixturevalue("redis_store")} if store == "redis" else {}
    gateway = await start(upstreams={"s": {"mcp": {"command": stdio_command()}}}, **shared)
    await gateway.until_listed("s_echo")
    assert await gateway.outcome("s_echo", {"text": "hello"}, run="r") == "success"
    await gateway.stop()
    settings, started = json.loads(gateway.config.read_text()), tmp_path / "started"
    settings["upstreams"]["s"]["mcp"]["command"] = ["touch", str(started)]
    gateway.write("callgate.yaml", settings)
    assert (await replay(gateway))["same"] == 1
    settings["upstreams"]["s"]["pin"] = False
    gateway.write("callgate.yaml", settings)
    assert "server that was not asked" in (await replay(gateway))["unknown"][0]["reasons"][0]
    assert not started.exists()
