"""callgate tools diff and accept"""

from typing import Annotated

import typer

from callgate_gateway.cli.options import Config, Json, ask_gateway
from callgate_gateway.cli.output import print_answer
from callgate_gateway.cli.terminal import say, styled


def diff(config: Config = None, json: Json = False) -> None:
    """Show the MCP definitions that the running gateway holds back because they are new or changed."""
    answer = ask_gateway(config, "GET", "/admin/tools/changes")
    if json or not answer["changes"]:
        print_answer(json, answer, "Nothing is held back.")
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


def accept(
    names: Annotated[
        list[str] | None, typer.Argument(help="Tools, upstreams, or digests from `diff`. With none, every change.")
    ] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Serve definitions that are held back. Needs an admin's key."""
    answer = ask_gateway(config, "POST", "/admin/tools/accept", json={"tools": names or None})
    accepted = [f"Accepted {change['tool']} ({change['change']})." for change in answer["accepted"]]
    print_answer(json, answer, *(accepted or ["Nothing is held back."]))
