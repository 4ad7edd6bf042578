"""callgate runs compare: its test of noise on simulated runs, and the command and page on a real log."""

import json
import random
from math import comb

import msgspec
import pytest

from callgate_gateway.analysis.comparison.compare import compare
from callgate_gateway.analysis.comparison.noise import holm, randomization_test
from callgate_gateway.analysis.comparison.sides import Side
from callgate_gateway.analysis.evaluation.figures import Attempt, Trial
from callgate_gateway.analysis.evaluation.intervals import Tally
from callgate_gateway.analysis.evaluation.marks import Mark, verdict_note
from callgate_gateway.core.clock import timestamp
from tests.support.gateway import KEYS, tool
from tests.support.mock_model import call, calls, mock_model


def simulated(chance, rates, repeats):
    def trial(task, rate):
        made = [Attempt(f"tool{n}", None if chance.random() < rate else "arguments") for n in range(4)]
        return Trial(task, chance.random() < rate, made, seconds=chance.lognormvariate(rate, 1))

    return Side("side", [trial(task, rate) for task, rate in rates.items() for _ in range(repeats)])


def suite(chance, size, name="task", shape=(0.5, 0.5)):
    return {f"{name}{n}": chance.betavariate(*shape) for n in range(size)}


ALIKE = {
    "the same tasks": lambda c: [simulated(c, rates, 4) for rates in [suite(c, 16)] * 2],
    "other tasks, each repeated": lambda c: [simulated(c, suite(c, 10, name), 8) for name in "ab"],
    "unequal repeats": lambda c: [simulated(c, rates, k) for rates in [suite(c, 20, shape=(19, 1))] for k in (1, 8)],
    "rare failures, unequal sides": lambda c: [
        simulated(c, suite(c, size, name, (49, 1)), 1) for name, size in (("a", 120), ("b", 8))
    ],
}


@pytest.mark.parametrize("sides", ALIKE.values(), ids=ALIKE)
def test_sides_that_are_alike_rarely_differ_in_any_figure(sides):
    chance = random.Random(1)
    assert sum(any(row.differs for row in compare(*sides(chance)).rows) for _ in range(100)) <= 5


def test_a_real_difference_is_found():
    chance, found = random.Random(2), 0
    for _ in range(30):
        rates = suite(chance, 30, shape=(2, 2))
        better = {task: min(1, rate + 0.25) for task, rate in rates.items()}
        found += compare(simulated(chance, rates, 5), simulated(chance, better, 5)).rows[0].verdict == "higher"
    assert found >= 27


@pytest.mark.parametrize(("up", "down"), [(6, 0), (10, 0), (15, 5), (40, 15), (3, 3)])
def test_the_p_value_is_near_that_of_the_exact_sign_test(up, down):
    first = {str(n): Tally(n >= up, 1) for n in range(up + down)}
    exact = min(1, 2 * sum(comb(up + down, n) for n in range(down + 1)) / 2 ** (up + down))
    second = {task: Tally(1 - tally.total, 1) for task, tally in first.items()}
    assert 0.98 * exact < randomization_test(first, second).p < 1.4 * exact


def test_holm():
    assert holm([0.04, 0.01, 0.03], [1, 1, 1]) == pytest.approx([0.06, 0.03, 0.06])


def test_repeats_of_two_tasks_prove_nothing():
    sides = (Side("side", [Trial(task, passed) for task in "ab"] * 500) for passed in (False, True))
    assert compare(*sides).rows[0].verdict == "too few tasks"


def test_a_task_has_one_length_on_both_sides_and_failed_calls_do_not_add_to_it():
    good, bad = Attempt("get"), Attempt("get", "arguments")
    first = Side("first", [Trial("a", True, [bad, bad, good]), Trial("b", False), Trial("c", True)])
    found = compare(first, Side("second", [Trial("a", True, [good]), Trial("b", True, [good] * 3)]))
    sizes = {each.title: (each.first.size, each.second.size) for each in found.rows if each.figure == "by_length"}
    assert sizes == {"0-1": (2, 1), "3-4": (1, 1)}
    assert "2 tasks in common, so a difference may come from the mix" in found.pairing


def row(found, figure, name=None, ended=True):
    return next(each for each in found["rows"] if (each["figure"], each["row"], each["ended"]) == (figure, name, ended))


async def test_periods_versions_evaluations_and_files(start, api, clock, callgate, tmp_path, fleet_log):
    gateway = await start(tool("read"))

    async def run(run_id, status, *, goal=None, note=None):
        await gateway.runs("POST", "", {"id": run_id, "goal": goal})
        await gateway.call("read", {}, run=run_id)
        if note:
            await gateway.runs("POST", f"/{run_id}/usage", {"tokens": 7, "note": note})
        if status:
            await gateway.runs("PATCH", f"/{run_id}", {"status": status})

    async def compared(*words):
        settings = tmp_path / "elsewhere.yaml"
        settings.write_text(json.dumps(fleet_log(gateway) or {"state_dir": str(gateway.state_folder)}))
        return await callgate("runs", "compare", *words, "-c", settings)

    for n in range(9):
        await run(f"old{n}", "completed", goal=f"Task {n}")
    await run("straddles", None)
    clock.time += 60
    middle = timestamp(clock.now())
    gateway.write("tools/more.json", [tool("other")])
    await gateway.reload()
    api.always("/read", 404)
    await gateway.call("read", {}, run="straddles")
    for n in range(9):
        await run(f"new{n}", "failed", goal=f"Task {n}")
    await run("silent", None)
    await run("stopped", "cancelled")
    await run(Mark("a", "t", 1).run_id, "completed", note=verdict_note(True, None, 3))
    await run(Mark("b", "t", 1).run_id, "failed", note=verdict_note(False, "wrong answer", 3))

    found = (await compared(f"..{middle}", f"{middle}..", "--json")).json
    assert [found["second"][name] for name in ("runs", "tasks", "unended", "cancelled")] == [9, 9, 1, 1]
    assert (row(found, "completion")["difference"], row(found, "completion")["verdict"]) == (-1, "lower")
    assert row(found, "calls")["verdict"] == "within noise"
    assert row(found, "causes", "rejected by the tool")["second"]["value"] == 1
    assert row(found, "calls", ended=False)["first"]["value"] == 2

    await run("again", "failed", goal="Task 0")
    for words, tasks in (((), 9), (("--each-run",), 10)):
        assert (await compared(f"..{middle}", f"{middle}..", "--json", *words)).json["second"]["tasks"] == tasks

    old, new = (f"version:{version[:8]}" for version in dict.fromkeys(each["version"] for each in gateway.audit()))
    text = (await compared(old, new)).out
    assert "9 runs of 9 tasks; apart: 1 under several versions" in text and "lower: more than noise" in text

    found = (await compared("eval:a", "eval:b", "--json")).json
    assert row(found, "tokens")["first"]["value"] == 7 and row(found, "causes", "wrong answer")["second"]["n"] == 1
    file = tmp_path / "saved.json"
    file.write_text(json.dumps({"trials": msgspec.to_builtins([Trial("t", False, [Attempt("read")])])}), "utf-16")
    assert row((await compared(file, "eval:a", "--json")).json, "by_length", "3-4")["second"]["value"] == 1

    faults = {("..", f"{middle}.."): "overlap", ("1d..2d", ".."): "ends before", ("1d..",): "two sides"}
    faults[("eval:a", "eval:c")] = "no runs. The latest evaluations are eval:"
    faults[("..", "eval:a", "--agent", "alise")] = 'no runs by the agent "alise"'
    for words, fault in (faults | {("monday", ".."): "is not an evaluation's .json file, a period"}).items():
        assert fault in (await compared(*words)).err

    await gateway.http.get(await gateway.console_link("auditor"))
    page = await gateway.http.get("/console/compare", params={"first": old, "second": new})
    assert "lower: more than noise" in page.text
    page = await gateway.http.get("/console/compare", params={"first": "<script>", "second": new})
    assert page.status_code == 400 and "&lt;script&gt;" in page.text


async def test_redacted_goals_do_not_make_runs_one_task(start, callgate):
    gateway = await start(tool("read"), audit={"redact_keys": ["goal", "tokens"]})
    for run_id in ("a", "b", Mark("x", "t", 1).run_id):
        await gateway.runs("POST", "", {"id": run_id, "goal": f"Do {run_id}"})
        await gateway.call("read", {}, run=run_id)
        await gateway.runs("POST", f"/{run_id}/usage", {"tokens": 7, "note": "Done."})
        await gateway.runs("PATCH", f"/{run_id}", {"status": "completed"})
    found = (await callgate("runs", "compare", "..", "eval:x", "--json", "-c", gateway.config)).json
    assert (found["first"]["tasks"], found["second"]["tasks"], found["paired"]) == (2, 1, 0)


async def test_an_evaluation_has_the_same_figures_in_its_file_and_in_the_log(start, callgate, monkeypatch, tmp_path):
    gateway = await start(tool("read"))
    monkeypatch.setenv("CALLGATE_URL", gateway.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
    plan = [{"id": "look", "goal": "Look", "check": {"tool": "read"}}]
    tasks = [
        {"id": "a", "goal": "A", "expect": "true", "plan": plan},
        {"id": "b", "goal": "B", "expect": "answer == ''"},
    ]
    (tmp_path / "suite.yaml").write_text(json.dumps({"tasks": tasks}))
    with mock_model() as model:
        model.scripts = {"": [calls(call("read", {}), call("raed", {})), "Done."]}
        await callgate("eval", "suite.yaml", "--model-url", model.url, "--model", "m", "--repeats", 2, "--name", "x")
    found = (await callgate("runs", "compare", "evaluations/x.json", "eval:x", "--json", "-c", gateway.config)).json
    rows = [each for each in found["rows"] if each["figure"] != "seconds"]
    assert [each["first"] for each in rows] == [each["second"] for each in rows]
    assert row(found, "completion")["first"]["value"] == 0.5 and row(found, "first_try_steps", "a: look")
