import pytest

from callgate_gateway.analysis.review.runs import recent_runs
from tests.support.gateway import tool


@pytest.fixture
async def gateway(start, clock):
    gateway = await start(tool("read"))
    for n, run in enumerate("abcabbbbbb"):
        await gateway.call("read", {"n": n}, run=run)
    clock.advance(60)
    await gateway.call("raed", run="a", agent="bob")
    return gateway


def names(page):
    return [f"{run.agent}/{run.run_id}" for run in page.runs]


async def test_runs_are_ordered_by_their_latest_call_and_can_be_filtered(gateway, reading, clock):
    page = reading(gateway, recent_runs)
    assert (names(page), page.next_cursor) == (["bob/a", "alice/b", "alice/a", "alice/c"], None)
    assert [(run.calls, run.failures) for run in page.runs] == [(1, 1), (7, 0), (2, 0), (1, 0)]
    assert [run.diagnosis and run.diagnosis.cause for run in page.runs] == ["unknown tool", None, None, None]
    assert names(reading(gateway, recent_runs, agent="bob")) == ["bob/a"]
    assert names(reading(gateway, recent_runs, since=clock.now() - 1)) == ["bob/a"]


@pytest.mark.parametrize(("limit", "scanned"), [(1, 100), (3, 100), (10, 2)])
async def test_pages_hold_each_run_once(gateway, reading, internals, limit, scanned):
    internals.lower_limit("calls scanned for runs", scanned)
    pages = [reading(gateway, recent_runs, limit=limit)]
    while cursor := pages[-1].next_cursor:
        pages.append(reading(gateway, recent_runs, limit=limit, cursor=cursor))
    assert len(pages) > 1
    assert [name for page in pages for name in names(page)] == ["bob/a", "alice/b", "alice/a", "alice/c"]


async def test_a_long_run_is_summarised_by_its_latest_calls_and_says_so(gateway, reading, internals):
    internals.lower_limit("calls in a run's summary", 2)
    page = reading(gateway, recent_runs, agent="alice")
    assert [(run.calls, run.has_earlier) for run in page.runs] == [(2, True), (2, False), (1, False)]
