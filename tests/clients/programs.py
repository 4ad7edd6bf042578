"""How to start each client without a terminal, against the scripted model, with its telemetry and updates off."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import anyio

from tests.clients.model import Use
from tests.support.needs import ROOT

MODULES = Path(__file__).parent / "node_modules"
NODE_FOLDER = ROOT / "tests" / "conformance" / "node_modules" / ".bin"


class Program:
    name: str  # As `callgate connect` takes it.
    RESUMED: tuple  # The arguments that carry on the latest conversation.

    def __init__(self, folder, model):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], "run `make clients`, which leaves only loopback"
        self.model = model
        self.home, self.project = folder / "home", folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        path = os.pathsep.join(map(str, [Path(sys.executable).parent, NODE_FOLDER, "/usr/bin", "/bin"]))
        self.env = {"PATH": path, "HOME": str(self.home), "TMPDIR": str(folder), "DO_NOT_TRACK": "1"}

    async def connect(self, url, key):
        """Does as a user would with what `callgate connect` prints."""
        printed = await anyio.run_process(["callgate", "connect", self.name], env=self.env | {"CALLGATE_URL": url})
        self.install(printed.stdout.decode())
        self.env["CALLGATE_KEY"] = key

    async def converse(self, *steps, how=(), prompt="Go on."):
        """Runs the program for one prompt. Gives what the model was shown of each of its calls."""
        self.model.script.extend(steps)
        self.output = await self.run(*self.command(how, prompt))
        assert not self.model.script, self.output
        return [self.model.results[step.id] for step in steps if isinstance(step, Use)]

    async def run(self, *command, given=b"\n"):
        done = await anyio.run_process(
            command, input=given, env=self.env, cwd=self.project, stderr=subprocess.STDOUT, check=False
        )
        assert done.returncode == 0, done.stdout.decode()
        return done.stdout.decode()


class ClaudeCode(Program):
    name = "claude-code"
    RESUMED = ("--continue",)

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.env |= {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_API_KEY": "scripted"}
        switches = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"]
        self.env |= dict.fromkeys([*switches, "DISABLE_AUTOUPDATER"], "1")
        # On a busy machine it would begin its turn before it has the tools.
        self.env |= {"MCP_TIMEOUT": "100000", "MCP_CONNECT_TIMEOUT_MS": "100000", "MCP_CONNECTION_NONBLOCKING": "0"}

    def install(self, printed):
        settings = json.loads(printed)
        _write(self.project / ".mcp.json", json.dumps({"mcpServers": settings.pop("mcpServers")}))
        _write(self.project / ".claude" / "settings.json", json.dumps(settings))

    def give_up_after(self, seconds):
        self.env["MCP_TOOL_TIMEOUT"] = str(seconds * 1000)

    def use(self, tool, **arguments):
        return Use(f"mcp__callgate__{tool}", arguments)

    def read(self, uri):
        return Use("ReadMcpResourceTool", {"server": "callgate", "uri": uri})

    def command(self, how, prompt):
        launcher = MODULES / "@anthropic-ai" / "claude-code" / "cli-wrapper.cjs"
        return ["node", launcher, "--allowedTools=mcp__callgate", *how, "--print", prompt]


class Codex(Program):
    name = "codex"
    RESUMED = ("resume", "--last")

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.options = {
            "model": "scripted",
            "model_provider": "scripted",
            "model_providers.scripted.name": "scripted",
            "model_providers.scripted.base_url": f"{model.url}/v1",
            "mcp_servers.callgate.default_tools_approval_mode": "approve",
            "mcp_servers.callgate.startup_timeout_sec": 100,  # For a busy machine.
            "analytics.enabled": False,
            "feedback.enabled": False,
            "otel.metrics_exporter": "none",
            "features.plugins": False,
            "check_for_update_on_startup": False,
        }

    @property
    def thread(self):
        return re.search(r"session id: (\S+)", self.output)[1]

    def install(self, printed):
        _write(self.home / ".codex" / "config.toml", printed)

    def give_up_after(self, seconds):
        self.options["mcp_servers.callgate.tool_timeout_sec"] = seconds

    def use(self, tool, **arguments):
        return Use(f"mcp__callgate.{tool}", arguments)

    def read(self, uri):
        return Use("read_mcp_resource", {"server": "callgate", "uri": uri})

    def command(self, how, prompt):
        options = [f"--config={name}={json.dumps(value)}" for name, value in self.options.items()]
        return [MODULES / ".bin" / "codex", *options, "exec", "--skip-git-repo-check", *how, prompt]


class Gemini(Program):
    name = "gemini"
    RESUMED = ("--resume", "latest")

    def __init__(self, folder, model):
        super().__init__(folder, model)
        self.env |= {"GOOGLE_GEMINI_BASE_URL": model.url, "GEMINI_API_KEY": "scripted"}
        self.env |= {"GEMINI_CLI_TRUST_WORKSPACE": "true", "GEMINI_CLI_NO_RELAUNCH": "true"}
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        _write(self.home / ".gemini" / "settings.json", json.dumps(settings))

    def install(self, printed):
        _write(self.project / ".gemini" / "settings.json", printed)

    def use(self, tool, **arguments):
        return Use(f"mcp_callgate_{tool}", arguments)

    def read(self, uri):
        return Use("read_mcp_resource", {"uri": uri})

    def command(self, how, prompt):
        return [MODULES / ".bin" / "gemini", "--model=scripted", "--yolo", *how, "--prompt", prompt]


def _write(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
