from callgate_gateway.analysis.review.report import compare_runs
from callgate_gateway.audit.reader import PAGE_ROWS
from tests.support.gateway import ALLOW_ALL, schema, tool

NUMBERS = {"type": "array", "items": {"type": "integer"}}
READ = tool("read", input_schema=schema(n={"type": "integer"}, ids=NUMBERS))
HOLD = {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]}


async def test_the_report_counts_what_happened(start, api, reading):
    tools = READ, tool("live", fallback="read"), tool("refund", "POST")
    gateway = await start(*tools, rules=[ALLOW_ALL, HOLD])
    api.next("/read", 503)
    api.always("/live", 503)
    await gateway.runs("POST", body={"id": "short"})
    for name, arguments in [("read", {"n": n}) for n in (1, "2", "many", 4, 5)] + [("live", {})]:
        await gateway.call(name, arguments, run="long")
    await gateway.call("read", {"ids": ["a", "b"]}, run="short")
    await gateway.call("read", run="quiet")
    approval = (await gateway.error("refund", run="short", agent="bob"))["approval_id"]
    await gateway.admin("POST", f"/approvals/{approval}/reject")
    await gateway.call("raed")
    for run, status in (("long", "completed"), ("short", "failed"), ("quiet", "failed")):
        await gateway.runs("PATCH", f"/{run}", {"status": status})

    found = reading(gateway, compare_runs)
    assert (found["runs"], found["calls"], found["unexplained_failures"]) == (4, 10, 1)
    assert found["completion"] == [
        {"min_calls": 1, "max_calls": 5, "runs": 3, "completed": 0, "failed": 2, "cancelled": 0, "open": 1},
        {"min_calls": 6, "max_calls": 20, "runs": 1, "completed": 1, "failed": 0, "cancelled": 0, "open": 0},
    ]
    assert found["first_try"] == {"calls": 9, "succeeded": 2}
    assert found["saved"] == {"calls": 3, "retry": 1, "repair": 1, "fallback": 1}
    assert {action for action, count in found["interventions"].items() if count} == {"approval_requested", "reject"}
    assert [(each["cause"], each["tool"]) for each in found["causes"]] == [
        ("arguments", "read"),
        ("approval", "refund"),
    ]
    assert found["tools"] == [{"tool": "read", "calls": 7, "invalid": 2, "rejected": 0, "repaired": 1}]
    assert [(each["path"], each["calls"]) for each in found["arguments"]] == [("/n", 2), ("/ids/*", 1)]
    assert (found["unknown_tools"], found["exact"]) == ([{"tool": "raed", "calls": 1}], True)

    alices = reading(gateway, compare_runs, agent="alice")
    assert (alices["runs"], alices["calls"], sum(alices["interventions"].values())) == (3, 9, 0)


async def test_since_takes_named_runs_whole_and_cuts_the_implicit_one(start, clock, reading):
    gateway = await start(READ)
    for run in ("old", "both", None):
        await gateway.call("read", run=run)
    clock.advance(60)
    for run in ("both", None):
        await gateway.call("read", run=run)
    found = reading(gateway, compare_runs, since=clock.now() - 1)
    assert (found["runs"], found["calls"]) == (1, 3)


async def test_each_run_is_counted_once_across_pages(start, reading):
    gateway = await start(READ)
    await gateway.call("read", run="-")  # So that a page ends between two agents' runs of one name.
    for run in [*map(str, range(PAGE_ROWS // 2 + 1)), "0", "1"]:
        for agent in ("alice", "bob"):
            await gateway.call("read", run=run, agent=agent)
    found = reading(gateway, compare_runs)
    assert (found["runs"], found["calls"]) == (PAGE_ROWS + 3, PAGE_ROWS + 7)


async def test_invented_names_are_forgotten_and_the_report_says_so(start, reading, internals):
    internals.lower_limit("names in a report", 4)
    gateway = await start(READ)
    for name in "aabcdefgh":
        await gateway.call(name)
    found = reading(gateway, compare_runs)
    assert (found["unknown_tools"][0], found["exact"]) == ({"tool": "a", "calls": 2}, False)
    assert len(found["unknown_tools"]) <= 4
