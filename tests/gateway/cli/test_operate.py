import pytest

from tests.support.gateway import ALLOW_ALL, KEYS, tool


@pytest.fixture
async def gateway(start, callgate, monkeypatch):
    hold = {"id": "ask", "decision": "require_approval", "tools": ["refund"]}
    running = await start(tool("read"), tool("refund", "POST"), rules=[ALLOW_ALL, hold])
    monkeypatch.setenv("CALLGATE_URL", running.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
    return running


async def test_an_operator_sees_the_exact_call_and_approves_it(gateway, callgate):
    approval_id = (await gateway.error("refund", {"note": "\x1b[2J"}))["approval_id"]
    listed = (await callgate("approvals", "list")).out
    assert approval_id in listed
    assert '{"note": "\\u001b[2J"}' in listed
    assert (await callgate("approvals", "approve", approval_id, "--reason", "Checked.")).status == 0
    assert await gateway.outcome("refund", {"note": "\x1b[2J"}) == "success"
    assert (await callgate("approvals", "reject", approval_id)).failed_with(
        "already approved, by admin. The call has been made."
    )
    events = (await callgate("audit", "list", "--events", "--json", "-c", gateway.config)).json["events"]
    assert (events[-1]["operator"], events[-1]["detail"]["reason"]) == ("admin", "Checked.")


@pytest.mark.parametrize(
    "target", [[], ["--agent", "alice"], ["--tool", "read"], ["--upstream", "api"], ["--run", "r"]]
)
async def test_resume_lifts_the_halt_that_the_same_options_made(gateway, callgate, target):
    await gateway.call("read", run="r")
    await callgate("halt", *target)
    assert await gateway.outcome("read", run="r") == "halted"
    await callgate("resume", *target)
    assert await gateway.outcome("read", run="r") == "success"
    assert (await callgate("resume", *target)).status == 1


async def test_an_option_that_would_be_ignored_is_an_error(gateway, callgate):
    halt_id = (await callgate("halt", "--json")).json["id"]
    assert (await callgate("resume", halt_id, "--agent", "bob")).failed_with("not both")
    assert (await callgate("halt", "--list", "--tool", "read")).failed_with("goes alone")
    assert await gateway.outcome("read") == "halted"


async def test_a_run_that_two_agents_have_needs_its_agent(gateway, callgate):
    for agent in ("alice", "bob"):
        await gateway.call("read", run="r", agent=agent)
    assert (await callgate("halt", "--run", "r")).failed_with("alice and bob have a run")


async def test_with_nothing_held_back_diff_and_accept_say_so(gateway, callgate):
    assert (await callgate("tools", "diff")).out == (await callgate("tools", "accept")).out == "Nothing is held back.\n"


@pytest.mark.parametrize("command", [("tools", "diff"), ("tools", "accept"), ("approvals", "list")])
async def test_with_an_agents_key_a_command_says_whose_key_it_needs(gateway, callgate, monkeypatch, command):
    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
    assert (await callgate(*command)).failed_with("needs an operator's key in CALLGATE_KEY")
