"""One diagnosis of the whole run, the same wherever it is shown, on both databases."""

import asyncio
from contextlib import closing

import pytest
from aiohttp import web

from callgate_gateway.analysis.review.origins import trace
from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.audit.log import record_alone
from callgate_gateway.audit.pruning import Pruning
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.run_index import RunFilter
from callgate_gateway.audit.shipping import ship
from callgate_gateway.audit.sources import database_class
from tests.support.failing_runs import RULES, TOOLS, end, family, play


@pytest.fixture
async def gateway(start):
    return await start(*TOOLS, rules=RULES)


@pytest.fixture(params=["sqlite", "postgres"])
def database(request):
    if request.param == "postgres":
        server = request.getfixturevalue("postgres")
        return server.url(server.new_database())
    return None


@pytest.fixture
def read(gateway, database):
    def read(function, *arguments, **options):
        if database:
            with closing(database_class()(database, writable=True)) as target:
                ship(gateway.state_folder, target)
        with AuditReader(gateway.state_folder, database) as log:
            return function(log, *arguments, **options)

    return read


def places(found):
    return [(each.run_id, each.step, each.cause) for each in (found, *found.earlier)]


async def test_what_ended_the_run_comes_first_and_then_what_it_never_got_past(gateway, api, story):
    api.always("/flaky", 503)
    await play(gateway, "r", ["wipe", "read", "raed", "read", "flaky"], "failed")
    found = story(gateway, last=1).diagnosis
    assert (places(found), found.went_on) == ([("r", 5, "outage"), ("r", 1, "denied")], False)


async def test_a_failure_that_other_work_followed_is_not_said_to_have_ended_the_run(gateway, story):
    await play(gateway, "r", ["read", "wipe", "read"], "failed")
    found = story(gateway, last=1).diagnosis
    assert (places(found), found.went_on) == ([("r", 2, "denied")], True)


async def test_a_pause_is_not_blamed_for_the_failure_that_led_to_it(start, api, story):
    gateway = await start(*TOOLS, policy={"pauses": [{"id": "stuck", "agents": ["alice"], "failures": 1}]})
    api.always("/flaky", 503)
    await play(gateway, "r", ["flaky", "read"])
    assert places(story(gateway).diagnosis) == [("r", 1, "outage")]


@pytest.mark.parametrize(
    ("status", "said", "blamed"),
    [
        (401, "no", "credentials"),
        (403, "API key revoked", "credentials"),
        (403, "The access token has expired", "credentials"),
        (403, "This order belongs to another shop", "rejected by the tool"),
        (404, "No such token", "rejected by the tool"),
    ],
)
async def test_a_refused_key_is_blamed_on_credentials(gateway, api, story, status, said, blamed):
    api.always("/flaky", lambda _: web.json_response({"error": said}, status=status))
    await play(gateway, "r", ["flaky"])
    assert story(gateway).diagnosis.cause == blamed


async def test_a_parent_with_no_calls_is_listed_and_leads_to_its_childs_step(gateway, api, read):
    await family(gateway, api)
    top = read(read_story, "alice", "top")
    assert places(top.diagnosis) == [("grandchild", 2, "outage")]
    assert [(each.depth, each.run.run_id) for each in top.tree] == [
        (0, "top"),
        (1, "child"),
        (2, "grandchild"),
        (1, "fine"),
    ]
    listed = {run.run_id: run for run in read(recent_runs, RunFilter(cause="outage")).runs}
    assert (sorted(listed), listed["top"].diagnosis) == (["child", "grandchild", "top"], top.diagnosis)


async def test_runs_are_filtered_by_id_status_and_cause(gateway, api, read):
    api.next("/flaky", 404)
    await play(gateway, "Refund_1", ["read", "wipe"], "failed")
    await play(gateway, "recovered", ["flaky", "flaky"], "failed")
    await play(gateway, "done", ["read", "wipe"], "completed")
    await play(gateway, "stuck", ["wipe", "raed"])

    def found(**filters):
        return [run.run_id for run in read(recent_runs, RunFilter(**filters)).runs]

    assert found(id_part="REFUND") == found(id_part="_") == ["Refund_1"]
    assert found(status="failed") == ["recovered", "Refund_1"]
    assert found(status="open") == found(cause="unknown tool") == found(cause="agent") == ["stuck"]
    assert found(cause="denied") == found(cause="policy", status="failed") == ["Refund_1"]
    assert found(cause="rejected by the tool") == []


async def test_steps_keep_their_numbers_through_pruning(gateway, api, clock, read, database):
    def prune():
        read(recent_runs)
        folder = gateway.state_folder
        pruning = Pruning(folder, database, False, clock.now() - 30)
        pruning.carry_out(clock.now(), "op", lambda e: record_alone(folder, e))

    await play(gateway, "gone", ["read"], "completed")
    await play(gateway, "r", ["read"] * 3)
    clock.advance(60)
    await gateway.stop()
    await asyncio.to_thread(prune)
    await gateway.start()
    api.next("/read", {"id": "A-100200"})
    await gateway.call("read", run="r")
    await gateway.call("wipe", {"id": "A-100200"}, run="r")
    await end(gateway, "r", "failed")

    story = read(read_story, "alice", "r")
    assert ([step.number for step in story.steps], story.pruned, story.diagnosis.step) == ([4, 5], 3, 5)
    assert [origin.step for origin in read(trace, story.steps[1].call).origins] == [4]
    assert [(run.run_id, run.calls, run.diagnosis) for run in read(recent_runs).runs] == [("r", 5, story.diagnosis)]


async def test_the_admin_api_refuses_a_misspelt_cause(gateway):
    answer = await gateway.admin("GET", "/runs?cause=outtage")
    assert (answer.status_code, '"outage"' in answer.json()["error"]["message"]) == (400, True)
