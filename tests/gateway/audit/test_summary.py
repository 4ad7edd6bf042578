"""Figures from the rollups are held to a count of the records themselves, on both databases."""

import random
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from math import ceil

import msgspec
import pytest

from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.index import CatchingUp, current
from callgate_gateway.audit.index_check import index_problems
from callgate_gateway.audit.log import FILE_NAME, AuditLog
from callgate_gateway.audit.periods import began
from callgate_gateway.audit.pruning import Pruning
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.audit.rollups import DAY, HOUR, MINUTE, ROLLUPS
from callgate_gateway.audit.run_steps import Outline
from callgate_gateway.audit.search_index import SEARCH
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from callgate_gateway.audit.summary import open_period, read_summary
from callgate_gateway.core.call import new_id
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.store.sqlite import connect

START = 20_000 * DAY
END = START + 9 * DAY


def call(time, tool="look", outcome="success", **more):
    fields = {"kind": "call", "agent": "alice", "run_id": "r", "executed": "yes", "door": "http", "version": "v"}
    fields |= {"effect": "read", "attempts": 1, "duration_ms": 10.0, "arguments": {"odd": "\0 \\u0000 %s ?"}}
    now = time / 1000
    return CallRecord(call_id=new_id(now), time=timestamp(now), tool=tool, outcome=outcome, **fields | more)


def random_calls(count, seed=0):
    chance = random.Random(seed)
    times = (chance.randrange(8) * DAY + chance.randrange(chance.choice([MINUTE, HOUR, DAY])) for _ in range(count))
    return [
        call(
            START + time,
            chance.choice(["a", "b", "it's"]),
            chance.choice(["success", "success", "denied", "upstream_failed", "approval_required"]),
            attempts=chance.randrange(3),
            duration_ms=chance.lognormvariate(3, 2),
        )
        for time in sorted(times)
    ]


class Log:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url

    async def write(self, *chains):
        writers = [AuditLog(self.folder) for _ in chains]
        for writer, records in zip(writers, chains, strict=True):
            await [writer.begin(record, synced=False) for record in records][-1]
            await writer.close()
        if self.url:
            with closing(database_class()(self.url, writable=True)) as database:
                ship(self.folder, database)

    def read(self):
        return AuditReader(self.folder, self.url)

    def summary(self, since=START, until=END, most_tools=10):
        with self.read() as reader:
            return read_summary(reader, since, until, most_tools)


@pytest.fixture(params=["sqlite", "postgres"])
def log(request, tmp_path):
    postgres = request.getfixturevalue("postgres") if request.param == "postgres" else None
    return Log(tmp_path, postgres and postgres.url(postgres.new_database()))


def check(figures, calls):
    assert (figures.calls, figures.outcomes) == (len(calls), Counter(each.outcome for each in calls))
    assert figures.saved_by_retry == sum(each.outcome == "success" and each.attempts > 1 for each in calls)
    sent = sorted(each.duration_ms for each in calls if each.attempts)
    for share, found in ((0.5, figures.p50_ms), (0.95, figures.p95_ms), (0.99, figures.p99_ms)):
        assert found == (pytest.approx(sent[ceil(share * len(sent)) - 1], rel=0.05) if sent else None)


async def test_any_period_is_counted_exactly_whichever_writer_had_its_calls(log):
    calls, chance = random_calls(2500), random.Random(1)
    await log.write(calls[::2], calls[1::2])
    moments = [began(each.call_id) for each in calls]
    periods = [(START, END), (START + 1, START + 30_000), (START + HOUR, START + 2 * DAY), (START, START)]
    for since, until in periods + [sorted(chance.sample(moments, 2)) for _ in range(5)]:
        within = [each for each in calls if since <= began(each.call_id) < until]
        summary = log.summary(since, until)
        check(summary.total, within)
        assert summary.tools.keys() == {each.tool for each in within}
        for tool, figures in summary.tools.items():
            check(figures, [each for each in within if each.tool == tool])
        with log.read() as reader, open_period(reader, since, until) as period:
            for step in (5000, 4 * HOUR):
                bars = Counter({start: bar.calls for start, bar in period.by_time(step).items()})
                assert bars == Counter(began(each.call_id) // step * step for each in within)


async def test_readers_that_index_at_once_count_each_call_once(log):
    await log.write(random_calls(4500))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda _: log.summary().total.calls, range(4))) == [4500] * 4


@pytest.mark.parametrize("indexed", [0, 100, 400])
async def test_pruned_calls_leave_the_figures_and_the_tables(log, indexed):
    calls = random_calls(400)
    if indexed:
        await log.write(calls[:indexed])
        assert log.summary().total.calls == indexed
    if calls[indexed:]:
        await log.write(calls[indexed:])
    cutoff = START + 4 * DAY
    assert Pruning(log.folder, log.url, False, cutoff / 1000).carry_out(END / 1000, None, lambda _: None) > 100
    check(log.summary().total, [each for each in calls if began(each.call_id) >= cutoff])
    with log.read() as reader:
        for table in ROLLUPS.tables:
            assert current(reader.source, ROLLUPS).query(f"SELECT min(start) FROM {table}") == [(cutoff,)]


async def test_a_call_with_no_outcome_is_counted_once(log):
    intent = call(START, kind="intent", outcome="running", attempts=0)
    await log.write([intent])
    assert log.summary().total.outcomes == {"interrupted": 1}
    with log.read() as reader:
        listed = reader.unsettled(Filter())
        await log.write([call(START + 1)])  # The next writer records the outcome first.
        reader.unsettled = lambda _: listed
        assert read_summary(reader, START, END, 10).total.outcomes == {"interrupted": 1, "success": 1}


async def test_failing_tools_come_first_with_the_first_failure_since_their_last_success(log):
    broke = START + DAY + 5 * HOUR + 20_000
    quiet = [(-10_000, "upstream_failed"), (-5000, "success"), (-1, "denied"), (0, "tool_error"), (DAY, "tool_error")]
    await log.write(
        [call(broke + after, "quiet", outcome, error={"message": f"At {after}."}) for after, outcome in quiet],
        [
            call(START + 3 * HOUR, "never", "upstream_timeout"),
            *(call(START + n, "busy", "upstream_failed" if n < 9 else "success") for n in range(10)),
            call(START, "made up", "unknown_tool", effect=None, attempts=0),
        ],
    )
    summary = log.summary()
    assert (list(summary.tools), summary.total.calls) == (["quiet", "never", "busy"], 17)
    assert [(each.tool, each.since, each.last_success, each.message) for each in summary.failing] == [
        ("quiet", timestamp(broke / 1000), timestamp(broke / 1000 - 5), f"At {DAY}."),
        ("never", timestamp((START + 3 * HOUR) / 1000), None, None),
    ]
    assert log.summary(broke + HOUR).failing == summary.failing[:1]
    cut = log.summary(most_tools=1)
    assert cut == msgspec.structs.replace(summary, failing=summary.failing[:1], tools={"quiet": summary.tools["quiet"]})


async def test_a_reader_that_cannot_wait_is_told_so_and_gets_no_part_of_the_answer(log):
    await log.write(random_calls(10))
    with log.read() as reader, pytest.raises(CatchingUp, match="being indexed, and 0% is done"):
        reader.source.patience = -1
        read_summary(reader, START, END, 10)


async def test_a_new_version_of_an_index_is_made_again_and_an_old_one_leaves_it_alone(log):
    await log.write(random_calls(10))
    log.summary()
    with log.read() as reader:
        db = current(reader.source, replace(ROLLUPS, version=ROLLUPS.version + 1))
        assert db.query("SELECT sum(calls) FROM call_counts WHERE width = ?", DAY) == [(10,)]
    with pytest.raises(Unavailable, match="a later Callgate"):
        log.summary()


async def test_an_index_is_made_again_when_its_log_has_lost_its_end_or_been_replaced(tmp_path):
    log, other = Log(tmp_path / "log", None), Log(tmp_path / "other", None)
    await log.write(calls := random_calls(20))
    log.summary()
    with closing(connect(log.folder / FILE_NAME, busy_seconds=1)) as db:
        db.execute("DELETE FROM records WHERE seq > 10")  # As a loss of power may.
    await log.write(later := random_calls(15, seed=1))
    check(log.summary().total, calls[:10] + later)
    await other.write(calls[:3])
    for path in log.folder.glob(f"{FILE_NAME}*"):
        path.unlink()
    shutil.copy(other.folder / FILE_NAME, log.folder)
    check(log.summary().total, calls[:3])


async def test_a_damaged_index_file_is_made_again(tmp_path):
    await (log := Log(tmp_path, None)).write(calls := random_calls(20))
    (tmp_path / "index-rollups.db").write_bytes(b"not a database" * 1000)
    check(log.summary().total, calls)


async def test_indexing_goes_on_while_the_log_is_locked_for_writing(tmp_path):
    await (log := Log(tmp_path, None)).write(random_calls(20))
    with closing(connect(tmp_path / FILE_NAME, busy_seconds=0)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert log.summary().total.calls == 20


async def test_a_login_that_may_only_read_uses_a_current_index_and_is_told_of_one_that_is_behind(
    tmp_path, postgres, monkeypatch
):
    monkeypatch.setattr("callgate_gateway.audit.index._TURN_SECONDS", 0)
    log = Log(tmp_path, postgres.url(postgres.new_database()))
    read_only = Log(tmp_path, f"{log.url}?options=-c%20default_transaction_read_only%3Don")
    await log.write(random_calls(20))
    with pytest.raises(Unavailable, match="cannot be written from here"):
        read_only.summary()
    assert log.summary() == read_only.summary()


@pytest.mark.parametrize("edit", ["DELETE FROM searched_calls", "UPDATE searched_calls SET folded = ''"])
async def test_an_edited_search_index_is_noticed(log, edit):
    calls = random_calls(30)
    await log.write(calls)
    with log.read() as reader:
        assert index_problems(reader) == []
        db = current(reader.source, SEARCH)
        assert index_problems(reader) == []
        with db.index_turn(SEARCH.name):
            db.query(f"{edit} WHERE id = ?", calls[7].call_id)
        assert f"1 call, such as {calls[7].call_id}" in index_problems(reader)[0]


async def test_a_call_that_outlasts_a_prune_keeps_its_step_number(log):
    first, slow, third, fourth, fifth = (call(START + n * MINUTE) for n in range(5))
    await log.write([first, third, fourth, slow, fifth])  # In order of ending.
    Pruning(log.folder, log.url, False, (START + 3 * MINUTE) / 1000).carry_out(END / 1000, None, lambda _: None)
    with log.read() as reader:
        outline = Outline(reader, "alice", "r")
    assert [outline.number(each) for each in outline.ids] == [2, 4, 5]
    assert [outline.id_of(step) for step in range(1, 7)] == [
        None,
        slow.call_id,
        None,
        fourth.call_id,
        fifth.call_id,
        None,
    ]
