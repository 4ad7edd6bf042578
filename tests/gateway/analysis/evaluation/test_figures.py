from random import Random

import pytest

from callgate_gateway.analysis.evaluation.figures import Attempt, Trial, figures
from callgate_gateway.analysis.evaluation.intervals import Tally, mean, share, student
from callgate_gateway.analysis.evaluation.marks import Mark, read_mark, read_verdict, verdict_note


def test_single_runs_get_the_textbook_intervals():
    assert share([Tally(1, 1)] * 8 + [Tally(0, 1)] * 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert mean([Tally(each, 1) for each in (10, 12, 14)]) == pytest.approx((12, 7.031, 16.969), abs=1e-3)
    assert [student(10), student(30)] == pytest.approx([2.228, 2.042], abs=3e-3)
    assert mean([Tally(30, 3)]) == (10, None, None)


def test_repeats_of_the_same_tasks_do_not_narrow_an_interval():
    once = [Trial(f"task{n}", n < 4, tokens=100 * n) for n in range(6)]
    few, many = figures(once), figures(once * 50)
    assert many.completion.estimate == pytest.approx(few.completion.estimate)
    assert many.tokens.estimate == pytest.approx(few.tokens.estimate)


def test_an_interval_holds_the_true_rate_though_repeats_end_alike():
    random, held = Random(0), 0
    for _ in range(400):
        rates = [random.betavariate(0.7, 0.3) for _ in range(12)]
        _, low, high = share([Tally(sum(random.random() < rate for _ in range(10)), 10) for rate in rates])
        held += low <= 0.7 <= high
    assert held >= 380


def test_each_figure_of_a_worked_example():
    good, bad, outside = Attempt("get"), Attempt("get", "arguments"), Attempt("put", "outside the plan")
    made = figures(
        [
            Trial("short", True, [good], tokens=10),
            Trial("short", False, [bad, bad, good, good, Attempt("gte", "unknown tool")], tokens=30, cause="loop"),
            Trial("long", True, [outside, outside], {"a": True, "b": False}, length=6, needed_person=True),
            Trial("down", None, [bad], tokens=1000),
        ]
    ).to_json()

    expected = {"runs": 3, "unjudged": 1, "tasks": 2, "completion": 2 / 3, "consistency": 0.5, "outside_plan": 2}
    expected |= {"people_needed": 1 / 3, "tokens": 20, "seconds": None}
    assert {name: made[name] for name in expected} == expected
    tables = ("by_length", "first_try_tools", "first_try_steps", "causes")
    assert [{row: (each["value"], each["n"]) for row, each in made[name].items()} for name in tables] == [
        {"0-1": (0.5, 2), "5-8": (1, 1)},
        {"get": (2 / 3, 3), "put": (0, 1), "(unknown tool)": (0, 1)},
        {"a": (1, 1), "b": (0, 1)},
        {"loop": (1, 1)},
    ]


def test_one_failure_in_many_is_not_rounded_away():
    assert figures([Trial(str(n), n > 0) for n in range(300)]).completion.value_text == ">99%"


def test_marks_are_read_back():
    mark = Mark("new-policy", "a: b/7", 12)
    assert read_mark(mark.run_id) == mark and read_mark(mark.check_run_id) is None
    assert read_verdict(verdict_note(False, "no call", 3)) == ("no call", 3)
    assert read_verdict("The model answered.") is None
