"""callgate init and callgate key"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from callgate_gateway.cli.options import DEFAULT_CONFIG, Config, Json, UnreadConfig, default_config
from callgate_gateway.cli.output import Failure, print_answer, print_json
from callgate_gateway.cli.terminal import say, styled


def init(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Where to write it.", show_default=".")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Write a starter deployment and print its new keys, once. Nothing is overwritten."""
    from callgate_gateway.cli.demo.example import AGENT, OPERATOR, write_example

    if folder and config:
        raise Failure("give a folder or -c, not both")
    path = config or default_config(folder or Path())
    try:
        keys = write_example(path)
    except FileExistsError as error:
        raise Failure(f"{error.filename} already exists, so nothing was written") from None
    if json:
        print_json({"config": str(path), "agents": {AGENT: keys.agent}, "operators": {OPERATOR: keys.operator}})
        return
    option = "" if path == DEFAULT_CONFIG else f" -c {shlex.quote(str(path))}"
    say(f"Wrote {path}, with tools/, policies/ and schemas/ (for your editor) beside it.")
    say()
    say("Keep these keys now. Only their hashes are stored, so they cannot be shown again.", style="bold")
    say(f"  agent {AGENT}:   ", styled(keys.agent, "cyan"))
    say(f"  operator {OPERATOR}:  ", styled(keys.operator, "cyan"))
    say()
    say("Next, each in a terminal of its own:", style="bold")
    say("  callgate demo --service-only", styled("  # the service behind the example tools", "dim"))
    say(f"  callgate serve{option}")


def key(config: UnreadConfig = None, json: Json = False) -> None:
    """Make a key for an agent or operator, and the hash to put in callgate.yaml."""
    from callgate_gateway.auth.identity import hash_key, new_key

    made = new_key()
    answer = {"key": made, "key_sha256": hash_key(made)}
    print_answer(json, answer, *(f"{name}: {value}" for name, value in answer.items()))
