import pytest

from tests.support.gateway import ALLOW_ALL, schema, tool

ODD_TEXT = "\x1b[2J\x9b2J\u202e\n[red]{x}"
HOLD = {"id": "ask-first", "decision": "require_approval", "tools": ["refund"]}


@pytest.fixture
async def config(start, api):
    """Of a stopped gateway, on which alice's run `r` was approved, polled, looped and failed."""
    search = tool("search", input_schema=schema(n={"type": "integer"}))
    gate = await start(search, tool("refund", "POST"), tool("poll", loop=False), rules=[ALLOW_ALL, HOLD])
    api.next("/search", 503, {"text": ODD_TEXT})
    await gate.runs("POST", body={"id": "r", "goal": f"Refund it.{ODD_TEXT}"})
    await gate.runs("POST", body={"id": "idle", "goal": "Wait."})
    await gate.call("search", {"n": "1", "text": ODD_TEXT}, run="r")
    approval = (await gate.error("refund", run="r"))["approval_id"]
    await gate.admin("POST", f"/approvals/{approval}/approve", {"reason": ODD_TEXT}, who="approver")
    for name in ["refund"] + ["poll"] * 5 + ["search"] * 4:
        await gate.call(name, run="r")
    await gate.runs("PATCH", "/r", {"status": "failed"})
    for agent in ("alice", "bob"):
        await gate.call("search", {"n": ODD_TEXT}, agent=agent)
    await gate.stop()
    return gate.config


async def test_show_tells_the_story(callgate, config):
    lines = [" ".join(line.split()) for line in (await callgate("runs", "show", "r", "-c", config)).out.splitlines()]
    expected = [
        "Run r of alice: failed, 12 steps",
        "attempts http_503, success",
        'note n: read "1" as 1',
        "rule ask-first",
        "approved by approver",
        "repeats step 4; the same answer as last time",
        "and 3 more times, through step 8",
        "* reported failed",
        "Why it failed: agent (loop)",
        "Step 12: search ended in loop_detected",
    ]
    remaining = iter(lines)
    assert [words for words in expected if not any(words in line for line in remaining)] == []


async def test_export_and_list_give_json(callgate, config):
    story = (await callgate("runs", "export", "r", "-c", config)).json
    assert story == (await callgate("runs", "show", "r", "--json", "-c", config)).json
    assert (story["goal"], len(story["steps"]), story["diagnosis"]["step"]) == (f"Refund it.{ODD_TEXT}", 12, 12)
    assert story["steps"][0]["arguments"] == {"n": 1, "text": ODD_TEXT}
    latest = (await callgate("runs", "export", "r", "--last", 2, "-c", config)).json
    assert (len(latest["steps"]), latest["has_earlier"]) == (2, True)
    assert (await callgate("runs", "export", "idle", "-c", config)).json["goal"] == "Wait."
    listed = (await callgate("runs", "list", "--agent", "alice", "--json", "-c", config)).json["runs"]
    assert [(run["run_id"], run["status"]) for run in listed] == [("implicit", None), ("r", "failed"), ("idle", None)]


async def test_the_implicit_run_is_read_from_its_end(callgate, start):
    gate = await start(tool("search"))
    for n in range(201):
        await gate.call("search", {"n": n})
    ran = await callgate("runs", "export", "implicit", "-c", gate.config)
    assert [step["arguments"]["n"] for step in ran.json["steps"]] == list(range(1, 201))
    assert ran.err == "These are the latest 200 steps; --last N reads more.\n"


async def test_text_stays_text(callgate, config):
    for command in ("list", "show r", "show implicit --agent bob", "export r", "report"):
        ran = await callgate("runs", *command.split(), "-c", config)
        assert (ran.status, "[red]{x}" in ran.out) == (0, True), command
        assert not set(ran.out) & set("\x1b\x9b\u202e"), command


async def test_a_run_that_is_missing_or_ambiguous_is_an_error(callgate, config):
    for arguments, words in (
        (["implicit"], 'alice, bob each have a run "implicit"; choose one with --agent'),
        (["nope"], 'the log has no run "nope"'),
        (["", "--agent", "alice"], 'the log has no run ""'),
        (["r", "--agent", "bob"], 'the log has no run "r" of bob'),
    ):
        assert (await callgate("runs", "show", *arguments, "-c", config)).failed_with(words)
    assert (await callgate("runs", "report", "--agent", "carol", "-c", config)).err == "No runs match.\n"
