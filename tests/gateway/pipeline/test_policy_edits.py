"""No edit takes a restriction out of force in silence."""

import os
import shutil

import pytest

from callgate_gateway.config.deployment import InvalidDeployment
from tests.support.gateway import tool
from tests.support.telemetry import SECRET
from tests.support.waiting import until

DENY = {"id": "stop", "decision": "deny", "tools": ["pay", "read"]}
ASK = {**DENY, "decision": "require_approval"}
LIMIT = {"id": "stop", "per": "agent", "calls": 5, "sum": {"of": "1", "max": 9}, "window": "1h"}
PAUSE = {"id": "stop", "failures": 3, "overrun": True}


@pytest.fixture
async def gateway(start, api):
    return await start(
        tool("pay", "POST", loop=False), tool("read"), webhooks={"team": {"url": api.url, "secret": SECRET}}
    )


async def edit(gateway, content, name="policies/stop.yaml"):
    """Gives the reasons for which the edit was rejected."""
    if content is not None:
        gateway.write(name, content)
    await gateway.reload()
    return "\n".join((await gateway.admin("GET", "/status")).json()["rejected_edit"])


def loosened(gateway):
    return [event["detail"] for event in gateway.events() if event["action"] == "policy_loosened"]


async def test_an_emptied_policy_file_is_a_broken_edit(gateway):
    await edit(gateway, {"rules": [DENY]})
    for left in ("", " \n\n", "# rules:\n", "---\n", "null", "{}", "rules:", "rules:\n# - id: x\nlimits:\n"):
        assert "rules: []" in await edit(gateway, left), left
        assert await gateway.outcome("pay") == "denied"
    await gateway.stop()
    with pytest.raises(InvalidDeployment, match=r"policies/stop\.yaml"):
        await gateway.start()


async def test_a_file_emptied_on_purpose_is_named_in_a_warning_an_event_and_a_webhook(gateway, api, caplog):
    await edit(gateway, {"rules": [DENY]})
    assert not await edit(gateway, "rules: []")
    message = (await until(lambda: api.received))[0].json
    assert (message["type"], message["data"]) == ("policy_loosened", *loosened(gateway))
    assert message["data"]["changes"] == ['the deny rule "stop" was removed'] and "stop" in message["text"]
    assert any(record.levelname == "WARNING" and '"stop"' in record.message for record in caplog.records)
    assert await gateway.outcome("pay") == "success"


@pytest.mark.parametrize("path", ["policies/stop.yaml", "policies"])
async def test_a_file_or_folder_that_vanishes_is_named(gateway, path):
    await edit(gateway, {"rules": [DENY]})
    (shutil.rmtree if path == "policies" else os.remove)(gateway.folder / path)
    assert '"stop" was removed' in (await until(lambda: loosened(gateway)))[0]["changes"][0]


@pytest.mark.parametrize(
    ("section", "before", "looser", "no_looser"),
    [
        (
            "rules",
            DENY,
            [{"shadow": True}, ASK, {"decision": "allow", "agents": ["*"]}, {"tools": ["pay"]}, {"when": "false"}],
            [{"message": "No."}, {"id": "renamed"}, {"tools": ["read", "pay", "x*"]}],
        ),
        ("rules", ASK, [{"shadow": True}, {"agents": ["bob"]}], [DENY]),
        (
            "limits",
            LIMIT,
            [{"calls": 6}, {"calls": None}, {"window": "1m"}, {"per": "run"}, {"sum": {"of": "1", "max": 10}}],
            [{"calls": 4}, {"tokens": 7}, {"sum": {"of": "1", "max": 8}}, {"window": "2h"}],
        ),
        ("limits", LIMIT, [{"id": "counts-afresh"}], []),
        ("pauses", PAUSE, [{"failures": 4}, {"overrun": False}], [{"loops": 2}]),
    ],
)
async def test_only_an_edit_that_may_let_more_through_is_named(gateway, section, before, looser, no_looser):
    for change in [*looser, *no_looser]:
        await edit(gateway, {section: [before]})
        known = len(loosened(gateway))
        after = {key: value for key, value in {**before, **change}.items() if value is not None}
        assert not await edit(gateway, {section: [after]})
        assert len(loosened(gateway)) - known == (change in looser), change


@pytest.mark.parametrize("folder", ["policies", "tools"])
async def test_a_file_that_would_never_be_loaded_is_an_error(gateway, folder):
    content = {"rules": [DENY]} if folder == "policies" else "- name: more\n  upstream: api\n"
    for name in ("stop.yaml.txt", "stop", "stop.ymal", "stop.yaml ", "stop.txt", "stop.yaml.off", "deep/stop.toml"):
        assert f"{folder}/{name}: error: is not loaded" in await edit(gateway, content, f"{folder}/{name}")
        (gateway.folder / folder / name).unlink()


async def test_docs_hidden_files_and_backups_are_passed_over(gateway):
    names = "README README.md LICENSE .stop .old/stop stop.yaml~ #stop.yaml# stop.yaml.bak stop.yaml.orig stop.yaml.swp"
    for name in names.split():
        assert not await edit(gateway, {"rules": [DENY]}, f"policies/{name}")
    assert not await edit(gateway, "Ask Zoë before you change these rules: she wrote them.", "policies/notes.txt")
    assert not await edit(gateway, "print()", "tools/server.py")
    assert await gateway.outcome("pay") == "success"


@pytest.mark.parametrize(("name", "target"), [("a.yaml", "gone.yaml"), ("shared", "../gone"), ("again", ".")])
async def test_a_link_that_leads_nowhere_is_an_error_and_hides_no_later_edit(gateway, name, target):
    async def rejected():
        return "\n".join((await gateway.admin("GET", "/status")).json()["rejected_edit"])

    async def reports(text):
        return text in await rejected()

    (gateway.folder / "policies" / name).symlink_to(target)
    await until(lambda: reports(f"policies/{name}: error"), 5)
    (gateway.folder / "policies/z").write_text("")
    await until(lambda: reports("policies/z: error"), 5)


async def test_a_policies_link_that_leads_nowhere_is_an_error(gateway):
    shutil.rmtree(gateway.folder / "policies")
    (gateway.folder / "policies").symlink_to("gone")
    assert "policies cannot be read" in await edit(gateway, None, "callgate.yaml")


async def test_a_doc_that_is_nothing_but_a_policy_is_an_error(gateway):
    policy = "rules:\n  - {id: stop, decision: deny, tools: [pay]}\n"
    for text in (f"Write a rule like this:\n\n```yaml\n{policy}```\n", "# Ours\nrules:\n  - Ask first\n"):
        assert not await edit(gateway, text, "policies/stop.md")
    assert "policies/stop.md: error: is not loaded" in await edit(gateway, policy, "policies/stop.md")
