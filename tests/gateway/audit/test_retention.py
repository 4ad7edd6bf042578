"""audit.retention"""

import asyncio
from contextlib import closing

import pytest

from callgate_gateway.audit import pruning, retention, verification
from callgate_gateway.audit.filters import Filter
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.search import search
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class, open_source
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.config.settings import AuditSettings
from tests.support.gateway import tool, write_deployment
from tests.support.waiting import until

DAY = 86_400
NINETY_DAYS = AuditSettings(retention="90d")
LOOK = tool("look", loop=False)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(retention, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(retention, "STEP_ROWS", 4)
    monkeypatch.setattr(pruning, "_BATCH_ROWS", 3)


@pytest.fixture
async def gateway(start, clock):
    """Five calls from 100 days ago, and one from today."""
    running = await start(LOOK)
    for number in range(6):
        clock.advance(100 * DAY * (number == 5))
        await running.call("look", {"n": number})
    return running


def kept(folder, database=None):
    with AuditReader(folder, database) as log:
        assert verification.verify(log).problems == []
        return sorted(call.arguments["n"] for call in log.calls())


async def test_old_records_go_once_it_is_set_and_again_as_time_passes(gateway, clock):
    assert len(kept(gateway.state_folder)) == 6
    assert await gateway.reload(audit={"retention": "90d"}) == ""
    await until(lambda: kept(gateway.state_folder) == [5])
    steps = [event["detail"] for event in gateway.events() if event["action"] == "prune"]
    assert [(step["retention"], step["records"]) for step in steps] == [("90d", 4), ("90d", 4), ("90d", 2)]
    clock.advance(91 * DAY)
    await gateway.call("look", {"n": 6})
    await until(lambda: kept(gateway.state_folder) == [6])


async def test_the_log_verifies_between_batches_and_a_stopped_prune_is_finished(gateway, monkeypatch):
    delete, seen = pruning._delete_batch, []

    def watched(source, start):
        seen.append(kept(gateway.state_folder))
        if len(seen) == 2:
            raise OSError("the disk is away")
        return delete(source, start)

    monkeypatch.setattr(pruning, "_delete_batch", watched)
    pruner = retention.Pruner(gateway.state_folder, gateway.gateway.audit, lambda: NINETY_DAYS, gateway.clock)
    await asyncio.to_thread(pruner.prune, None, 90 * DAY)
    assert "the disk is away" in pruner.problem
    await asyncio.to_thread(pruner.prune, None, 90 * DAY)
    assert (pruner.problem, seen[1], seen[-1]) == (None, [1, 2, 3, 4, 5], [5])


async def test_a_pruned_call_is_no_longer_found_or_counted(gateway, clock):
    def totals():
        with AuditReader(gateway.state_folder) as log:
            return [search(log, Filter(search=text), 1).total for text in ("n", "3", "5")]

    assert totals() == [6, 1, 1]
    pruner = retention.Pruner(gateway.state_folder, gateway.gateway.audit, lambda: NINETY_DAYS, clock)
    await asyncio.to_thread(pruner.prune, None, 90 * DAY)
    assert totals() == [1, 0, 1]


async def test_a_prune_that_overtakes_verify_is_not_taken_for_damage(gateway, clock):
    pruner = retention.Pruner(gateway.state_folder, gateway.gateway.audit, lambda: NINETY_DAYS, clock)

    class Overtaken(AuditReader):
        def rows(self, *arguments):
            pruner.prune(None, 90 * DAY)
            return super().rows(*arguments)

    with Overtaken(gateway.state_folder) as log:
        assert (await asyncio.to_thread(verification.verify, log)).problems == []
    assert kept(gateway.state_folder) == [5]


async def test_a_clock_that_jumps_forward_deletes_nothing_early(gateway, clock, monkeypatch):
    pruner = retention.Pruner(gateway.state_folder, gateway.gateway.audit, lambda: NINETY_DAYS, clock)
    monkeypatch.setattr(clock, "now", lambda: clock.monotonic() + 1000 * DAY)
    await asyncio.to_thread(pruner.prune, None, 90 * DAY)
    assert "jumped forward by 24,000h" in pruner.problem
    assert kept(gateway.state_folder) == [5]


async def test_evidence_of_tampering_is_kept(gateway):
    with closing(open_source(gateway.state_folder, None, writable=True)) as source:
        source.query("UPDATE records SET agent = 'bob' WHERE seq = 2")
    await gateway.reload(audit={"retention": "90d"})
    await gateway.until_status(lambda status: any("does not verify" in each for each in status["warnings"]))
    assert len(gateway.audit()) == 6


@pytest.mark.parametrize("slip", [90, "90", 0, "90m", "90 m", "3M", "0d", "-1d", True, ""])
def test_a_slip_is_refused(tmp_path, slip):
    problems = load_deployment(write_deployment(tmp_path, audit={"retention": slip})).problems
    assert [problem for problem in problems if "retention" in problem.message and not problem.warning]


async def test_a_short_retention_does_not_take_a_logs_history(gateway):
    await gateway.reload(audit={"retention": "90s"})
    await gateway.until_status(lambda status: any("more than a day" in each for each in status["warnings"]))
    assert any("under a day" in each for each in (await gateway.status())["warnings"])
    assert len(gateway.audit()) == 6


async def test_a_fleet_prunes_every_copy(start, postgres, clock):
    url = postgres.url(postgres.new_database())
    replicas = [await start(LOOK, audit={"database": url, "retention": "90d"}) for _ in range(2)]
    for number in range(6):
        await replicas[number % 2].call("look", {"n": number})
    clock.advance(50 * DAY)
    await replicas[0].call("look", {"n": 6})
    for replica in replicas:
        with closing(database_class()(url, writable=True)) as database:
            ship(replica.state_folder, database)
    assert kept(replicas[0].state_folder, url) == list(range(7))
    clock.advance(50 * DAY)
    await until(lambda: [kept(replica.state_folder) for replica in replicas] == [[6], []])
    await until(lambda: kept(replicas[0].state_folder, url) == [6])


async def test_what_is_not_shipped_stays(gateway, postgres, clock):
    url = postgres.url(postgres.new_database())
    with closing(database_class()(url, writable=True)) as database:
        ship(gateway.state_folder, database)
    await gateway.call("look", {"n": 6})
    clock.advance(100 * DAY)
    local = pruning.Pruning(gateway.state_folder, url, True, clock.now() - 90 * DAY)
    assert local.count() == 12
    pruner = retention.Pruner(gateway.state_folder, gateway.gateway.audit, lambda: NINETY_DAYS, clock)
    await asyncio.to_thread(pruner.prune, postgres.url("absent"), 90 * DAY)
    assert "cannot be used" in pruner.problem and len(kept(gateway.state_folder)) == 7
    await asyncio.to_thread(pruner.prune, url, 90 * DAY)
    assert kept(gateway.state_folder) == [6]
