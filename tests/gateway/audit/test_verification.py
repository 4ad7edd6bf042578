"""verify, prune, tail and CSV."""

import asyncio
import csv
import io
import json
import signal
import time
from contextlib import closing

import apsw
import pytest

from callgate_gateway.audit.log import link
from tests.support.clock import ManualClock
from tests.support.commands import process
from tests.support.gateway import tool

DAY = 86_400


@pytest.fixture
async def gateway(start):
    """Three calls from ten days ago and three from today: twelve records."""
    running = await start(tool("read"), clock=(clock := ManualClock(time.time() - 10 * DAY)))
    for number in range(6):
        clock.advance(10 * DAY * (number == 3))
        await running.call("read", {"n": number})
    return running


@pytest.fixture
def audit(callgate, gateway):
    return lambda *arguments: callgate("audit", *arguments, "-c", gateway.config)


def tamper(gateway, *statements):
    with closing(apsw.Connection(str(gateway.folder / ".callgate/audit.db"))) as db:
        return [db.execute(statement).fetchall() for statement in statements][-1]


@pytest.mark.parametrize(
    ("statements", "finding"),
    [
        (["UPDATE records SET body = replace(body, 'alice', 'bob') WHERE seq = 4"], "record 4 has been changed"),
        (["UPDATE records SET agent = 'bob' WHERE seq = 4"], "record 4 has been changed"),
        (["UPDATE records SET kind = 'intent' WHERE seq = 4"], "record 4 has been changed"),
        (["DELETE FROM records WHERE seq IN (3, 4)"], "records 3 to 4 are missing"),
        (["DELETE FROM records WHERE seq < 3"], "records 1 to 2 are missing"),
        ([f"UPDATE records SET seq = {new} WHERE seq = {old}" for old, new in [(3, 99), (5, 3), (99, 5)]], "or moved"),
        (["DELETE FROM chains"], "not in the list of chains"),
    ],
)
async def test_verify_finds_an_edited_removed_or_reordered_record(gateway, audit, statements, finding):
    assert "12 records verified" in (await audit("verify")).out
    tamper(gateway, *statements)
    found = await audit("verify")
    assert (found.status, finding in found.out) == (1, True), found.out


async def test_a_saved_head_finds_truncation_and_a_rewritten_chain(gateway, audit, tmp_path):
    (tmp_path / "head.txt").write_text((await audit("verify")).out)
    await gateway.call("read")
    assert (await audit("verify", "--head", "head.txt")).status == 0
    [(digest,)] = tamper(gateway, "SELECT chain FROM chains")
    for seq, body in tamper(gateway, "SELECT seq, replace(body, '\"n\":1', '\"n\":9') FROM records ORDER BY seq"):
        digest = link(digest, body.encode())
        tamper(gateway, f"UPDATE records SET body = '{body}', hash = '{digest}' WHERE seq = {seq}")
    assert (await audit("verify")).status == 0
    assert "has been rewritten" in (await audit("verify", "--head", "head.txt")).out
    tamper(gateway, "DELETE FROM records WHERE seq > 10")
    assert "cut short" in (await audit("verify", "--head", "head.txt")).out


async def test_pruning_keeps_the_rest_verifiable_while_the_gateway_runs(gateway, audit):
    head = (await audit("verify", "--json")).json["head"]
    assert (await audit("prune", "--before", "5d", "--dry-run")).out == "Would delete 6 records.\n"
    assert len(gateway.audit()) == 6
    await audit("prune", "--before", "5d")
    await gateway.call("read", {"n": 6})
    assert [record["arguments"]["n"] for record in gateway.audit()] == [3, 4, 5, 6]
    assert (await audit("verify", "--head", head)).status == 0
    assert gateway.events()[0]["detail"]["records"] == 6
    tamper(gateway, "DELETE FROM records WHERE seq = 7 AND kind = 'intent'")
    assert (await audit("prune", "--before", "0s")).failed_with("does not verify")


async def test_a_chain_that_is_pruned_whole_carries_on(gateway, audit):
    await gateway.stop()
    await audit("prune", "--before", "5d")
    await audit("prune", "--before", "0s")
    await gateway.start()
    await gateway.call("read")
    assert (len(gateway.audit()), (await audit("verify")).status) == (1, 0)


async def test_csv_stays_text_in_a_spreadsheet(gateway, audit):
    await gateway.call("=cmd|'calc'!A1", {"a": "\x1b[2J"}, run="@SUM(1);=2")
    text = (await audit("export", "--format", "csv")).out
    rows = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))
    assert (len(rows), json.loads(rows[0]["arguments"]), rows[0]["attempts"]) == (7, {"n": 0}, "1")
    assert (rows[-1]["tool"], rows[-1]["run_id"]) == ("'=cmd|'calc'!A1", "'@SUM(1);=2")
    assert "\x1b" not in text


async def test_tail_shows_the_last_calls_and_then_each_new_one(gateway):
    with process("audit", "tail", "-n", 1, "--json", "--agent", "alice", "-c", gateway.config) as tail:
        assert json.loads(await asyncio.to_thread(tail.stdout.readline))["arguments"] == {"n": 5}
        await gateway.call("read", agent="bob")
        await gateway.call("read", {"n": 6})
        assert json.loads(await asyncio.to_thread(tail.stdout.readline))["arguments"] == {"n": 6}
        tail.send_signal(signal.SIGINT)
        assert "Traceback" not in tail.stderr.read()


async def test_the_admin_route_filters_and_pages(gateway):
    async def numbers(**query):
        page = (await gateway.admin("GET", "/calls", who="auditor", params=query)).json()
        return [call["arguments"]["n"] for call in page["calls"]], page["next_cursor"]

    first, cursor = await numbers(limit=4, agent="alice", tool="read", outcome="success")
    assert (first, await numbers(limit=4, cursor=cursor)) == ([5, 4, 3, 2], ([1, 0], None))
    assert (await numbers(since="1d"), await numbers(run="none")) == (([5, 4, 3], None), ([], None))
    for query in ({"outcome": "deny"}, {"since": "lately"}, {"agnt": "bob"}, {"limit": 0}):
        assert (await gateway.admin("GET", "/calls", params=query)).status_code == 400
