"""Starting the service and the gateway that the script plays on."""

import errno
import logging
import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from callgate_gateway.app import Serving, listen, serve, serve_asgi
from callgate_gateway.cli.demo.agent import ScriptedAgent
from callgate_gateway.cli.demo.example import OPERATOR, Keys, write_example
from callgate_gateway.cli.demo.sales import SalesService
from callgate_gateway.cli.demo.script import Script
from callgate_gateway.cli.signals import stop_event
from callgate_gateway.cli.terminal import json_text, say, say_lines, styled
from callgate_gateway.config.deployment import Deployment, load_deployment
from callgate_gateway.config.state_location import STATE_FOLDER, State
from callgate_gateway.console.sign_in import single_use_link
from callgate_gateway.telemetry.logs import configure_logging

GATEWAY_ADDRESS = "127.0.0.1:8080"
SERVICE_ADDRESS = "127.0.0.1:9000"


async def run_demo(address: str, *, once: bool) -> None:
    """Raises OffScript if a scene does not go as narrated."""
    stop = stop_event()
    async with AsyncExitStack() as stack:
        config = Path(stack.enter_context(TemporaryDirectory(prefix="callgate-demo-"))) / "callgate.yaml"
        sales, sales_url = await stack.enter_async_context(_sales_service("127.0.0.1:0"))
        keys = write_example(config, sales_url)
        deployment = load_deployment(config, {})
        # Never the folder in CALLGATE_STATE_DIR, which is a real gateway's.
        deployment.opens = State(config, config.parent.resolve() / STATE_FOLDER, None)
        configure_logging(lambda: deployment.secrets.elsewhere)
        serving = await _start_gateway(stack, deployment, address)
        url = serving.url

        say(styled("Callgate", "bold"), f" is on {url}, in front of a sales service on SQLite.")
        say("The agent is a script and the orders are invented. Every answer is live.", style="dim")
        async with _client(url, keys.agent) as agent, _client(url, keys.operator) as operator:
            script = Script(ScriptedAgent(agent, "demo"), operator, sales, deployment.opens.folder)
            logging.disable(logging.WARNING)  # The script tells of the circuit itself.
            try:
                await script.play()
            finally:
                logging.disable(logging.NOTSET)
            if not once and not stop.is_set():
                await script.fail_in_a_loop()
                refunding = await script.ask_for_a_refund()
                _invite(url, keys, config, await single_use_link(serving.gateway, OPERATOR, keys.operator))
                await stop.wait()
                refunding.cancel()


async def run_service(address: str) -> None:
    stop = stop_event()
    async with _sales_service(address) as (_, url):
        say(f"The example sales service is on {url}, with orders for September 2024. Ctrl-C stops it.")
        await stop.wait()


@asynccontextmanager
async def _sales_service(address: str) -> AsyncIterator[tuple[SalesService, str]]:
    with closing(SalesService()) as sales:
        async with serve_asgi(sales.app, listen(address)) as url:
            yield sales, url


def _client(url: str, key: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=60, trust_env=False)


async def _start_gateway(stack: AsyncExitStack, deployment: Deployment, address: str) -> Serving:
    try:
        return await stack.enter_async_context(serve(deployment, address=address))
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
    say(f"{address} is taken, so the demo uses a free port.", style="yellow")
    return await stack.enter_async_context(serve(deployment, address=address.rpartition(":")[0] + ":0"))


def _invite(url: str, keys: Keys, config: Path, console_link: str) -> None:
    bearer = f"Bearer {keys.agent}"
    as_operator = [f"CALLGATE_URL={url}", f"CALLGATE_KEY={keys.operator}", *_this_program()]
    arguments = json_text({"date": "2024-09-01", "region": "east"})
    curl = ["curl", f"{url}/v1/tools/query_sales", "-H", f"Authorization: {bearer}", "-d", arguments]
    client = {"mcpServers": {"callgate": {"type": "http", "url": f"{url}/mcp", "headers": {"Authorization": bearer}}}}
    for heading, text in (
        ("Your turn. Call a tool:", shlex.join(curl)),
        ("Give the tools to an MCP client:", json_text(client, indent=2)),
        (
            "See the refunds that wait for you, then approve or reject:",
            shlex.join(["env", *as_operator, "approvals", "list"]),
        ),
        ("Read the audit log:", shlex.join([*_this_program(), "audit", "list", "-c", str(config)])),
        ("Open the console, where a run has failed in a loop and a refund waits for you:", url + console_link),
    ):
        say()
        say(heading, style="bold")
        say_lines(text, "cyan")
    say(f"That link works once. After that, sign in at {url}/console with {keys.operator}", style="dim")
    say()
    say("Serving until Ctrl-C, which also deletes this deployment and its keys.", style="dim")


def _this_program() -> list[str]:
    """How to run Callgate in another terminal, where this environment may not be active."""
    script = shutil.which("callgate", path=Path(sys.executable).parent)
    return [script] if script else [sys.executable, "-m", "callgate_gateway.cli"]
