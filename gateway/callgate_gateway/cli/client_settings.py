"""What each MCP client is to be told about a gateway, and what its user should know."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from callgate_gateway.cli.terminal import json_text

Gateway = dict[str, str]  # CALLGATE_URL, and perhaps CALLGATE_CA_FILE.

_EXPORT = "Export the agent's key, which `callgate init` printed, as CALLGATE_KEY where you start {}."
_FOLLOWED = "Each conversation is one run, also when it is resumed, forked or handed to a subagent."
_NEEDS_HOOKS = "The hooks name the conversation. Without them every call is refused."


@dataclass(frozen=True)
class Settings:
    text: str
    advice: list[str]


def _claude_code(gateway: Gateway, program: str) -> Settings:
    tools = "^(mcp__callgate__.*|ReadMcpResource.*)$"
    settings = _with_hooks(gateway, program, "claude-code", "PreToolUse", tools)
    place = "Put `mcpServers` in .mcp.json and `hooks` in .claude/settings.json."
    return Settings(settings, [place, _EXPORT.format("Claude Code"), _FOLLOWED, _NEEDS_HOOKS])


def _gemini(gateway: Gateway, program: str) -> Settings:
    settings = _with_hooks(gateway, program, "gemini", "BeforeTool", "^(mcp_callgate_.*|read_mcp_resource)$")
    place = "Put this in .gemini/settings.json, in your project or your home folder."
    runs = "Each conversation is one run, also after --resume. A saved chat joins the run of the one that loads it."
    return Settings(settings, [place, _EXPORT.format("Gemini CLI"), runs, _NEEDS_HOOKS])


def _with_hooks(gateway: Gateway, program: str, client: str, before_call: str, tools: str) -> str:
    env = {**gateway, "CALLGATE_KEY": "${CALLGATE_KEY}"}
    # Only status 2 stops the call. Any other failure would let it go on in the run of an earlier conversation.
    hooks = [{"type": "command", "command": f"{shlex.quote(program)} hook $PPID || exit 2"}]
    return _json(
        mcpServers={"callgate": {"command": program, "args": ["stdio", "--follow", client], "env": env}},
        hooks={"SessionStart": [{"hooks": hooks}], before_call: [{"matcher": tools, "hooks": hooks}]},
    )


def _codex(gateway: Gateway, program: str) -> Settings:
    lines = [
        "[mcp_servers.callgate]",
        f"command = {json_text(program)}",
        'args = ["stdio", "--follow", "codex"]',
        f"env = {{ {', '.join(f'{name} = {json_text(value)}' for name, value in gateway.items())} }}",
        'env_vars = ["CALLGATE_KEY", "CODEX_HOME"]',
        "required = true",  # Otherwise Codex may begin a turn before it has the tools.
        "startup_timeout_sec = 30",
        "tool_timeout_sec = 3600",  # The gateway has a deadline for each tool, and says what became of the call.
    ]
    place = "Put this in ~/.codex/config.toml. With `required`, Codex starts only while the gateway is up."
    return Settings("\n".join(lines), [place, _EXPORT.format("Codex"), _FOLLOWED])


def _vscode(gateway: Gateway, program: str) -> Settings:
    key = {"type": "promptString", "id": "callgate-key", "description": "Callgate agent key", "password": True}
    server = {"type": "http", "url": _endpoint(gateway), "headers": {"Authorization": "Bearer ${input:callgate-key}"}}
    advice = [
        "Put this in .vscode/mcp.json. VS Code asks for an agent's key, and keeps it outside the file.",
        "Each chat is one run. A request that VS Code sends without the chat's id is in the agent's run `implicit`.",
    ]
    return Settings(_json(inputs=[key], servers={"callgate": server}), advice + _own_authority(gateway))


def _cursor(gateway: Gateway, program: str) -> Settings:
    server = {"url": _endpoint(gateway), "headers": {"Authorization": "Bearer ${env:CALLGATE_KEY}"}}
    advice = [
        "Put this in .cursor/mcp.json, in your project or your home folder.",
        _EXPORT.format("Cursor"),
        "Cursor sends no conversation id, so all its chats share the agent's run `implicit`: "
        "what one chat reads binds them all, and is forgotten after an hour.",
    ]
    return Settings(_json(mcpServers={"callgate": server}), advice + _own_authority(gateway))


def _claude_desktop(gateway: Gateway, program: str) -> Settings:
    server = {"command": program, "args": ["stdio"], "env": {**gateway, "CALLGATE_KEY": "YOUR-AGENT-KEY"}}
    advice = [
        "Put this in claude_desktop_config.json (Settings, Developer, Edit Config).",
        "Replace YOUR-AGENT-KEY with an agent's key: Claude Desktop does not read your shell's variables.",
        "Claude Desktop sends no conversation id, so a run is one launch of the app: what one chat reads binds them "
        'all, and a restart forgets that and their approvals. To keep one run for good, add "--run", "NAME" to `args`.',
    ]
    return Settings(_json(mcpServers={"callgate": server}), advice)


def _endpoint(gateway: Gateway) -> str:
    return f"{gateway['CALLGATE_URL']}/mcp"


def _own_authority(gateway: Gateway) -> list[str]:
    advice = "If the gateway's certificate is from your own authority, add that to the system's trusted ones."
    return [advice] if "CALLGATE_CA_FILE" in gateway else []


def _json(**settings: Any) -> str:
    return json_text(settings, indent=2)


# Each takes the gateway's variables and the path of the `callgate` program.
CLIENTS: dict[str, Callable[[Gateway, str], Settings]] = {
    "claude-code": _claude_code,
    "claude-desktop": _claude_desktop,
    "codex": _codex,
    "cursor": _cursor,
    "gemini": _gemini,
    "vscode": _vscode,
}
