"""callgate stdio"""

import secrets
from typing import Annotated

import typer

from callgate_gateway.cli.options import Config
from callgate_gateway.cli.output import Failure

Run = Annotated[str | None, typer.Option(metavar="ID", help="The run of every call.", show_default="new each launch")]


def stdio(run: Run = None, config: Config = None) -> None:
    """Serve a gateway's tools to an MCP client that can only launch a command. Reads CALLGATE_URL and CALLGATE_KEY."""
    import asyncio

    from callgate_gateway.cli.bridge import run_bridge
    from callgate_gateway.cli.remote import Remote

    run_id = f"stdio-{secrets.token_hex(8)}" if run is None else run.strip()
    if not run_id or not run_id.isprintable():
        raise Failure("--run takes an id of printable characters")
    asyncio.run(run_bridge(Remote(config).async_client({"X-Run-Id": run_id})))
