import asyncio

import pytest

from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.audit.run_index import RunFilter
from tests.support.gateway import tool
from tests.support.http_service import HANG
from tests.support.waiting import until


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
    assert names(reading(gateway, recent_runs, RunFilter("bob"))) == ["bob/a"]
    assert names(reading(gateway, recent_runs, RunFilter(since=clock.now() - 1))) == ["bob/a"]


@pytest.mark.parametrize("limit", [1, 3])
async def test_pages_hold_each_run_once(gateway, reading, limit):
    pages = [reading(gateway, recent_runs, limit=limit)]
    while cursor := pages[-1].next_cursor:
        pages.append(reading(gateway, recent_runs, RunFilter(before=cursor), limit))
    assert len(pages) > 1
    assert [name for page in pages for name in names(page)] == ["bob/a", "alice/b", "alice/a", "alice/c"]


async def test_only_the_implicit_run_is_summarised_by_its_latest_calls_and_says_so(gateway, reading, internals):
    internals.lower_limit("calls in the implicit run's summary", 2)
    for n in range(3):
        await gateway.call("read", {"n": n})
    page = reading(gateway, recent_runs, RunFilter("alice"), 2)
    assert [(run.calls, run.has_earlier) for run in page.runs] == [(2, True), (7, False)]


async def test_a_run_is_listed_while_its_first_call_is_in_flight(gateway, api, reading):
    api.next("/read", HANG)
    before = len(api.received)
    call = asyncio.create_task(gateway.call("read", run="new"))
    await until(lambda: len(api.received) > before)
    assert names(reading(gateway, recent_runs, limit=2)) == ["alice/new", "bob/a"]
    api.release()
    await call
