"""The stalls benchmark sends what it means to, and calls a miss a miss. Nothing here is timed."""

import sys

import pytest

from benchmarks.speed.load import Tally
from benchmarks.stalls import report
from benchmarks.stalls.trials import PROTOCOLS, TITLES, Trial, open_gateways
from tests.support.needs import missing


async def test_each_input_at_a_small_size_gets_its_outcome_beside_correct_reads(tmp_path):
    if sys.platform != "linux":
        missing("the stalls benchmark needs Linux")
    async with open_gateways([0.002], tmp_path, settle=False) as [gateway]:
        for name in TITLES:
            for protocol in PROTOCOLS:
                trial = await gateway.trial(name, protocol)
                assert trial.as_expected and trial.reads.correct, (name, protocol, trial)


def trial(seconds, refusal="", waits=(0.001,)):
    return Trial(seconds, "denied" if refusal else "success", refusal, not refusal, Tally(list(waits)))


@pytest.mark.parametrize(
    ("whole", "verdict"),
    [
        (trial(0.11), "met"),
        (trial(0.13), "MISSED"),
        (trial(0.01, "A condition may parse at most 100 queries."), "refused quickly"),
        (trial(2, "A condition may parse at most 100 queries."), "MISSED"),
        (trial(0.01, "The gateway failed."), "MISSED"),
    ],
)
def test_growth_is_met_by_the_ratio_or_by_a_quick_refusal_that_names_its_limit(whole, verdict):
    assert report.growth(whole, trial(0.01)) == verdict


def test_a_long_wait_at_either_size_is_a_miss():
    assert "| 150 | MISSED |" in report.row("Input", "HTTP", trial(0.1), trial(0.01, waits=[0.001, 0.15]))
