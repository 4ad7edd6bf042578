"""docs/getting-started.md, followed from top to bottom. Only ports, keys and the repository's path are filled in."""

import asyncio
import json
import logging
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import anyio
import httpx
import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from callgate_gateway.cli import main
from callgate_gateway.config.deployment import load_deployment
from tests.docs.pages import blocks
from tests.support.commands import process, read_until
from tests.support.gateway import NO_TLS, bearer, unused_port
from tests.support.needs import ROOT, program
from tests.support.waiting import until

INSTALLING = "pip install --constraint constraints.txt ."  # Needs a registry. test_packaging.py installs the wheel.
HELD = "# approval_required"


class Reader:
    """Servers get a process each. Other `callgate` commands run in this one, which saves a second apiece."""

    def __init__(self, monkeypatch, capsys, terminals, own_values):
        self.monkeypatch, self.capsys, self.terminals, self.own_values = monkeypatch, capsys, terminals, own_values
        self.printed = []  # Each step, with its output.
        self.gateway = self.operator_key = None

    def fill_in(self, text):
        return re.sub("|".join(map(re.escape, self.own_values)), lambda found: self.own_values[found[0]], text)

    def saw(self, step):
        return [output for each, output in self.printed if step in each][-1]

    async def follow(self, block):
        if block.language == "sh":
            for line in block.lines:
                self.printed.append((line, await self.type(self.fill_in(line))))
        elif block.language == "yaml":
            with Path(block.file).open("a") as file:
                file.write(self.fill_in(block.text))
        elif block.language == "json":
            Path(".mcp.json").write_text(self.fill_in(block.text))
        else:
            self.printed.append((block.text, await self.python(self.fill_in(block.text))))

    async def type(self, line):
        match shlex.split(line, comments=True):
            case ["cd", folder]:
                self.monkeypatch.chdir(folder)
                Path("callgate.yaml").write_text(self.fill_in(Path("callgate.yaml").read_text()))
            case ["export", setting]:
                self.monkeypatch.setenv(*setting.split("="))
            case ["callgate", "demo", *options]:
                service = process("demo", *options, "--listen", self.own_values["127.0.0.1:9000"])
                return read_until(self.terminals.enter_context(service).stdout, "sales service is on")
            case ["callgate", "serve", *options]:
                self.stop_gateway()
                self.gateway = self.terminals.enter_context(process("serve", *options, env=dict(os.environ)))
                return read_until(self.gateway.stderr, "Serving on")
            case ["callgate", "approvals", "approve", "ID"]:
                (waiting,) = json.loads(await self.type("callgate approvals list --json"))["approvals"]
                return await self.type(f"callgate approvals approve {waiting['id']}")
            case ["callgate", "init", "mygate"]:
                # What the page says in words, before it leaves the first deployment.
                self.monkeypatch.setenv("CALLGATE_KEY", self.own_values["cg_..."])
                held = next(step for step, _ in self.printed if step.endswith(HELD))
                self.printed.append(("the repeat", await self.type(self.fill_in(held.removesuffix(HELD)))))
                self.printed.append(("an MCP client", await self.mcp_client()))
                return await asyncio.to_thread(self.callgate, ["init", "mygate"], 0)
            case ["callgate", *arguments]:
                if arguments[:2] == ["tools", "call"]:
                    await until(self.edits_are_in_force)
                    await until(lambda: self.is_listed(arguments[2]))
                return await asyncio.to_thread(self.callgate, arguments, 1 if line.endswith(HELD) else 0)
            case ["curl" | "(umask", *_]:
                return (await anyio.run_process(line)).stdout.decode()
            case _:
                assert line == INSTALLING
        return ""

    def stop_gateway(self):
        if self.gateway:
            self.gateway.terminate()
            assert self.gateway.wait() == 0

    def callgate(self, arguments, status):
        self.capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(arguments)
        out, err = self.capsys.readouterr()
        assert ended.value.code == status, out + err
        if arguments[0] == "init":
            self.own_values["cg_..."], self.operator_key = re.findall(r"cg_\S+", out)
            self.own_values["cg_operator..."] = self.operator_key
        return out

    async def edits_are_in_force(self):
        async with httpx.AsyncClient(headers=bearer(self.operator_key), verify=NO_TLS, trust_env=False) as http:
            status = (await http.get(self.fill_in("http://127.0.0.1:8080/admin/status"))).json()
        all_up = all(each["state"] == "up" for each in status["upstreams"].values())
        return all_up and status["version"] == load_deployment(Path("callgate.yaml")).version

    async def is_listed(self, tool):
        """A server is up a moment before its tools are pinned."""
        return tool in await self.mcp_client()

    async def python(self, code):
        return (await anyio.run_process([sys.executable, "-c", code])).stdout.decode()

    async def mcp_client(self):
        async with (
            httpx2.AsyncClient(headers=bearer(self.own_values["cg_..."]), verify=NO_TLS) as http,
            Client(streamable_http_client(self.fill_in("http://127.0.0.1:8080/mcp"), http_client=http)) as client,
        ):
            return [tool.name for tool in (await client.list_tools()).tools]


@pytest.fixture
def reader(monkeypatch, capsys, tmp_path, api):
    program("curl")
    monkeypatch.setenv("PATH", f"{Path(program('mcp-server-git')).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("CALLGATE_URL", "SALES_URL", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.chdir(tmp_path)
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q", "repo"], check=True)
    subprocess.run([*git, "-C", "repo", "commit", "-q", "--allow-empty", "-m", "The first commit"], check=True)
    own_values = {f"127.0.0.1:{port}": f"127.0.0.1:{unused_port()}" for port in (8080, 9000)}
    own_values |= {"http://127.0.0.1:9100": api.url, "/srv/repo": str(tmp_path / "repo")}
    with ExitStack() as terminals:
        reader = Reader(monkeypatch, capsys, terminals, own_values)
        yield reader
        reader.stop_gateway()


async def test_each_step_does_what_the_page_says(reader, api):
    for block in blocks(ROOT / "docs/getting-started.md"):
        await reader.follow(block)

    assert "total" in reader.saw("tools call query_sales") and "query_sales" in reader.saw("audit list")
    assert json.loads(reader.saw("curl"))["run_id"] == "task-1"
    assert 'Did you mean "east"?' in reader.saw("from callgate import")
    assert "query_sales" in await reader.mcp_client()
    assert [(each.target, each.headers["Authorization"]) for each in api.received] == [("/tickets/7", "Bearer ...")]
    assert "query_sales" in reader.saw("tools list") and "mcpServers" in reader.saw("callgate connect")
    assert {"git_log", "git_commit"} <= set(reader.saw("an MCP client"))
    assert "The first commit" in reader.saw("call git_log")
    assert "approval_required" in reader.saw("call git_create_branch")
    assert "Created branch 'idea'" in reader.saw("the repeat")
    assert "no problems" in reader.saw("callgate check")
