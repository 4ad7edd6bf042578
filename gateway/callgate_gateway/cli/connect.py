"""callgate connect, and the commands that its settings launch: stdio and hook"""

import os
import re
import secrets
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from callgate_gateway.cli.client_settings import CLIENTS
from callgate_gateway.cli.options import Config, UnreadConfig
from callgate_gateway.cli.output import Failure, print_lines
from callgate_gateway.cli.terminal import say

Run = Annotated[str | None, typer.Option(metavar="ID", help="The run of every call.", show_default="new each launch")]
Follow = Annotated[
    Literal["claude-code", "codex", "gemini"] | None,
    typer.Option(help="Give each conversation of this client its own run. See `callgate connect`."),
]

_OTHER_NAMES = {"gemini-cli": "gemini", "vs-code": "vscode", "codex-cli": "codex"}


def connect(
    client: Annotated[str, typer.Argument(help=f"One of {', '.join(CLIENTS)}.")], config: Config = None
) -> None:
    """Print an MCP client's settings for this gateway. It changes no file, and prints no key."""
    from callgate_gateway.cli.gateway_trust import CA_VARIABLE, name_in
    from callgate_gateway.cli.remote import find_gateway

    name = re.sub(r"[ _]", "-", client.lower())
    if (write := CLIENTS.get(_OTHER_NAMES.get(name, name))) is None:
        raise Failure(f'there are no settings for "{client}"; choose one of {", ".join(CLIENTS)}')
    url, certificate = find_gateway(config)
    if url.port == 0:
        raise Failure("the gateway picks its port when it starts; set CALLGATE_URL to the URL that it prints")
    base = url.copy_with(userinfo=b"", query=None, fragment=None)
    if certificate:
        base = base.copy_with(host=name_in(certificate, base.host))
    env = {"CALLGATE_URL": str(base).rstrip("/").removesuffix("/mcp")}
    if base.scheme == "https" and (ca_file := os.environ.get(CA_VARIABLE) or certificate):
        env[CA_VARIABLE] = os.path.abspath(ca_file)
    settings = write(env, _program())
    print_lines([settings.text])
    for line in [*settings.advice, "Remove the client's own entries for the gateway's servers, or it can go round it."]:
        say(line, style="dim", stderr=True)


def stdio(run: Run = None, follow: Follow = None, config: Config = None) -> None:
    """Serve a gateway to an MCP client that launches a command. Reads CALLGATE_URL and CALLGATE_KEY."""
    import asyncio

    from callgate_gateway.cli.bridge import run_bridge
    from callgate_gateway.cli.conversations import ClaudeCode, Codex, Hooked
    from callgate_gateway.cli.remote import Remote

    if follow and run is not None:
        raise Failure("--follow takes the run from each conversation, so it takes no --run")
    if follow:
        conversations = Codex() if follow == "codex" else (Hooked if follow == "gemini" else ClaudeCode)(os.getppid())
        return asyncio.run(run_bridge(Remote(config).async_client({}), conversations))
    run_id = f"stdio-{secrets.token_hex(8)}" if run is None else run.strip()
    if not run_id or not run_id.isprintable():
        raise Failure("--run takes an id of printable characters")
    return asyncio.run(run_bridge(Remote(config).async_client({"X-Run-Id": run_id})))


def hook(pid: Annotated[int, typer.Argument(min=1, help="The client's process.")], config: UnreadConfig = None) -> None:
    """Tell `stdio --follow` which conversation a client is in. The client runs this, with its event as input."""
    from callgate_gateway.cli.conversations import HookEvent, note_event

    try:
        note_event(pid, msgspec.json.decode(sys.stdin.buffer.read(), type=HookEvent))
    except msgspec.DecodeError as error:
        raise Failure(f"the input is not the event of a client's hook: {error}") from None


def _program() -> str:
    """In full, since a client's PATH seldom has the environment that Callgate is installed in."""
    installed = shutil.which("callgate", path=sysconfig.get_path("scripts")) or shutil.which("callgate")
    return str(Path(installed).absolute()) if installed else "callgate"
