"""The last release's deployments and Python client work with today's gateway."""

import asyncio
import json
import subprocess
import sys

import pytest

from tests.support.commands import environment, process
from tests.support.gateway import KEYS, schema, tool
from tests.support.release import unpack_release

HARNESS = """
import json, callgate
with callgate.Client(run="old") as gate:
    asked = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"n": 2}'}}
    seen = {
        "module": callgate.__file__,
        "tools": [each["name"] for each in gate.tools()],
        "goal": gate.open_run(goal="Pay.", budget={"tokens": 100})["goal"],
        "refused": gate.call("look", {"n": "many"})["error"]["code"],
        "paid": [gate.call("pay", {"n": 1}, idempotency_key="k")["success"] for _ in range(2)],
        "message": gate.respond(asked)["tool_call_id"],
        "usage": gate.report_usage(tokens=5)["status"],
        "ended": gate.set_status("completed")["status"],
    }
print(json.dumps(seen))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return unpack_release(tmp_path_factory.mktemp("release"))


def run_released(release, *arguments, **variables):
    env = environment(PYTHONPATH=str(release), **variables)
    return subprocess.run([sys.executable, *arguments], cwd=release, env=env, stdout=subprocess.PIPE, check=True).stdout


def assert_passes(*command, config):
    keys = {"ANALYST_KEY": KEYS["alice"], "CALLGATE_KEY": KEYS["alice"], "ADMIN_KEY": KEYS["admin"]}
    with process(*command, "-c", config, env=keys) as started:
        printed = started.communicate()
    assert started.returncode == 0, printed


def test_its_examples_load(release):
    assert_passes("check", config=release / "examples/orchestrator/callgate.yaml")
    assert_passes("policy", "test", config=release / "callgate.yaml")


def test_the_deployment_that_it_starts_users_with_passes_its_own_policy_tests(release, tmp_path):
    run_released(release, "-m", "gateway.cli", "init", tmp_path / "gate")
    assert_passes("policy", "test", config=tmp_path / "gate/callgate.yaml")


async def test_its_client_carries_a_run_to_its_end(release, start, api):
    counted = schema(n={"type": "integer"})
    gateway = await start(tool("look", input_schema=counted), tool("pay", "POST", input_schema=counted))
    variables = {"CALLGATE_URL": gateway.url, "CALLGATE_KEY": KEYS["alice"]}
    seen = json.loads(await asyncio.to_thread(run_released, release, "-c", HARNESS, **variables))
    assert seen == {
        "module": str(release / "callgate/__init__.py"),
        "tools": ["look", "pay"],
        "goal": "Pay.",
        "refused": "invalid_arguments",
        "paid": [True, True],
        "message": "1",
        "usage": "running",
        "ended": "completed",
    }
    assert len(api.received) == 2
