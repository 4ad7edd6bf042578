"""callgate tools diff and accept"""

from typing import Annotated

import typer

from callgate_gateway.cli.options import Config, Json
from callgate_gateway.cli.output import print_json
from callgate_gateway.cli.terminal import say, styled


def diff(config: Config = None, json: Json = False) -> None:
    """Show the MCP definitions that the running gateway holds back because they are new or changed."""
    from callgate_gateway.cli.remote import Remote

    answer = Remote(config).ask("GET", "/admin/tools/changes")
    if json:
        print_json(answer)
        return
    for change in answer["changes"]:
        say(
            styled(change["tool"], "bold"),
            f"  {change['change']}; accept exactly this with: ",
            f"callgate tools accept {change['digest']}",
        )
        for line in change["diff"][2:]:
            say(line, style={"+": "green", "-": "red", "@": "dim"}.get(line[:1], ""))
        say()
    if not answer["changes"]:
        say("Nothing is held back.")


def accept(
    names: Annotated[
        list[str] | None, typer.Argument(help="Tools, upstreams, or digests from `diff`. With none, every change.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Serve definitions that are held back. Needs an admin's key."""
    from callgate_gateway.cli.remote import Remote

    answer = Remote(config).ask("POST", "/admin/tools/accept", json={"tools": names or None})
    if json:
        print_json(answer)
        return
    for change in answer["accepted"]:
        say(f"Accepted {change['tool']} ({change['change']}).")
    if not answer["accepted"]:
        say("Nothing is held back.")
