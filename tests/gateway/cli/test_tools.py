import json

import pytest

from tests.support.gateway import KEYS, schema, tool

TOOLS = [
    tool("search", description="[bold]Finds[/bold] \x1b[2J", input_schema=schema(["q"], q={"type": "string"})),
    tool("wipe", "POST"),
]
RULES = [{"id": "search-only", "decision": "allow", "agents": ["alice"], "tools": ["search"]}]


@pytest.fixture
async def gate(start, callgate, monkeypatch):
    running = await start(*TOOLS, rules=RULES)
    monkeypatch.setenv("CALLGATE_URL", running.url)
    monkeypatch.setenv("CALLGATE_KEY", KEYS["alice"])
    return running


def names(ran):
    return [entry["name"] for entry in ran.json["tools"]]


async def test_list_reads_the_files_for_everyone_or_one_agent(callgate, gate):
    listing = ["tools", "list", "-c", gate.config, "--json"]
    assert [name for name in names(await callgate(*listing)) if not name.startswith("gate_")] == ["search", "wipe"]
    assert names(await callgate(*listing, "--agent", "alice")) == ["search"]
    assert 'Did you mean "alice"' in (await callgate(*listing, "--agent", "alise")).err


async def test_with_no_files_list_and_show_ask_the_gateway(callgate, gate, monkeypatch):
    assert names(await callgate("tools", "list", "--json")) == ["search"]
    assert (await callgate("tools", "show", "search", "--json")).json["input_schema"]["required"] == ["q"]
    assert (await callgate("tools", "show", "serch")).failed_with('Did you mean "search"')
    monkeypatch.setenv("CALLGATE_KEY", "wrong")
    assert (await callgate("tools", "list")).failed_with("unauthenticated")


@pytest.mark.parametrize("command", ["list", "show search"])
async def test_a_description_stays_text(callgate, gate, command):
    assert "[bold]Finds[/bold] \\u001b[2J" in (await callgate("tools", *command.split())).out


async def test_call_goes_through_the_gateway_in_its_run(callgate, gate):
    ran = await callgate("tools", "call", "search", '{"q": "é"}', "--run", "tâche", "--json")
    [record] = gate.audit()
    assert ran.status == 0 and ran.json["call_id"] == record["call_id"]
    assert (record["run_id"], record["arguments"], record["outcome"]) == ("tâche", {"q": "é"}, "success")


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("search", "{}", "/q"),
        ("search", "{", "malformed_request"),
        ("..", "{}", "unknown_tool"),
        ("wipe", "{}", "denied"),
    ],
)
async def test_a_refused_call_fails_and_says_why(callgate, gate, name, arguments, shown):
    ran = await callgate("tools", "call", name, arguments)
    assert ran.status == 1 and shown in ran.out and "next step" in ran.out


async def test_call_finds_the_address_in_settings_whose_secrets_are_unset(callgate, gate, monkeypatch, tmp_path):
    monkeypatch.delenv("CALLGATE_URL")
    settings = {"listen": gate.url.removeprefix("http://"), "upstreams": {"api": {"url": "${UNSET_URL}"}}}
    (tmp_path / "callgate.yaml").write_text(json.dumps(settings))
    assert (await callgate("tools", "call", "search", '{"q": "a"}')).status == 0


async def test_call_says_what_it_lacks(callgate, gate, monkeypatch):
    await gate.stop()
    assert (await callgate("tools", "call", "search")).failed_with("cannot reach a gateway")
    monkeypatch.delenv("CALLGATE_KEY")
    assert (await callgate("tools", "call", "search")).failed_with("set CALLGATE_KEY")
    monkeypatch.delenv("CALLGATE_URL")
    assert (await callgate("tools", "call", "search")).failed_with("set CALLGATE_URL")
