"""The short form of the simulation."""

import asyncio
from xml.etree import ElementTree

import pytest

from benchmarks.long_runs import report
from benchmarks.long_runs.arms import ARMS
from benchmarks.long_runs.tasks import BY_NAME, ITEMS_PER_TASK, TOOLS, Fault, Step, draw_tasks, mistypings
from benchmarks.long_runs.trial import Outcome, run_trial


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
