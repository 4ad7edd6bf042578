import pytest

from callgate_gateway.analysis.review.story import TimelineStep
from tests.support.gateway import ALLOW_ALL, tool

HOLD = {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]}


def told(story):
    return [entry.call.outcome if isinstance(entry, TimelineStep) else entry.action for entry in story.timeline]


async def test_calls_and_events_are_in_order_with_the_goal_parent_and_status(start, story):
    gateway = await start(tool("refund", "POST"), rules=[ALLOW_ALL, HOLD])
    await gateway.runs("POST", body={"id": "top"})
    await gateway.runs("POST", body={"id": "r", "goal": "Refund it. password=hunter2222", "parent": "top"})
    approval = (await gateway.error("refund", run="r"))["approval_id"]
    await gateway.call("refund", run="r", agent="bob")
    await gateway.admin("POST", f"/approvals/{approval}/approve", who="approver")
    await gateway.call("refund", run="r")
    await gateway.runs("PATCH", "/r", {"status": "completed"})

    read = story(gateway)
    assert told(read) == ["run_opened", "approval_required", "approval_requested", "approve", "success", "run_ended"]
    assert (read.goal, read.parent, read.status) == ("Refund it. password=[redacted]", "top", "completed")
    assert read.steps[1].call.approved_by == "approver"
    assert story(gateway, "other").timeline == []


async def test_a_repeat_names_its_first_step_and_says_whether_the_answer_changed(start, api, story):
    gateway = await start(tool("read"))
    api.next("/read", {"v": 1}, {"v": 1}, {"v": 1}, {"v": 2})
    for arguments in ({"a": 1, "b": 2}, {"a": 2}, {"b": 2, "a": 1}, {"a": 1, "b": 2}):
        await gateway.call("read", arguments, run="r")
    repeats = [(step.repeat_of, step.same_answer) for step in story(gateway).steps]
    assert repeats == [(None, False), (None, False), (1, True), (1, False)]


async def test_only_the_latest_steps_and_their_events_can_be_read(start, story):
    gateway = await start(tool("refund", "POST"), rules=[ALLOW_ALL, HOLD])
    await gateway.runs("POST", body={"id": "r", "goal": "Refund them all."})
    ids = [(await gateway.call("refund", {"n": n}, run="r"))["call_id"] for n in range(4)]

    latest = story(gateway, last=2)
    assert told(latest) == ["approval_required", "approval_requested"] * 2
    assert ([step.call.call_id for step in latest.steps], latest.has_earlier) == (ids[2:], True)
    assert latest.goal == "Refund them all."
    earlier = story(gateway, last=2, before=ids[2])
    assert told(earlier) == ["run_opened", *told(latest)]
    assert (earlier.has_earlier, earlier.length) == (False, 4)


@pytest.mark.parametrize(("scope", "name"), [("all", None), ("agent", "alice"), ("tool", "read"), ("upstream", "api")])
async def test_a_halt_is_in_the_story_of_each_run_that_it_stopped(start, story, scope, name):
    gateway = await start(tool("read"))
    await gateway.call("read", run="spared")
    await gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"})
    halt = (await gateway.admin("POST", "/halts", {"scope": scope, "name": name})).json()
    await gateway.call("read", run="r")
    await gateway.admin("DELETE", f"/halts/{halt['id']}")
    await gateway.call("read", run="spared")
    assert told(story(gateway)) == ["halt", "halted", "resume"]
    assert told(story(gateway, "spared")) == ["success", "success"]


async def test_a_run_is_paused_until_it_is_resumed(start, api, story):
    gateway = await start(tool("read"), policy={"pauses": [{"id": "stuck", "agents": ["alice"], "failures": 1}]})
    api.next("/read", 404)
    await gateway.call("read", run="r")
    assert story(gateway).status == "paused"
    await gateway.admin("POST", "/runs/resume", {"agent": "alice", "run": "r"})
    assert (story(gateway).status, told(story(gateway))) == (None, ["tool_error", "run_paused", "resume_run"])
