"""Real clients, set up by `callgate connect`, between a scripted model and a real gateway.

`make clients` runs this file. Its name keeps it out of `make test`.
"""

import asyncio
import json
import os
import re

import pytest
from aiohttp import web

from tests.clients.model import Use, scripted_model
from tests.clients.programs import ClaudeCode, Codex, Gemini
from tests.support.gateway import ALLOW_ALL, KEYS, schema, tool
from tests.support.mcp_offerings import Offerings
from tests.support.mcp_server import http_server

NO_MAIL = "No mail after reading the web."
RULES = [
    ALLOW_ALL,
    {**ALLOW_ALL, "id": "notes", "resources": ["*"], "prompts": ["*"]},
    {**ALLOW_ALL, "id": "no-mail", "decision": "deny", "tools": ["mail"], "when": '"web" in run.labels'}
    | {"message": NO_MAIL},
]


def clients(*kinds):
    return pytest.mark.parametrize("client", kinds, indirect=True, ids=lambda kind: kind.name)


every_client = clients(ClaudeCode, Codex, Gemini)


@pytest.fixture
async def server():
    async with http_server(kind=Offerings) as fixture:
        yield fixture


@pytest.fixture
async def gateway(start, api, server):
    api.always("/sales", {"total": 3580000})
    total = schema(["total"], total={"type": "integer"}) | {"additionalProperties": False}
    sales = schema(["region"], region={"enum": ["east", "west"]}, days={"type": "integer"})
    return await start(
        tool("sales", input_schema=sales, output_schema=total),
        tool("fetch", labels=["web"]),
        tool("mail"),
        tool("broken"),
        tool("rows"),
        tool("build", "POST", effect="write", background=True),
        tool("deploy", "POST", effect="write", timeout="10m"),
        upstreams={"notes": {"mcp": {"url": server.url}}},
        rules=RULES,
    )


@pytest.fixture
async def client(request, gateway, tmp_path):
    async with scripted_model() as model:
        program = request.param(tmp_path, model)
        await program.connect(gateway.url, KEYS["alice"])
        yield program


def runs(gateway):
    """The run of each call in order, with runs numbered as they first appear."""
    ids = [record["run_id"] for record in sorted(gateway.audit(), key=lambda record: record["call_id"])]
    assert "implicit" not in ids
    return [list(dict.fromkeys(ids)).index(run_id) for run_id in ids]


@every_client
async def test_errors_and_notes_reach_the_model(client, gateway, api):
    api.always("/broken", 404)
    names = ("broken", "fetch", "mail")

    failed, _, denied = await client.converse(*map(client.use, names))
    *_, repeated = await client.converse(*(client.use("sales", region="east") for _ in range(3)))

    async with gateway.mcp(headers={"X-Run-Id": "direct"}) as direct:
        failure, _, denial = [(await direct.call_tool(name)).content[0].text for name in names]
        *_, noted = [await direct.call_tool("sales", {"region": "east"}) for _ in range(3)]
    assert "Next step:" in denial and NO_MAIL in denial
    assert shown(failure, failed) and shown(denial, denied)
    assert "3580000" in repeated and shown(noted.content[-1].text.removeprefix("Note: "), repeated)
    assert noted.content[-1].text.startswith("Note: ")


def shown(words, result):
    """Some clients show the model JSON."""
    return words in result or json.dumps(words, ensure_ascii=False)[1:-1] in result


@clients(ClaudeCode, Codex)  # Gemini CLI checks arguments itself, and sends no call that it finds wrong.
async def test_wrong_arguments_are_explained_or_repaired(client):
    wrong, repaired = await client.converse(client.use("sales", region="est"), client.use("sales", region="EAST"))

    assert "invalid_arguments" in wrong and "east" in wrong
    assert "3580000" in repaired and "EAST" in repaired


@every_client
async def test_a_result_that_is_no_object_reaches_the_model(client, api):
    api.next("/rows", ["first row"], lambda _: web.json_response(8675309))

    rows, number = await client.converse(client.use("rows"), client.use("rows"))

    assert "first row" in rows and "8675309" in number and "error" not in (rows + number).lower()


@clients(Gemini)
async def test_the_argument_that_gemini_adds_to_every_tool_is_not_sent_on(client, api):
    await client.converse(client.use("sales", region="east", wait_for_previous=True))

    assert [received.target for received in api.received] == ["/sales?region=east"]


@every_client
async def test_each_conversation_is_one_run_and_keeps_its_labels_when_resumed(client, gateway):
    await client.converse(client.use("sales", region="east"), client.use("fetch"))
    (resumed,) = await client.converse(client.use("mail"), how=client.RESUMED)
    (other,) = await client.converse(client.use("mail"))

    assert NO_MAIL in resumed and NO_MAIL not in other
    assert runs(gateway) == [0, 0, 0, 1]


@every_client
async def test_a_resource_is_read_in_the_conversations_run(client, gateway, server):
    server.resources["note://a"]["text"] = "Buy milk."

    _, note = await client.converse(client.use("fetch"), client.read("note://a"))

    assert "Buy milk." in note
    assert runs(gateway) == [0, 0]


@clients(Codex)
async def test_codex_is_told_to_call_a_tool_before_its_first_read(client, gateway):
    (refused,) = await client.converse(client.read("note://a"))

    assert "Call any tool" in refused
    assert gateway.audit() == []


@clients(ClaudeCode)
async def test_a_prompt_that_opens_a_conversation_is_in_its_run(client, gateway):
    await client.converse(client.use("fetch"), prompt="/mcp__callgate__notes_greet Ada")

    assert shown('greet {"who": "Ada"}', json.dumps(client.model.requests[-1]))
    assert runs(gateway) == [0, 0]


@clients(ClaudeCode)
async def test_claude_code_keeps_its_run_through_forks_compaction_and_subagents(client, gateway):
    fork = ["--continue", "--fork-session"]
    await client.converse(client.use("fetch"))
    await client.converse(client.use("mail"), how=["--resume", gateway.audit()[0]["run_id"]])
    await client.converse(how=fork)  # No call passes here, so the next fork has to find its way back through it.
    await client.converse(how=client.RESUMED, prompt="/compact")
    (forked,) = await client.converse(client.use("mail"), how=fork)
    subagent = Use("Agent", {"description": "Mail", "prompt": "Send it.", "run_in_background": False})
    _, delegated = await client.converse(subagent, client.use("mail"), "Refused.", how=client.RESUMED)

    assert NO_MAIL in forked and NO_MAIL in delegated
    assert runs(gateway) == [0, 0, 0, 0]


@clients(ClaudeCode)
async def test_claude_code_starts_a_run_at_clear_with_the_same_bridge(client, gateway):
    mail = client.use("mail")
    client.model.script.extend([client.use("fetch"), "Read.", mail])
    prompts = [{"type": "user", "message": {"role": "user", "content": text}} for text in ("Read.", "/clear", "Mail.")]
    streaming = ["--input-format=stream-json", "--output-format=stream-json", "--verbose"]

    await client.run(*client.command(streaming, ""), given="".join(json.dumps(p) + "\n" for p in prompts).encode())

    assert NO_MAIL not in client.model.results[mail.id]
    assert runs(gateway) == [0, 1]


@clients(Codex)
async def test_codex_keeps_its_run_through_forks_and_subagents(client, gateway):
    await client.converse(client.use("fetch"))
    await client.converse(how=["fork", client.thread])
    (forked,) = await client.converse(client.use("mail"), how=["fork", client.thread])
    (resumed,) = await client.converse(client.use("mail"), how=["resume", client.thread])
    mail, spawn = client.use("mail"), Use("spawn_agent", {"message": "Send the mail."})
    client.model.delegated["Send the mail."] = [mail]

    def wait():
        return Use("wait_agent", {"targets": [json.loads(client.model.results[spawn.id])["agent_id"]]})

    await client.converse(spawn, wait, how=["resume", client.thread])

    assert NO_MAIL in forked and NO_MAIL in resumed and NO_MAIL in client.model.results[mail.id]
    assert runs(gateway) == [0, 0, 0, 0]


@clients(Gemini)
async def test_gemini_keeps_its_run_in_a_subagent(client, gateway):
    subagent = Use("invoke_agent", {"agent_name": "generalist", "prompt": "Send it."})
    finish = Use("complete_task", {"result": "Refused."})
    mail = client.use("mail")
    client.model.script.extend([client.use("fetch"), subagent, mail, finish])

    await client.converse()

    assert NO_MAIL in client.model.results[mail.id]
    assert runs(gateway) == [0, 0]


@clients(ClaudeCode, Gemini)
async def test_without_the_hooks_no_call_is_sent_and_the_model_is_told_why(client, gateway):
    for path in client.project.glob(".*/settings.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"hooks": {}}))

    (refused,) = await client.converse(client.use("mail"))

    assert "`hooks` that `callgate connect` prints" in refused
    assert gateway.audit() == []


@clients(ClaudeCode, Gemini)
async def test_a_hook_that_fails_before_a_call_stops_it(client, gateway):
    (path,) = client.project.glob(".*/settings.json")
    start, _, before_call = path.read_text().rpartition("callgate hook")
    path.write_text(f"{start}uninstalled hook{before_call}")

    (refused,) = await client.converse(client.use("mail"))

    assert "uninstalled" in refused
    assert gateway.audit() == []


def slow(api, name, seconds):
    async def answer(_):
        await asyncio.sleep(seconds)
        return {"receipt": 8675309}

    api.always(f"/{name}", answer)


async def follow_advice(client, *first, **waiting):
    """After these steps, calls `gate_wait` for as long as it is told to. Gives all that the model was shown."""
    steps = list(first)

    def carry_on():
        if not (told := re.search(r"gate_wait with \W+id\W+(\w+)", client.model.results[steps[-1].id])):
            return "Done."
        steps.append(client.use("gate_wait", id=told[1], **waiting))
        client.model.script.append(carry_on)
        return steps[-1]

    await client.converse(*first, carry_on)
    return [client.model.results[step.id] for step in steps]


@clients(ClaudeCode, Codex)
async def test_a_background_call_outlasts_the_clients_timeout(client, api):
    client.give_up_after(8)
    slow(api, "build", 12)

    first, *_, last = await follow_advice(client, client.use("build"), seconds=4)

    assert "in_progress" in first and "8675309" in last and len(api.received) == 1


@clients(ClaudeCode, Codex)
async def test_a_write_that_the_client_gave_up_on_is_fetched_and_not_repeated(client, api):
    client.give_up_after(6)
    slow(api, "deploy", 10)

    lost, *_, last = await follow_advice(client, client.use("deploy"), client.use("deploy"), seconds=2)

    assert "timed out" in lost and "8675309" in last and len(api.received) == 1


@pytest.mark.skipif(not os.environ.get("SLOW"), reason="takes over five minutes; set SLOW=1")
@pytest.mark.timeout(420)
@pytest.mark.parametrize("name", ["build", "deploy"])
@clients(ClaudeCode, Codex)
async def test_a_call_of_310_seconds_succeeds_with_the_printed_settings(client, api, name):
    slow(api, name, 310)

    *_, last = await follow_advice(client, client.use(name))

    assert "8675309" in last and len(api.received) == 1
