from tests.support.needs import ROOT


async def test_the_example_policy_passes_its_tests_and_they_reach_every_rule(callgate, monkeypatch):
    monkeypatch.setenv("ANALYST_KEY", "key-of-analyst")
    monkeypatch.setenv("ADMIN_KEY", "key-of-admin")
    ran = await callgate("policy", "test", "--json", "-c", ROOT / "callgate.yaml")
    assert ran.json["ok"] and len(ran.json["tests"]) >= 5 and ran.json["unreached"] == []
