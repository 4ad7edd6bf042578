"""docs/getting-started.md and the examples that continue it, followed in order. Only ports and keys are filled in."""

import asyncio
import io
import json
import logging
import os
import re
import shlex
import subprocess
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

INSTALLING = ("make install", ". .venv/bin/activate")  # They made the environment that the tests run in.
AGENT_KEY, OPERATOR_KEY = "cg_agent...", "cg_operator..."


class Keyboard(io.StringIO):
    def isatty(self):
        return True


class Reader:
    """Servers get a process each. Other `callgate` commands run in this one, which saves a second apiece."""

    def __init__(self, monkeypatch, capsys, terminals, own_values):
        self.monkeypatch, self.capsys, self.terminals, self.own_values = monkeypatch, capsys, terminals, own_values
        self.printed = []  # Each step, with its output.
        self.branches = []  # Each branch that the practice repository has been on.
        self.gateway = self.admin = None

    def fill_in(self, text):
        return re.sub("|".join(map(re.escape, self.own_values)), lambda found: self.own_values[found[0]], text)

    def saw(self, step):
        return [output for each, output in self.printed if step in each][-1]

    async def follow(self, block):
        if block.language == "sh":
            for line in block.lines:
                self.printed.append((line, await self.type(self.fill_in(line))))
                self.note_branch()
        elif block.language == "yaml":
            Path(block.file).parent.mkdir(exist_ok=True)
            with Path(block.file).open("a") as file:
                file.write(self.fill_in(block.text))
        else:
            Path(".mcp.json").write_text(block.text)

    def note_branch(self):
        head = Path("../practice/.git/HEAD")
        if head.exists() and [branch := head.read_text().strip().rpartition("/")[2]] != self.branches[-1:]:
            self.branches.append(branch)

    async def type(self, line):
        match shlex.split(line, comments=True):
            case ["cd", folder]:
                self.monkeypatch.chdir(folder)
                if (settings := Path("callgate.yaml")).exists():
                    settings.write_text(self.fill_in(settings.read_text()))
            case ["export", setting]:
                self.monkeypatch.setenv(*setting.split("="))
            case [setting] if setting.startswith("admin="):
                self.admin = setting.removeprefix("admin=")
            case ["CALLGATE_KEY=$admin", *command]:
                with self.monkeypatch.context() as operator:
                    operator.setenv("CALLGATE_KEY", self.admin)
                    operator.setattr("sys.stdin", Keyboard("y\n"))
                    return await self.type(shlex.join(command))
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
            case ["callgate", *arguments]:
                refused = re.search(r"# (denied|approval_required)$", line)
                if arguments[:2] == ["tools", "call"]:
                    await until(self.edits_are_in_force)
                    if not refused:
                        await until(lambda: self.is_listed(arguments[2]))
                out = await asyncio.to_thread(self.callgate, arguments, 1 if refused else 0)
                assert not refused or out.startswith(refused[1])
                return out
            case ["git" | "echo", *_]:
                await anyio.run_process(line)
            case _:
                assert line in INSTALLING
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
            self.own_values[AGENT_KEY], self.own_values[OPERATOR_KEY] = re.findall(r"cg_\S+", out)
        return out

    async def edits_are_in_force(self):
        headers = bearer(self.own_values[OPERATOR_KEY])
        async with httpx.AsyncClient(headers=headers, verify=NO_TLS, trust_env=False) as http:
            status = (await http.get(self.fill_in("http://127.0.0.1:8080/admin/status"))).json()
        all_up = all(each["state"] == "up" for each in status["upstreams"].values())
        return all_up and status["version"] == load_deployment(Path("callgate.yaml")).version

    async def is_listed(self, tool):
        """A server is up a moment before its tools are pinned."""
        return tool in await self.mcp_client()

    async def mcp_client(self):
        async with (
            httpx2.AsyncClient(headers=bearer(self.own_values[AGENT_KEY]), verify=NO_TLS) as http,
            Client(streamable_http_client(self.fill_in("http://127.0.0.1:8080/mcp"), http_client=http)) as client,
        ):
            return [tool.name for tool in (await client.list_tools()).tools]


@pytest.fixture
def reader(monkeypatch, capsys, tmp_path, api):
    monkeypatch.setenv("PATH", f"{Path(program('mcp-server-git')).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("CALLGATE_URL", "SALES_URL", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(logging.root, "handlers", [])
    git = [program("git"), "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    subprocess.run([*git, "init", "-q", "-b", "main", tmp_path / "clone"], check=True)
    monkeypatch.chdir(tmp_path / "clone")
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "The first commit"], check=True)
    own_values = {f"127.0.0.1:{port}": f"127.0.0.1:{unused_port()}" for port in (8080, 9000)}
    own_values["http://127.0.0.1:9100"] = api.url
    with ExitStack() as terminals:
        reader = Reader(monkeypatch, capsys, terminals, own_values)
        yield reader
        reader.stop_gateway()


def opening_example(page):
    """The blocks above the page's first section."""
    first_section = page.read_text().partition("\n## ")[0].count("\n")
    return [block for block in blocks(page) if int(block.place.rpartition(":")[2]) <= first_section]


async def test_each_step_does_what_the_page_says(reader, api):
    *own_servers, example = blocks(ROOT / "docs/getting-started.md")
    for block in own_servers:
        await reader.follow(block)

    assert "The first commit" in reader.saw("call git_log") and "no problems" in reader.saw("callgate check")
    assert "Leave your changes uncommitted" in reader.saw("call git_commit")
    assert reader.branches == ["main", "start", "idea", "start"]
    assert "Approve it and go on?" in reader.saw("runs rollback") and "1 undone" in reader.saw("runs rollback")
    assert "The rollback is complete" in reader.saw("runs show") and "mcpServers" in reader.saw("callgate connect")
    assert {"git_log", "git_checkout"} <= set(await reader.mcp_client())

    for block in opening_example(ROOT / "docs/tools.md") + opening_example(ROOT / "docs/mcp-servers.md"):
        await reader.follow(block)

    assert [(each.target, each.headers["Authorization"]) for each in api.received] == [("/tickets/7", "Bearer abc123")]
    assert "day_of_week" in reader.saw("call clock_get_current_time")

    await reader.follow(example)

    assert "total" in reader.saw("call query_sales")
