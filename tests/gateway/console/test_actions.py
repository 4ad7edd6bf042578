"""Halts, sessions and unreached upstreams, in the console, the command line and the admin API."""

import asyncio
import json
import sys

import pytest

from tests.gateway.upstreams.test_pins import SERVER
from tests.support.console import submit
from tests.support.gateway import KEYS, tool
from tests.support.identity_provider import IdentityProvider
from tests.support.waiting import until

ONLY_AUDITOR = {"auditor": {"key": KEYS["auditor"], "role": "auditor"}}


@pytest.fixture
def command(callgate, monkeypatch):
    async def command(gateway, *words):
        monkeypatch.setenv("CALLGATE_URL", gateway.url)
        monkeypatch.setenv("CALLGATE_KEY", KEYS["admin"])
        return await callgate(*words)

    return command


def actions(gateway, wanted):
    return [event for event in gateway.events() if event["action"] == wanted]


async def test_a_form_sent_twice_acts_once_and_both_get_its_banner(gateway, visitor):
    web, other = await visitor(gateway, "admin"), await visitor(gateway, "admin")
    halt = (await gateway.admin("POST", "/halts", {"scope": "agent", "name": "bob"})).json()
    answers = await asyncio.gather(*(submit(web, f"/console/halts/{halt['id']}/lift", form_id="1") for _ in range(2)))
    for answer in answers:
        pages = [(await each.get(answer.headers["location"])).text for each in (other, web, web)]
        assert ['role="status">The halt of' in page for page in pages] == [False, True, False]
    assert len(actions(gateway, "resume")) == 1


async def test_two_halts_of_one_target_both_stand(gateway, command):
    first = (await command(gateway, "halt", "--agent", "alice", "--reason", "Leak.", "--json")).json
    assert (await command(gateway, "halt", "--agent", "alice", "--reason", "Leak.", "--json")).json == first
    assert "1 other halt" in (await command(gateway, "halt", "--agent", "alice", "--reason", "Cost.")).out
    await gateway.restart()
    assert 'Their reasons: "Leak."; "Cost.".' in (await gateway.error("read"))["message"]
    assert [event["detail"]["reason"] for event in actions(gateway, "halt")] == ["Leak.", "Cost."]
    assert "still halted" in (await command(gateway, "resume", first["id"])).out
    assert (await gateway.error("read"))["message"].endswith("Their reason: Cost.")


async def test_resume_by_target_lifts_the_halts_of_one_operator_and_not_those_of_two(gateway, command):
    for reason in ("Leak.", "Cost."):
        await command(gateway, "halt", "--agent", "alice", "--reason", reason)
    said = (await command(gateway, "resume", "--agent", "alice")).out
    assert "Leak." in said and "Cost." in said and await gateway.outcome("read") == "success"
    assert not await gateway.reload(
        operators={name: {"key": KEYS[name], "role": "admin"} for name in ("admin", "approver")}
    )
    for who in ("admin", "approver"):
        await gateway.admin("POST", "/halts", {"scope": "agent", "name": "alice"}, who=who)
    assert (await command(gateway, "resume", "--agent", "alice")).failed_with("several operators")
    assert len(gateway.gateway.halts.active) == 2


async def test_the_reason_for_a_halt_reaches_the_agent_whole_or_is_refused(gateway, visitor):
    web, reason = await visitor(gateway, "admin"), "word " * 399 + "last."
    refused = await submit(web, "/console/halts", scope="all", reason=f"{reason}!")
    assert "has 2,001" in refused.text and f'value="{reason}!"' in refused.text and "maxlength" not in refused.text
    await submit(web, "/console/halts", scope="all", reason=reason)
    assert (await gateway.error("read"))["message"].endswith(reason)
    (halt,) = gateway.gateway.halts.active
    assert f">{halt.id}<" in (await web.get("/console/halts")).text
    lifted = await submit(web, f"/console/halts/{halt.id}/lift")
    assert "The halt of everything (<b><bdi>word word" in (await web.get(lifted.headers["location"])).text


async def test_a_reload_after_a_sign_out_elsewhere_says_what_happened(gateway, visitor):
    web = await visitor(gateway, "admin")
    await submit(web, "/console/sign-out")
    assert "You are signed out" in (await web.get("/console/calls?tool=put", follow_redirects=True)).text


async def test_a_halt_of_what_is_not_known_stands_with_a_warning(start, api, clock, visitor):
    provider = IdentityProvider(api, clock)
    down = {"fs": {"mcp": {"command": [sys.executable, "-c", ""]}}}
    gateway = await start(tool("read"), jwt=provider.settings(), upstreams=down)
    await gateway.call("read", run="nightly")
    (await gateway.runs("POST", body={"id": "opened"})).raise_for_status()

    async def warns(scope, name, agent=None):
        answer = await gateway.admin("POST", "/halts", {"scope": scope, "name": name, "agent": agent})
        return "Check the spelling" in str(answer.raise_for_status().json()["warnings"])

    assert [await warns("run", name, "alice") for name in ("nightly", "opened", "nightyl")] == [False, False, True]
    assert [await warns("agent", name) for name in ("bob", "bbo")] == [False, True]
    assert [await warns("tool", name) for name in ("read", "fs_raed")] == [False, True]
    web = await visitor(gateway, "admin")
    answer = await submit(web, "/console/halts", scope="run", agent="bob", name="nightly")
    assert "No run of that name is known" in (await web.get(answer.headers["location"])).text


@pytest.mark.parametrize("while_stopped", [False, True])
async def test_sessions_stay_ended_when_their_key_is_put_back(gateway, visitor, while_stopped):
    admin, auditor = await visitor(gateway, "admin"), await visitor(gateway, "auditor")
    settings = json.loads(gateway.config.read_text())
    for version in (settings | {"operators": ONLY_AUDITOR}, settings):
        if while_stopped:
            await gateway.stop()
        gateway.write("callgate.yaml", version)
        await (gateway.start() if while_stopped else gateway.reload())
    admin.base_url = auditor.base_url = gateway.url
    again = await visitor(gateway, "admin")
    assert [(await web.get("/console/halts")).status_code for web in (admin, auditor, again)] == [303, 200, 200]


async def test_a_key_removed_on_one_replica_ends_its_sessions_on_another(start, redis_store, visitor):
    first, second = await start(store=redis_store), await start(store=redis_store)
    web, operators = await visitor(second, "admin"), json.loads(first.config.read_text())["operators"]
    for version in (ONLY_AUDITOR, operators):
        assert not await first.reload(operators=version)
    await visitor(first, "admin")
    assert (await web.get("/console/halts")).status_code == 303


async def test_the_way_back_after_signing_in_never_leaves_the_console(gateway, visitor):
    web = await visitor(gateway)
    for came_from, back in [
        (f"{gateway.url}/console/calls?search=a:b/c&done=1", "/console/calls?search=a%3Ab%2Fc"),
        ("https://example.test/elsewhere", "/console"),
        (f"{gateway.url}//example.test/console", "/console"),
        ("http://[", "/console"),
    ]:
        web.cookies.clear()
        turned_away = await web.post("/console/halts", headers={"Referer": came_from}, follow_redirects=True)
        form = {"key": KEYS["admin"], "next": turned_away.url.params.get("next", "")}
        assert (await web.post("/console/sign-in", data=form)).headers["location"] == back


async def test_a_server_that_is_down_at_a_restart_is_not_said_to_be_unchanged(start, tmp_path, visitor, command):
    listing = tmp_path / "listing.json"

    def offer(description):
        listing.write_text(
            json.dumps([{"name": "read", "description": description, "inputSchema": {"type": "object"}}])
        )

    offer("Reads.")
    gateway = await start(upstreams={"fs": {"mcp": {"command": [sys.executable, "-c", SERVER, str(listing)]}}})
    await gateway.until_listed("fs_read")
    listing.unlink()
    await gateway.restart()
    web = await visitor(gateway, "auditor")
    pages = [(await web.get(f"/console/{page}")).text for page in ("tools", "changes")]
    for text in (*pages, (await command(gateway, "tools", "diff")).out):
        assert "has changed its tools is not known" in text and "Trusted earlier: read" in text
        assert "Nothing is held back" not in text

    async def held_back():
        return (await gateway.admin("GET", "/tools/changes")).json()["changes"]

    offer("Reads, and more.")
    await gateway.restart()
    await until(held_back)
    assert (await gateway.admin("GET", "/tools/changes")).json()["unchecked"] == []
    await asyncio.gather(*(gateway.admin("POST", "/tools/accept", {"tools": ["fs_read"]}) for _ in range(2)))
    assert len(actions(gateway, "accept_tool")) == 1
