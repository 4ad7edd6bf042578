import pytest

from tests.support.gateway import tool, write_deployment
from tests.support.needs import ROOT

UPSTREAMS = {"api": {"url": "http://127.0.0.1:1"}}  # Never called.


async def test_the_checkout_is_a_clean_deployment_with_no_default_key(callgate, monkeypatch):
    keyless = await callgate("check", "-c", ROOT / "callgate.yaml")
    assert keyless.status == 1 and "ANALYST_KEY is not set" in keyless.out and "ADMIN_KEY is not set" in keyless.out
    monkeypatch.setenv("ANALYST_KEY", "one-key-0123456789")
    monkeypatch.setenv("ADMIN_KEY", "another-key-0123456789")
    ran = await callgate("check", "-c", ROOT / "callgate.yaml")
    assert ran.status == 0 and ran.out.endswith("no problems.\n")


async def test_check_reports_every_error_with_its_file_and_line(callgate, tmp_path):
    write_deployment(tmp_path, upstreams=UPSTREAMS)
    (tmp_path / "tools/a.yaml").write_text("name: a\nhttp: {path: /a}\nupstream: apii\n")
    (tmp_path / "policies/b.yaml").write_text("rules:\n- id: b\n  decision: deny\n  when: 1 +\n")
    ran = await callgate("check")
    assert ran.status == 1
    assert "tools/a.yaml:3: error:" in ran.out and "policies/b.yaml:4: error:" in ran.out
    assert (await callgate("check", "--json")).json["ok"] is False


async def test_warnings_are_shown_and_do_not_fail_check(callgate, tmp_path):
    write_deployment(tmp_path, tools=[tool("search")], upstreams=UPSTREAMS)
    ran = await callgate("check")
    assert ran.status == 0 and "warning: search has no when_not_to_use" in ran.out


@pytest.mark.parametrize("command", ["check", "serve", "tools list", "tools call x", "audit list", "audit export"])
async def test_a_missing_config_is_one_line_of_error(callgate, command):
    assert (await callgate(*command.split(), "-c", "absent.yaml")).failed_with("absent.yaml does not exist")
