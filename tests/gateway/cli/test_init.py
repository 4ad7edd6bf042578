import subprocess
import sys
from hashlib import sha256

import pytest

from callgate_gateway.auth.identity import Operator
from callgate_gateway.config.deployment import load_deployment
from callgate_gateway.core.call import Agent
from tests.support.commands import environment


async def test_init_writes_a_deployment_that_passes_check_with_no_environment(callgate):
    assert (await callgate("init")).status == 0
    report = (await callgate("check", "--json")).json
    assert report["ok"] and report["problems"] == [] and report["tools"] > 0


async def test_init_prints_keys_that_work_and_stores_only_their_hashes(callgate, tmp_path):
    agent, operator = [word for word in (await callgate("init", "a/b")).out.split() if word.startswith("cg_")]
    keyring = load_deployment(tmp_path / "a/b/callgate.yaml", {}).keyring
    assert isinstance(keyring.holder(agent), Agent)
    assert keyring.holder(operator) == Operator("admin", "admin")
    assert not [path for path in tmp_path.rglob("*.yaml") if "cg_" in path.read_text()]
    assert (await callgate("init", "other", "--json")).json["agents"]["analyst"] != agent


@pytest.mark.parametrize("existing", ["callgate.yaml", "tools/mine.yaml", "policies/sales.yaml"])
async def test_init_writes_nothing_where_it_would_overwrite_or_mix(callgate, tmp_path, existing):
    path = tmp_path / existing
    path.parent.mkdir(exist_ok=True)
    path.write_text("mine")
    assert (await callgate("init")).failed_with("already exists")
    assert {file: file.read_text() for file in tmp_path.rglob("*.yaml")} == {path: "mine"}


async def test_key_prints_a_fresh_key_with_its_hash(callgate):
    made = (await callgate("key", "--json")).json
    assert made["key_sha256"] == sha256(made["key"].encode()).hexdigest()
    assert made["key"] not in (await callgate("key")).out


def test_help_imports_no_server_code():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); "
    script += "import callgate_gateway.cli as c; c.main(['-h'])"
    ran = subprocess.run([sys.executable, "-c", script], env=environment(), capture_output=True, text=True, check=True)
    modules = set(ran.stdout.splitlines()[-1].split())
    ours = {name for name in modules if name.startswith(("callgate_gateway.", "callgate_registry"))}
    for_text = {"callgate_gateway.core", "callgate_gateway.core.hidden", "callgate_gateway.core.plurals"}
    assert {name for name in ours if not name.startswith("callgate_gateway.cli")} <= for_text
    assert not modules & {"starlette", "uvicorn", "aiohttp", "mcp", "pydantic", "httpx"}
