"""callgate runs rollback"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from callgate_gateway.cli.approvals import approve_if_confirmed
from callgate_gateway.cli.operate import owner_of
from callgate_gateway.cli.options import Config, Json, ask_gateway
from callgate_gateway.cli.output import print_json, print_table
from callgate_gateway.cli.terminal import say


def rollback(
    run: Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")],
    to: Annotated[
        str | None, typer.Option(metavar="X", help="Keep this finished step or call, and all before.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be undone, and change nothing.")] = False,
    skip: Annotated[list[str] | None, typer.Option(metavar="CALL", help="Leave this write as it is.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Whose run, if several use that id.")] = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Undo a run's writes, newest first. It needs a running gateway, and exits with 1 unless all is undone.

    If an undo needs approval, a terminal shows that call and asks.
    """
    body = {"agent": agent or owner_of(config, run), "run": run, "to": to, "dry_run": dry_run, "skip": skip or []}
    report = _roll_back(config, body)
    if json:
        print_json(report)
    else:
        try:
            while (held := _held(report)) and sys.stdin.isatty():
                if report["undone"] or report["cannot_undo"]:
                    say(f"So far: {len(report['undone'])} undone, {len(report['cannot_undo'])} left in place.")
                if not approve_if_confirmed(config, held):
                    break
                later = _roll_back(config, body)
                report = later | {"undone": report["undone"] + later["undone"]}  # It lists only its own undos.
        finally:
            _print(report)  # Also after Ctrl-C at the question, since some writes may be undone by then.
        _print_next_step(report)
    if not report["complete"]:
        raise typer.Exit(1)


def _roll_back(config: Path | None, body: dict[str, Any]) -> dict[str, Any]:
    return ask_gateway(config, "POST", "/admin/runs/rollback", json=body, timeout=None)


def _held(report: dict[str, Any]) -> str | None:
    return next((item.get("approval_id") for item in report["failed"]), None)


def _print(report: dict[str, Any]) -> None:
    undone, stopped = ("would be undone", "would stop") if report["dry_run"] else ("undone", "stopped")
    rows = [
        [item["call_id"], item["run_id"], item["tool"], state, item.get("message") or f"By {item['undo_tool']}."]
        for name, state in (("undone", undone), ("cannot_undo", "left"), ("failed", stopped))
        for item in report[name]
    ]
    if not rows:
        say("There is nothing to undo.")
        return
    print_table(["CALL", "RUN", "TOOL", "STATE", "DETAIL"], sorted(rows, reverse=True))
    left = f"{len(report['cannot_undo'])} left in place"
    say(f"{len(report['undone'])} {undone}, {left}, {report['remaining']} not reached.")


def _print_next_step(report: dict[str, Any]) -> None:
    if held := _held(report):
        say(f"To see the undo, run `callgate approvals show {held}`. To allow it, `callgate approvals approve {held}`.")
    for item in report["failed"]:
        skipping = f" To leave that write as it is, add --skip {item['call_id']}." if item["reason"] != "halted" else ""
        say(f"Once that is settled, run this again.{skipping}")
