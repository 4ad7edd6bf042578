"""The recipes, run from the text of docs/clients.md against a real gateway."""

import json
import os
import re
import sys
import tomllib
from pathlib import Path

import anyio
import pytest

from callgate_gateway.cli import main
from tests.support.gateway import ALLOW_ALL, KEYS, schema, tool
from tests.support.needs import ROOT, missing, program

PAGE = (ROOT / "docs" / "clients.md").read_text()
HERE = Path(__file__).parent
NO_TELEMETRY = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
}
WRONG = {"date": "2024-09-01", "region": "est"}
DENIED = {"date": "2024-09-01", "region": "west"}
REPAIRED = {"date": "2024-09-01", "region": "EAST"}
CALLS = [["query_sales", arguments] for arguments in (WRONG, DENIED, REPAIRED)]


def recipe(heading):
    return re.search(rf"^#+ {re.escape(heading)}\n.*?^```\w+\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)[1]


def texts(value):
    if isinstance(value, dict):
        return texts(list(value.values()))
    return "\n".join(map(texts, value)) if isinstance(value, list) else str(value)


@pytest.fixture
def frameworks():
    python = ROOT / ".venv-frameworks" / "bin" / "python"
    if not python.exists():
        missing(".venv-frameworks is absent: install tests/recipes/requirements.txt into it")
    return python


@pytest.fixture
async def gateway(start, api):
    api.always("/query_sales", {"total": 3580000})
    arguments = schema(["date", "region"], date={"type": "string"}, region={"enum": ["east", "west"]})
    total = schema(["total"], total={"type": "integer"}) | {"additionalProperties": False}
    alternatives = [{"tool": "sales_cache", "when": "Yesterday's figures are good enough."}]
    deny = {**ALLOW_ALL, "id": "east-only", "decision": "deny", "tools": ["query_sales"]}
    deny |= {"when": 'args.region == "west"', "message": "Analysts may read the east region only."}
    return await start(
        tool("query_sales", input_schema=arguments, output_schema=total, alternatives=alternatives),
        tool("sales_cache"),
        rules=[ALLOW_ALL, deny],
    )


async def output(gateway, *command, given=None):
    """The environment is bare, so that no key, proxy or tracing setting of the developer's is in force."""
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(ROOT), **NO_TELEMETRY}
    env |= {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"]}
    done = await anyio.run_process(command, input=json.dumps(given).encode(), env=env, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


async def scripted(gateway, python, framework, heading):
    job = {"framework": framework, "recipe": recipe(heading), "calls": CALLS}
    ran = json.loads((await output(gateway, python, HERE / "scripted.py", given=job)).splitlines()[-1])
    assert ran["final"] == "done"
    outcomes = sorted(record["outcome"] for record in gateway.audit() if record["run_id"] == "report-42")
    assert outcomes == ["denied", "invalid_arguments", "success"]
    return ran["seen"]


@pytest.mark.parametrize(
    ("framework", "heading"),
    [("openai_agents", "OpenAI Agents SDK"), ("pydantic_ai", "Pydantic AI"), ("langchain", "LangChain")],
)
async def test_a_framework_shows_its_model_whole_refusals_and_names_its_run(gateway, frameworks, framework, heading):
    *refusals, success = await scripted(gateway, frameworks, framework, heading)

    async with gateway.mcp(headers={"X-Run-Id": "direct"}) as client:
        for seen, arguments in zip(refusals, (WRONG, DENIED), strict=True):
            whole = (await client.call_tool("query_sales", arguments)).content[0].text
            assert "Next step:" in whole
            assert whole in texts(seen)
    assert "3580000" in texts(success)
    assert "EAST" in texts(success)  # The note.


async def test_a_hand_written_loop_shows_its_model_whole_refusals_and_notes(gateway, frameworks):
    wrong, denied, success = map(
        json.loads, await scripted(gateway, frameworks, "openai_chat", "In your own agent loop")
    )

    assert wrong["error"] == await gateway.error("query_sales", WRONG)
    assert denied["error"] == await gateway.error("query_sales", DENIED)
    assert success["result"] == {"total": 3580000}
    assert "EAST" in success["notes"][0]


async def test_the_providers_own_types_accept_the_exports_and_the_replies(gateway, frameworks):
    replies = json.loads(await output(gateway, frameworks, HERE / "provider_sdks.py"))

    assert [json.loads(reply)["result"] for reply in replies] == [{"total": 3580000}] * 4


@pytest.mark.parametrize("heading", ["Clients", "Python client", "MCP SDK for Python"])
async def test_a_plain_recipe_makes_one_call_in_its_run(gateway, heading):
    runner = program("curl") and "sh" if heading == "Clients" else sys.executable

    assert "3580000" in await output(gateway, runner, "-c", recipe(heading))
    assert [(record["run_id"], record["outcome"]) for record in gateway.audit()] == [("report-42", "success")]


async def test_the_reverse_proxys_recipe_gets_the_services_own_answer(start, api):
    program("curl")
    api.always("/sales/east", {"total": 3580000})
    arguments = schema(["date", "region"], date={"type": "string"}, region={"type": "string"})
    sales = tool("query_sales", "GET", "/sales/{region}", upstream="sales", input_schema=arguments)
    gateway = await start(sales, upstreams={"sales": {"url": api.url}})

    assert json.loads(await output(gateway, "sh", "-c", recipe("The reverse proxy"))) == {"total": 3580000}
    assert [(record["run_id"], record["outcome"]) for record in gateway.audit()] == [("report-42", "success")]


@pytest.mark.parametrize("settings", sorted((HERE / "connect").iterdir()), ids=lambda path: path.stem)
def test_connect_prints_a_clients_settings(settings, capsys, monkeypatch):
    monkeypatch.setenv("CALLGATE_URL", "http://127.0.0.1:8080")
    with pytest.raises(SystemExit, match="0"):
        main(["connect", settings.stem])
    printed = capsys.readouterr().out.replace(program("callgate"), "/usr/local/bin/callgate")

    parse = tomllib.loads if settings.suffix == ".toml" else json.loads
    assert parse(settings.read_text()) == parse(printed)
