import pytest

from tests.support.gateway import ALLOW_ALL, ALLOW_BUILTIN, tool


@pytest.fixture
def pausing(start):
    def pausing(**causes):
        limit = {"id": "steps", "per": "run", "tools": ["save"], "calls": 1}
        policy = {"pauses": [{"id": "stuck", "agents": ["alice"], **causes}], "limits": [limit]}
        return start(tool("read"), tool("save", "POST"), rules=[ALLOW_ALL, ALLOW_BUILTIN], policy=policy)

    return pausing


async def resume(gateway, who="admin", **more):
    return (await gateway.admin("POST", "/runs/resume", {"agent": "alice", "run": "r", **more}, who=who)).status_code


async def test_failures_in_a_row_pause_a_run_until_an_admin_resumes_it(pausing, api):
    gateway = await pausing(failures=3)
    api.next("/read", 404, 409, {}, 400, 404, 422, 404)
    answers = [await gateway.call("read", {"q": word}, run="r") for word in "abcdef"]
    assert ["paused" in str(answer.get("notes")) for answer in answers] == [False] * 5 + [True]
    await gateway.restart()
    assert await gateway.outcome("read", run="r") == "halted"
    status = (await gateway.call("gate_status", run="r"))["result"]
    assert (status["status"], status["paused"]) == ("needs_input", "3 failures in a row (stuck)")
    assert (await gateway.runs("PATCH", "/r", {"status": "running"})).status_code == 403
    await gateway.runs("POST", body={"id": "r"})
    assert await gateway.outcome("read", run="r") == "halted"
    assert (await resume(gateway, "approver"), await resume(gateway), await resume(gateway)) == (403, 200, 409)
    assert [await gateway.outcome("read", {"n": n}, run="r") for n in range(2)] == ["tool_error", "success"]
    assert [event["action"] for event in gateway.events()] == ["run_paused", "refused", "resume_run"]


async def test_repeated_loop_refusals_pause_a_run_and_restate_its_goal(pausing):
    gateway = await pausing(loops=2)
    await gateway.runs("POST", body={"id": "r", "goal": "Find the invoice."})
    answers = [await gateway.call("read", run="r") for _ in range(6)]
    assert [answer["error"]["code"] for answer in answers[3:]] == ["loop_detected", "loop_detected", "halted"]
    assert answers[3]["error"]["next_step"].endswith("Your goal: Find the invoice.")


async def test_an_overrun_pauses_a_run_and_an_admin_can_renew_its_allowance(pausing):
    gateway = await pausing(overrun=True)
    assert [await gateway.outcome("save", {"n": n}, run="r") for n in range(3)] == [
        "success",
        "budget_exceeded",
        "halted",
    ]
    await resume(gateway, renew=True)
    assert [await gateway.outcome("save", {"n": n}, run="r") for n in (3, 4)] == ["success", "budget_exceeded"]


@pytest.mark.parametrize("options", [{}, {"run": "r", "agent": "bob"}])
async def test_the_implicit_run_and_other_agents_are_never_paused(pausing, api, options):
    gateway = await pausing(failures=1)
    api.next("/read", 404)
    assert [await gateway.outcome("read", **options) for _ in range(2)] == ["tool_error", "success"]


async def test_resuming_the_child_of_a_paused_run_names_that_run(pausing):
    gateway = await pausing(failures=1)
    for body in ({"id": "parent"}, {"id": "r", "parent": "parent"}):
        await gateway.runs("POST", body=body)
    await gateway.call("missing", run="parent")
    response = await gateway.admin("POST", "/runs/resume", {"agent": "alice", "run": "r", "renew": True})
    assert 'its parent run "parent" is paused' in response.json()["error"]["message"]


async def test_a_made_up_tool_is_a_failure_even_if_it_is_named_like_a_built_in_one(pausing):
    gateway = await pausing(failures=2)
    for name in ("gate_help", "gate_status", "gate_undo"):
        await gateway.call(name, run="r")
    assert await gateway.outcome("read", run="r") == "halted"
