"""The table of features by ways in checks its answers, and names the worst gap. Nothing here is timed."""

import sys
from functools import partial

import pytest

from benchmarks.features.deployment import SIZES
from benchmarks.features.features import FEATURES
from benchmarks.features.scene import Trial, open_scene
from benchmarks.features.table import milliseconds, report
from benchmarks.speed.load import BenchmarkError
from tests.support.needs import missing


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    if sys.platform != "linux":
        missing("the features benchmark needs Linux")
    small = partial(open_scene, SIZES["small"], 1, tmp_path_factory.mktemp("features"))
    with small() as plain, small(marked=True) as marked:
        yield {False: plain, True: marked}


def test_every_feature_gives_the_right_answer_through_each_way_in(scenes):
    for name, feature in FEATURES.items():
        scene = scenes[feature.marked]
        for way in sorted(feature.ways - {"command"}):  # Each command starts a process, so one stands for them.
            feature.use(trial := Trial(scene, scene.ways[way]))
            assert trial.seconds > 0, (name, way)
    assert milliseconds(scenes[False], "write", "command", 0) > 0


def test_a_feature_that_had_no_effect_ends_the_benchmark(scenes, monkeypatch):
    monkeypatch.setattr(scenes[False].ways["mcp"], "roll_back", lambda run: None)
    with pytest.raises(BenchmarkError, match="rollback by mcp: expected"):
        milliseconds(scenes[False], "rollback", "mcp", 0)


def test_the_table_leaves_a_missing_way_blank_and_names_the_worst_gaps():
    times = {("write", "http"): 1, ("write", "stdio"): 3, ("write", "command"): 200, ("mask", "http"): 5}
    lines = list(report({(*cell, "small"): time for cell, time in times.items()}))
    assert lines[3:5] == ["| Write | 1.0 | 3.0 | 200 |", "| Mask | 5.0 |  |  |"]
    assert "Write (stdio, small), at 3.0 times" in lines[5]
    assert "Mask (HTTP, small), at 5.0 times" in lines[6]
