"""The examples on the pages about credentials, deployment and review, run through gateways."""

import asyncio
import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import apsw
import pytest
from ruamel.yaml import YAML

from callgate_gateway.audit.records import CallRecord
from callgate_gateway.cli import main
from tests.docs.pages import blocks, inline
from tests.support.gateway import KEYS, bearer, schema, tool
from tests.support.needs import ROOT
from tests.support.postgres_server import PASSWORD
from tests.support.waiting import until

pytestmark = pytest.mark.anyio

CREDENTIALS, DEPLOYMENT, REVIEW = (ROOT / f"docs/{name}.md" for name in ("credentials", "deployment", "review"))


@pytest.fixture
def opening_settings(monkeypatch):
    def opening_settings(page, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return YAML(typ="safe").load(blocks(page)[0].text)

    return opening_settings


@pytest.fixture
def shell(capsys):
    def shell(line):
        command, _, file = line.partition(" > ")
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(shlex.split(command, comments=True)[1:])
        out, err = capsys.readouterr()
        assert ended.value.code == 0, out + err
        if file:
            Path(file).write_text(out)
        return out

    return lambda line: asyncio.to_thread(shell, line)


async def test_billing_gets_the_gateways_token_and_the_callers_name(start, api, opening_settings):
    api.always("/token", {"access_token": "token-for-billing", "token_type": "Bearer", "expires_in": 3600})
    keys = {"ANALYST_KEY": KEYS["alice"], "ONCALL_KEY": KEYS["admin"], "BILLING_SECRET": "secret-of-the-gateway"}
    settings = opening_settings(CREDENTIALS, BILLING_URL=api.url, TOKEN_URL=f"{api.url}/token", **keys)
    gateway = await start(tool("invoices", upstream="billing"), **settings)

    assert await gateway.outcome("invoices") == "success"

    sent = api.received[-1].headers
    assert (sent["Authorization"], sent["X-User"]) == ("Bearer token-for-billing", "analyst")


async def test_two_replicas_write_once_and_share_a_log(start, api, own_redis, postgres, opening_settings, shell):
    settings = opening_settings(
        DEPLOYMENT,
        REDIS_HOST=f"127.0.0.1:{own_redis.port}",
        POSTGRES_HOST=f"127.0.0.1:{postgres.port}",
        POSTGRES_PASSWORD=PASSWORD,
        POSTGRES_DB=postgres.new_database(),
    )
    replicas = [await start(tool("pay", "POST"), **settings) for _ in range(2)]

    assert [await each.outcome("pay", key="once") for each in replicas] == ["success"] * 2

    async def both_are_logged():
        return json.loads(await shell(f"callgate audit list --json -c {replicas[0].config}"))["total"] == 2

    assert len(api.received) == 1
    await until(both_are_logged)


@pytest.fixture
async def failed_run(start, clock, monkeypatch):
    clock.advance(time.time() - 60 - clock.now())  # The commands count back from the real time.
    sales = tool("query_sales", input_schema=schema(region={"enum": ["east", "west"]}))
    gateway = await start(sales, agents={"analyst": {"key": KEYS["alice"]}})
    for region in ("east", "western"):
        await gateway.call("query_sales", {"region": region}, run="weekly-report")
    (await gateway.runs("PATCH", "/weekly-report", {"status": "failed"})).raise_for_status()
    await gateway.stop()
    monkeypatch.chdir(gateway.folder)


async def test_the_commands_explain_a_failed_run_with_the_gateway_stopped(failed_run, shell):
    lines = [line for block in blocks(REVIEW) if block.language == "sh" for line in block.lines]

    runs, run, failures, summary, report, exported, *_ = [await shell(line) for line in lines]

    assert "weekly-report" in runs and "Why it failed: agent (arguments)" in run
    assert "invalid_arguments" in failures and "success" not in failures
    assert "query_sales" in summary and "/region" in report
    assert len(exported.splitlines()) == 3


async def test_the_stated_format_is_enough_to_find_an_edited_record(failed_run):
    [check] = [block.text for block in blocks(REVIEW) if block.language == "python"]

    def complaint():
        return subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, check=False).stderr

    assert complaint() == ""
    with closing(apsw.Connection(".callgate/audit.db")) as log:
        log.execute("UPDATE records SET body = replace(body, 'western', 'west')")
    assert "AssertionError" in complaint()


def test_every_field_of_a_record_is_described():
    assert set(CallRecord.__struct_fields__) <= {code.content for code in inline(REVIEW, "code_inline")}


async def test_the_queries_name_metrics_that_exist(start):
    gateway = await start(tool("look"))
    await gateway.call("look")
    [queries] = [block.text for block in blocks(DEPLOYMENT) if block.language == "promql"]

    served = (await gateway.http.get("/metrics", headers=bearer("auditor"))).text

    assert [name for name in re.findall(r"callgate_\w+", queries) if f"\n{name}{{" not in served] == []
