"""The short form of the simulation."""

import asyncio
from xml.etree import ElementTree

import pytest

from benchmarks.long_runs import report
from benchmarks.long_runs.arms import ARMS
from benchmarks.long_runs.harder import agent, gateway, trial
from benchmarks.long_runs.harder import tasks as harder
from benchmarks.long_runs.harder.judge import End, judge
from benchmarks.long_runs.harder.service import Record
from benchmarks.long_runs.tasks import BY_NAME, ITEMS_PER_TASK, TOOLS, Fault, Step, draw_tasks, mistypings
from benchmarks.long_runs.trial import Outcome, run_trial
from callgate_registry.settings import Retry


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr("benchmarks.long_runs.arms.RETRY", Retry(backoff=0.001))
    monkeypatch.setattr(gateway, "LAG_SECONDS", 0.001)


async def in_every_arm(tasks):
    return dict(zip(ARMS, await asyncio.gather(*(run_trial(arm, tasks) for arm in ARMS.values())), strict=True))


def meant(task):
    return {"item": task * ITEMS_PER_TASK, "region": "east"}


async def test_callgate_loses_only_the_tasks_that_no_answer_could_save_and_writes_nothing_twice():
    tasks = draw_tasks(seed=1, count=20, length=30)
    savable = [all(step.tool.modern or step.typed != mistypings(step.meant)[-1] for step in task) for task in tasks]

    arms = await in_every_arm(tasks)

    finished = {arm: [each.finished for each in outcomes] for arm, outcomes in arms.items()}
    assert finished["Callgate"] == finished["Careful client"] == savable
    assert sum(finished["Direct"]) < sum(finished["Blind retries"]) < sum(savable) < len(tasks)
    assert [arm for arm, outcomes in arms.items() if any(each.duplicates for each in outcomes)] == ["Blind retries"]


async def test_a_write_whose_answer_is_lost_is_judged_by_the_services_record():
    tools = [BY_NAME["post_entry"], BY_NAME["send_notice"]]
    tasks = [[Step(tool, meant(n), meant(n), Fault.ANSWER_LOST, lasts=1)] for n, tool in enumerate(tools)]
    resent_with_its_key, checked_with_a_read = Outcome(True, 0, 1, 0), Outcome(True, 0, 1, 1)

    assert await in_every_arm(tasks) == {
        "Direct": [Outcome(True, 0, 0, 0)] * 2,
        "Blind retries": [Outcome(True, 1, 1, 0)] * 2,
        "Careful client": [resent_with_its_key, checked_with_a_read],
        "Callgate": [resent_with_its_key, checked_with_a_read],
    }


@pytest.mark.parametrize("tool", TOOLS[:2], ids=lambda tool: tool.name)
async def test_every_arm_mends_a_mistyping_that_is_named_and_none_mends_one_that_is_not(tool):
    tasks = [[Step(tool, meant(n), mistypings(meant(n))[n], Fault.MISTYPED)] for n in range(5)]

    finished = {arm: [each.finished for each in outcomes] for arm, outcomes in (await in_every_arm(tasks)).items()}

    assert finished["Callgate"] == finished["Careful client"] == [True, True, True, True, tool.modern]
    assert finished["Direct"] == finished["Blind retries"] == [tool.modern] * 5


def test_the_seed_alone_draws_the_faults():
    assert draw_tasks(1, 50, 100) == draw_tasks(1, 50, 100) != draw_tasks(2, 50, 100)
    faults = [step.fault for task in draw_tasks(1, 100, 100) for step in task if step.fault]
    assert set(faults) == set(Fault) and 250 < len(faults) < 350


def test_the_table_and_the_plot_give_wilsons_interval():
    results = {30: {"Direct": [Outcome(True, 0, 0, 0)] * 40 + [Outcome(False, 0, 0, 0)] * 60}}

    assert "| 30 | Direct | 40.0 (30.9 to 49.8) |" in report.table(results)
    assert "40" in ElementTree.fromstring(report.plot(results, "")).itertext()


def harder_task(number, tool, kind, lasts=1, *, then_fails=False, **more):
    """A region is set, and then `tool` meets the fault. A task fails by a wrong id that no answer names."""
    first = number * ITEMS_PER_TASK
    steps = [(harder.SET_REGION, harder.Fault()), (tool, harder.Fault(kind, lasts, item=first, **more))]
    steps += [(TOOLS[1], harder.Fault(harder.Kind.MISTYPED))] * then_fails
    task = []
    for item, (each, fault) in enumerate(steps, first):
        right = {"item": item, "region": "east"}
        task.append(harder.Step(each, right, mistypings(right)[-1] if each in TOOLS else right, fault))
    return task


async def test_each_harder_fault_ends_as_it_should_and_the_weaker_arms_show_what_it_does():
    note, kinds = harder.ADD_NOTE, harder.Kind
    tasks = [
        harder_task(0, note, kinds.IGNORED),
        harder_task(1, note, kinds.BLACKOUT, 5, made=True),
        harder_task(2, note, kinds.OTHER_WRITER),
        harder_task(3, note, kinds.ANSWER_LOST, then_fails=True),
        harder_task(4, note, kinds.OTHER_WRITER, then_fails=True),
    ]

    arms = await asyncio.gather(*(trial.run_trial(arm, tasks) for arm in trial.ARMS.values()))

    right = [End.FINISHED] * 3 + [End.ROLLED_BACK, End.CONFLICT]
    blind = [End.WRONG, End.WRONG, End.FINISHED, End.OTHER, End.OTHER]
    assert [[each.end for each in outcomes] for outcomes in arms] == [blind, [End.WRONG, *right[1:]], right, right]
    assert [sum(each.duplicates for each in outcomes) for outcomes in arms] == [2, 0, 0, 0]


@pytest.mark.parametrize(
    ("claim", "region", "changed_by_other", "end"),
    [
        (agent.Claim.COMPLETE, "west", False, End.WRONG),
        (agent.Claim.COMPLETE, "east", True, End.WRONG),
        (agent.Claim.ROLLED_BACK, "east", False, End.OTHER),
        (agent.Claim.ROLLED_BACK, "central", True, End.OTHER),
        (agent.Claim.STUCK, "east", False, End.OTHER),
        (agent.Claim.STUCK, "central", False, End.IN_DOUBT),
        (agent.Claim.CONFLICT, "central", False, End.OTHER),
        (agent.Claim.CONFLICT, "central", True, End.OTHER),
    ],
)
def test_the_judge_believes_the_records_and_not_the_claim(claim, region, changed_by_other, end):
    record = Record(harder.Step(harder.SET_REGION, meant(0), meant(0)), changed_by_other=changed_by_other)
    record.state["region"], record.done[harder.SET_REGION] = region, 1
    assert judge(claim, [record]).end is end


def test_the_seed_alone_draws_the_harder_faults():
    assert harder.draw_tasks(1, 5, 100) == harder.draw_tasks(1, 5, 100) != harder.draw_tasks(2, 5, 100)
    kinds = [step.fault.kind for task in harder.draw_tasks(1, 100, 100) for step in task if step.fault.kind]
    assert set(kinds) == set(harder.Kind) and 250 < len(kinds) < 350
