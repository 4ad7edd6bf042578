from benchmarks.policy_learning import halves, load, make_log, model_of, score
from tests.support.needs import shared_data


async def test_a_policy_learnt_from_recorded_runs_refuses_none_of_them_and_is_narrower(tmp_path):
    tools, runs = load(shared_data("runs").parent)
    seen, unseen = halves(runs, list(map(model_of, runs)))
    assert not set(map(model_of, seen)) & set(map(model_of, unseen))
    first, second = (
        await make_log(tmp_path / "a", tools, seen[::6]),
        await make_log(tmp_path / "b", tools, unseen[::12]),
    )

    own, other = await score(first, first), await score(first, second)
    assert own.calls > 200 and (own.refused, own.unknown) == (0, 0)
    assert own.conditions > 0 and own.grants < sum(len(tool["suites"]) for tool in tools)
    assert 0 < other.refused < other.calls / 4
