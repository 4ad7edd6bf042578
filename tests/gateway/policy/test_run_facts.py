import pytest

from tests.support.gateway import ALLOW_ALL, tool

TOOLS = [tool("browse", labels=["web"]), tool("mail", "POST"), tool("lookup"), tool("refund", "POST")]
NO_MAIL = {"id": "no-mail-after-web", "decision": "deny", "tools": ["mail"], "when": "'web' in run.labels"}
LOOK_FIRST = {"id": "look-first", "decision": "deny", "tools": ["refund"], "when": "!('lookup' in run.succeeded)"}


@pytest.fixture
async def gateway(start):
    return await start(*TOOLS, rules=[ALLOW_ALL, NO_MAIL, LOOK_FIRST])


async def test_no_mail_after_the_web_even_if_that_call_failed_or_long_ago(gateway, api, clock):
    assert await gateway.outcome("mail", run="r") == "success"
    api.next("/browse", 404)
    await gateway.call("browse", run="r")
    clock.advance(20 * 86_400)
    await gateway.restart()
    assert (await gateway.outcome("mail", run="r"), await gateway.outcome("mail", run="other")) == ("denied", "success")


async def test_the_implicit_run_keeps_labels_for_an_hour(gateway, clock):
    await gateway.call("browse")
    clock.advance(3599)
    assert await gateway.outcome("mail") == "denied"
    clock.advance(20)
    assert await gateway.outcome("mail") == "success"


async def test_a_refund_only_after_a_lookup_that_worked(gateway, api):
    api.next("/lookup", 404)
    for expected in ("denied", "success"):
        await gateway.call("lookup", run="r")
        assert await gateway.outcome("refund", run="r") == expected


async def test_earlier_steps_cannot_be_read_without_a_run_id(gateway):
    await gateway.call("lookup")
    assert "Send a run id" in (await gateway.error("refund"))["message"]


async def test_a_shadow_rule_decides_nothing_and_is_recorded(start):
    rules = [
        {**ALLOW_ALL, "tools": ["mail"]},
        {"id": "try-deny", "decision": "deny", "tools": ["mail"], "when": "args.to == 'x'", "shadow": True},
        {**ALLOW_ALL, "id": "try-allow", "tools": ["lookup"], "shadow": True},
    ]
    gateway = await start(*TOOLS, rules=rules)
    calls = [("mail", {"to": "x"}), ("mail", {"to": "y"}), ("lookup", {})]
    assert [await gateway.outcome(*call) for call in calls] == ["success", "success", "denied"]
    assert [record["shadow"] for record in gateway.audit()] == [
        [{"rule": "try-deny", "decision": "deny", "verdict": "deny"}],
        [],
        [{"rule": "try-allow", "decision": "allow", "verdict": "allow"}],
    ]
