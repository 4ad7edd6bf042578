import pytest

from callgate_gateway.audit.causes import CAUSES
from callgate_gateway.audit.filters import OUTCOMES
from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, schema, tool
from tests.support.http_service import HANG

TOOLS = (
    tool("read", input_schema=schema(n={"type": "integer"}), alternatives=["spare"]),
    tool("spare"),
    tool("other"),
    tool("live", fallback="spare"),
    tool("slow", timeout="50ms"),
    *(tool(name, "POST") for name in ("wipe", "refund", "send")),
)
RULES = (
    ALLOW_ALL,
    ALLOW_BUILTIN,
    {"id": "never", "decision": "deny", "tools": ["wipe"]},
    {"id": "too-much", "decision": "deny", "tools": ["refund", "send"], "when": "has(args.big)"},
    {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]},
)
POLICY = {"limits": [{"id": "one-send", "per": "run", "tools": ["send"], "calls": 1}]}
WRONG = ("read", {"n": "many"})


@pytest.fixture
async def gateway(start):
    return await start(*TOOLS, rules=RULES, policy=POLICY)


async def play(gateway, calls):
    for call in calls:
        await gateway.call(*((call,) if isinstance(call, str) else call), run="r")


@pytest.mark.parametrize(
    ("answers", "calls", "expected"),
    [
        ({}, ["other", WRONG, "other"], (2, "agent", "arguments")),
        ({}, [WRONG] * 5, (1, "agent", "arguments")),
        ({}, [WRONG, "read"], None),
        ({}, [WRONG, "wipe", "read"], (2, "policy", "denied")),
        ({"/read": 503}, [WRONG, "read"], (2, "environment", "outage")),
        ({"/read": 503}, ["read", WRONG, "other"], (2, "agent", "arguments")),
        ({"/read": 503}, ["read", "spare"], None),
        ({"/live": 503}, ["live"], None),
        ({"/live": 503, "/spare": 503}, ["live"], (1, "environment", "outage")),
        ({"/slow": HANG}, ["slow"], (1, "environment", "timeout")),
        ({"/read": 404}, ["read"], (1, "agent", "rejected by the tool")),
        ({"/read": 401}, ["read"], (1, "environment", "credentials")),
        ({}, ["raed", "other"], (1, "agent", "unknown tool")),
        ({}, ["raed", "read"], None),
        ({}, ["read"] * 4 + ["gate_status"], (4, "agent", "loop")),
        ({}, ["read"] * 4 + ["other"], None),
        ({}, ["refund", "other"], (1, "policy", "approval")),
        ({}, [("refund", {"big": 1}), "refund"], (2, "policy", "approval")),
        ({}, ["refund", ("refund", {"big": 1})], (2, "policy", "denied")),
        ({}, ["send", ("send", {"big": 1}), ("send", {"n": 2})], (3, "budget", "budget spent")),
        ({}, ["send", ("send", {"n": 2})], (2, "budget", "budget spent")),
    ],
)
async def test_the_latest_failure_that_stands_is_classed(gateway, api, story, answers, calls, expected):
    for path, answer in answers.items():
        api.always(path, answer)
    await play(gateway, calls)
    found = story(gateway).diagnosis
    assert (found and (found.step, found.category, found.cause)) == expected


async def test_the_evidence_has_the_rule_and_how_the_last_try_went(gateway, story):
    approval = (await gateway.error("refund", run="r"))["approval_id"]
    await gateway.admin("POST", f"/approvals/{approval}/reject", {"reason": "Too much."})
    await play(gateway, ["refund"])
    found = story(gateway).diagnosis
    assert (found.rule, found.evidence[1]) == ("ask-first", "Decided by ask-first.")
    assert found.evidence[2].startswith("It failed 2 times, last with denied.")
    assert found.evidence[2].endswith("Too much.")


@pytest.mark.parametrize(
    ("calls", "status", "cause"), [(["wipe"], "completed", None), (["wipe"], "failed", "denied"), ([], "failed", None)]
)
async def test_a_completed_run_has_recovered_and_calls_after_the_end_are_no_cause(gateway, story, calls, status, cause):
    await play(gateway, ["other", *calls])
    await gateway.runs("PATCH", "/r", {"status": status})
    assert await gateway.outcome("read", run="r") == "halted"
    found = story(gateway).diagnosis
    assert (found and found.cause) == cause


@pytest.mark.parametrize(("scope", "name", "cause"), [("agent", "alice", None), ("tool", "read", "halted")])
async def test_other_work_gets_past_an_agents_halt_but_not_a_tools(gateway, story, scope, name, cause):
    halt = (await gateway.admin("POST", "/halts", {"scope": scope, "name": name})).json()
    await play(gateway, ["read"])
    await gateway.admin("DELETE", f"/halts/{halt['id']}")
    await play(gateway, ["other"])
    found = story(gateway).diagnosis
    assert (found and found.cause) == cause


def test_every_failure_has_a_class():
    assert set(OUTCOMES) - set(CAUSES) == {"success", "running", "input_required"}
