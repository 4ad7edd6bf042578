from benchmarks.loops import SIMPLER_RULES, SOURCES, load, replay, stopped_by
from tests.support.needs import shared_data


async def test_a_sample_of_stuck_runs_is_stopped_and_healthy_runs_that_repeat_calls_are_not(tmp_path):
    data = shared_data("runs").parent
    runs = load(data)
    stuck = [run for run in runs if run["label"] == "stuck"][::28]
    healthy = [run for run in runs if run["label"] == "healthy" and len(run["calls"]) <= 30]
    tempting = stopped_by(SIMPLER_RULES["Fourth call with the same arguments"], healthy)[:2]
    sample = stuck + tempting + healthy[-2:]
    assert len(tempting) == 2 and {run["source"] for run in sample} == set(SOURCES)

    stopped, _ = await replay(data, tmp_path, sample)
    assert {run["label"] for run in stopped} == {"stuck"}
    assert len(stopped) >= len(stuck) - 1
