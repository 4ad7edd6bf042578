import re

from tests.support.needs import ROOT


def test_each_example_in_the_guide_is_in_the_policy_file_that_it_names():
    guides = (ROOT / "docs/policy.md").read_text() + (ROOT / "docs/changing-policy.md").read_text()
    blocks = re.findall(r"^```yaml\n(.*?)\n(.*?)^```", guides, re.MULTILINE | re.DOTALL)
    assert len(blocks) >= 5
    for heading, example in blocks:
        assert heading.startswith("# policies/") and example in (ROOT / heading.removeprefix("# ")).read_text()


async def test_the_example_policy_passes_its_tests_and_they_reach_every_rule(callgate, monkeypatch):
    monkeypatch.setenv("ANALYST_KEY", "key-of-analyst")
    monkeypatch.setenv("ADMIN_KEY", "key-of-admin")
    ran = await callgate("policy", "test", "--json", "-c", ROOT / "callgate.yaml")
    assert ran.json["ok"] and len(ran.json["tests"]) >= 5 and ran.json["unreached"] == []
