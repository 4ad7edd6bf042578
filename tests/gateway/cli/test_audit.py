import json
import os

import pytest

from callgate_gateway.core.clock import Clock
from tests.support.commands import process
from tests.support.gateway import tool, write_deployment

ODD_TEXT = "\x1b[2J\x9b2J\u202e\n"


@pytest.fixture
async def config(start):
    """Of a stopped gateway with three calls on record, whose settings need a variable that is not set."""
    gate = await start(tool("search"), clock=Clock())
    await gate.call("search", {"n": 1}, run="first")
    await gate.call("search", {"n": 2}, agent="bob")
    await gate.call("[red]x", {"n": 3, "text": ODD_TEXT})
    await gate.stop()
    gate.config.write_text('agents: {alice: {key: "${UNSET_KEY}"}}')
    return gate.config


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ("", [1, 2, 3]),
        ("--limit 2", [2, 3]),
        ("--agent bob", [2]),
        ("--run first", [1]),
        ("--tool search --agent alice", [1]),
        ("--outcome unknown_tool", [3]),
        ("--since 1h", [1, 2, 3]),
        ("--since 2999-01-01", []),
    ],
)
async def test_list_filters_the_log(callgate, config, options, numbers):
    calls = (await callgate("audit", "list", "-c", config, "--json", *options.split())).json["calls"]
    assert [call["arguments"]["n"] for call in calls] == numbers


async def test_what_an_agent_wrote_stays_text_and_exports_whole(callgate, config):
    assert "[red]x" in (await callgate("audit", "list", "-c", config)).out
    lines = (await callgate("audit", "export", "-c", config)).out.splitlines()
    assert [json.loads(line)["arguments"].get("text") for line in lines] == [None, None, ODD_TEXT]
    assert all(line.isprintable() for line in lines)


async def test_export_ends_quietly_when_its_reader_has_gone(config):
    reading, writing = os.pipe()
    os.close(reading)
    with process("audit", "export", "-c", config, stdout=writing) as export:
        os.close(writing)
        assert (export.stderr.read(), export.wait()) == ("", 0)


async def test_a_bad_filter_or_a_missing_or_damaged_log_is_one_line_of_error(callgate, tmp_path):
    write_deployment(tmp_path)
    assert (await callgate("audit", "list", "--outcome", "denyed")).failed_with('Did you mean "denied"')
    assert (await callgate("audit", "list", "--since", "lately")).failed_with("neither a duration")
    assert (await callgate("audit", "list")).failed_with("there is no audit log")
    (tmp_path / ".callgate").mkdir()
    (tmp_path / ".callgate/audit.db").write_text("not a database, though long enough to be taken for one")
    assert (await callgate("audit", "list")).failed_with("cannot be used")
