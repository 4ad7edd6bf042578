"""callgate init, import and key"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from callgate_gateway.cli.options import DEFAULT_CONFIG, Config, Json, UnreadConfig, config_path, default_config
from callgate_gateway.cli.output import Failure, print_answer, print_json
from callgate_gateway.cli.terminal import say, styled
from callgate_gateway.core.plurals import counted

if TYPE_CHECKING:
    from callgate_gateway.cli.importing.plan import Plan

_CLIENT_FILE = "The settings of Claude Desktop, Claude Code, Cursor, VS Code, Gemini CLI or Codex."


def init(
    folder: Annotated[Path | None, typer.Argument(metavar="[DIR]", help="Where to write it.", show_default=".")] = None,
    source: Annotated[Path | None, typer.Option("--from", metavar="FILE", help=_CLIENT_FILE)] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Write a deployment of your MCP servers, or of the example, and print its keys once. Nothing is overwritten."""
    from callgate_gateway.cli.demo.example import AGENT, OPERATOR, SUITE, write_example

    if folder and config:
        raise Failure("give a folder or -c, not both")
    path = config or default_config(folder or Path())
    try:
        if source:
            from callgate_gateway.cli.importing.plan import plan_deployment

            _carry_out(plan_deployment(path, source), json)
            return
        keys = write_example(path)
    except FileExistsError as error:
        advice = "; `callgate import` adds to a deployment" if source and path.exists() else ""
        raise Failure(f"{error.filename} already exists, so nothing was written{advice}") from None
    if json:
        print_json({"config": str(path), "agents": {AGENT: keys.agent}, "operators": {OPERATOR: keys.operator}})
        return
    say(f"Wrote {path}, with tools/, policies/ and schemas/ (for your editor) beside it.")
    say(f"{path.parent / SUITE} has tasks for `callgate eval`.")
    _print_keys({AGENT: keys.agent}, {OPERATOR: keys.operator})
    say()
    say("Next, each in a terminal of its own:", style="bold")
    say("  callgate demo --service-only", styled("  # the service behind the example tools", "dim"))
    say(f"  callgate serve{_config_option(path)}")


def import_servers(
    source: Annotated[Path, typer.Argument(metavar="FILE", help=_CLIENT_FILE)],
    config: Config = None,
    json: Json = False,
) -> None:
    """Add the MCP servers in a client's settings to the deployment. The client's file is never changed."""
    from callgate_gateway.cli.importing.plan import plan_import

    _carry_out(plan_import(config_path(config), source), json)


def _carry_out(plan: "Plan", json: bool) -> None:
    plan.write()
    if json:
        report = ("added", "present", "skipped", "notes", "unset", "agents", "operators")
        print_json({"config": str(plan.config), **{key: getattr(plan, key) for key in report}})
        return
    if plan.added:
        say(f"Added {counted(len(plan.added), 'server')} to {plan.config}. Reads are allowed; the rest needs approval.")
    else:
        say(f"Nothing was added to {plan.config}.")
    for upstream, name in plan.added.items():
        say(f"  {upstream}", "" if upstream == name else f' (was "{name}")')
    for upstream, name in plan.present.items():
        say(f'  "{name}" is already there, as {upstream}')
    for line in (*(f"skipped {each}" for each in plan.skipped), *plan.notes):
        say(f"  {line}", style="yellow")
    if plan.variables:
        say(f"Secrets are in {plan.env_file}, which only you can read and git ignores.")
    if plan.unset:
        say(f"Set these in {plan.env_file} or the gateway's environment: {', '.join(plan.unset)}", style="bold yellow")
    _print_keys(plan.agents, plan.operators)
    option = _config_option(plan.config)
    say()
    say("Next:", style="bold")
    for command, purpose in (
        (f"callgate serve{option}", "in a terminal of its own; one that is running reloads"),
        (f"callgate connect {plan.client or 'CLIENT'}{option}", "settings to use in place of these servers' entries"),
        (f"callgate approvals list{option}", "calls that wait for you, with an operator's key in CALLGATE_KEY"),
    ):
        say(f"  {command}", styled(f"  # {purpose}", "dim"))


def _print_keys(agents: dict[str, str], operators: dict[str, str]) -> None:
    if agents or operators:
        say()
        say("Keep these keys now. Only their hashes are stored, so they cannot be shown again.", style="bold")
    for kind, keys in (("agent", agents), ("operator", operators)):
        for name, made in keys.items():
            say(f"  {kind} {name}: ".ljust(19), styled(made, "cyan"))


def _config_option(config: Path) -> str:
    return "" if config == DEFAULT_CONFIG else f" -c {shlex.quote(str(config))}"


def key(config: UnreadConfig = None, json: Json = False) -> None:
    """Make a key for an agent or operator, and the hash to put in callgate.yaml."""
    from callgate_gateway.auth.identity import hash_key, new_key

    made = new_key()
    answer = {"key": made, "key_sha256": hash_key(made)}
    print_answer(json, answer, *(f"{name}: {value}" for name, value in answer.items()))
