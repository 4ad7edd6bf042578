"""The `callgate` command. Each command imports server code inside its body, so that `--help` stays quick."""

import atexit
import gc
import io
import os
import sys
from typing import Annotated

import apsw
import typer

from callgate_gateway.cli import (
    approvals,
    audit,
    audit_summary,
    backup,
    check,
    connect,
    evaluate,
    events,
    init,
    operate,
    policy,
    runs,
    serve,
    tokens,
    tools,
)
from callgate_gateway.cli.output import Failure
from callgate_gateway.cli.terminal import say, styled

app = typer.Typer(
    help="Makes each tool call of an AI agent valid, permitted, safely retried and recorded.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    serve.demo,
    init.init,
    init.key,
    connect.connect,
    serve.serve,
    check.check,
    check.schema,
    operate.halt,
    operate.resume,
    events.events,
    backup.backup,
    backup.restore,
    connect.stdio,
    connect.hook,
):
    app.command()(command)
app.command("import")(init.import_servers)
app.command("eval")(evaluate.evaluate)
app.add_typer(tools.app, name="tools")
app.add_typer(policy.app, name="policy")
app.add_typer(approvals.app, name="approvals")
app.add_typer(tokens.app, name="tokens")
audit.app.command()(audit_summary.summary)
app.add_typer(audit.app, name="audit")
app.add_typer(runs.app, name="runs")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"callgate {version('callgate')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:  # The process is ours.
        gc.set_threshold(20_000)  # A command leaves too little garbage to look for often, or at exit.
        atexit.register(gc.freeze)
        os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "1")  # It would search every installed package for them.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale lacks must not end a command.
    try:
        app(arguments, prog_name="callgate")
    except (Failure, OSError, apsw.Error) as error:
        say(styled("error: ", "bold red"), _cause(error), stderr=True)
        sys.exit(1)


def _cause(error: Exception) -> str:
    if isinstance(error, apsw.Error):
        return f"a database in the state folder cannot be used: {error}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)
