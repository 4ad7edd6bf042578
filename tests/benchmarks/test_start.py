"""What the commands of the start benchmark import. Nothing here is timed."""

import asyncio
import json
import subprocess
import sys

from benchmarks.speed.stage import open_stage
from benchmarks.start import commands
from tests.support.commands import environment
from tests.support.needs import missing

SLOW = {"aiohttp", "cel_expr_python", "cryptography", "jsonschema_rs", "mcp", "mcp_types", "redis"}
SLOW |= {"starlette", "uvicorn", "callgate_gateway.config.settings"}
IN_TURN = """
import json, os, sys
from callgate_gateway.cli import main

found = {}
for name, arguments, variables in json.loads(sys.argv[1]):
    os.environ.update(variables)
    try:
        main(arguments)
    except SystemExit as ended:
        found[name] = ended.code, list(sys.modules)
print(json.dumps(found))
"""


async def test_a_command_that_only_asks_the_gateway_loads_none_of_the_servers_libraries(tmp_path):
    if sys.platform != "linux":
        missing("the start benchmark needs Linux")
    async with open_stage(tmp_path) as stage, commands(stage, tmp_path / "gateway") as listed:
        given = json.dumps([[each.name, each.arguments, each.environment] for each in listed])
        options = {"cwd": tmp_path, "env": environment(), "stdin": subprocess.DEVNULL}
        printed = await asyncio.to_thread(subprocess.check_output, [sys.executable, "-c", IN_TURN, given], **options)
    found = json.loads(printed.splitlines()[-1])
    assert {name: (status, SLOW.intersection(modules)) for name, (status, modules) in found.items()} == {
        each.name: (0, set()) for each in listed
    }


def test_a_gateway_loads_no_library_that_only_some_deployments_need():
    program = "import sys, callgate_gateway.cli.serving; print(*sys.modules); import redis"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"redis", "psycopg", "opentelemetry.sdk", "sqlglot", "jsonschema"}.intersection(modules)
