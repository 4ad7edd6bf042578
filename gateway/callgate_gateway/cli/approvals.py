"""callgate approvals"""

import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import msgspec
import typer

from callgate_gateway.cli.operate import Reason
from callgate_gateway.cli.options import Config, Json, ask_gateway
from callgate_gateway.cli.output import Failure, print_answer, print_table
from callgate_gateway.cli.terminal import json_text, say
from callgate_gateway.core.plurals import counted

app = typer.Typer(help="Decide the calls that wait for a person.", no_args_is_help=True)

_IDS_AT_ONCE = 500

ApprovalId = Annotated[str, typer.Argument(metavar="ID", help="From `approvals list`.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's requests.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="Only those for this tool.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="Only this run's.")]
Rule = Annotated[str | None, typer.Option(metavar="ID", help="Only those that this rule held.")]


@app.command("list")
def list_approvals(
    config: Config = None,
    decided: Annotated[bool, typer.Option("--all", help="Also those decided and not yet used.")] = False,
    agent: Agent = None,
    tool: Tool = None,
    run: Run = None,
    rule: Rule = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the oldest N.")] = None,
    json: Json = False,
) -> None:
    """Show each waiting call with its exact arguments."""
    where = _given(agent=agent, tool=tool, run=run, rule=rule)
    params = _given(status="all" if decided else "pending", limit=limit, **where)
    answer = ask_gateway(config, "GET", "/admin/approvals", params=params)
    waiting = answer["approvals"]
    if json or not waiting:
        return print_answer(json, answer, "No waiting call matches." if where else "No call is waiting.")
    _print_requests(waiting)
    if answer["next_cursor"]:
        say(f"These are the oldest {len(waiting):,} of {answer['total']:,}.")
    return None


@app.command()
def show(approval_id: ApprovalId, config: Config = None, json: Json = False) -> None:
    """Show one request and its history, even after it was used or has expired."""
    answer = ask_gateway(config, "GET", _path(approval_id))
    if json:
        return print_answer(json, answer)
    if answer["approval"]:
        _print_requests([answer["approval"]])
    for call in answer["same_calls"] or ():
        who = f"{call['call_id']}, by {call['agent']} at {call['time']}"
        say(f"A call with the same recorded arguments has already succeeded: {who}", style="yellow")
    if answer["history"]:
        _print_history(answer["history"])
    return None


@app.command()
def approve(approval_id: ApprovalId, reason: Reason = None, config: Config = None, json: Json = False) -> None:
    """Let the agent make that exact call, once. At a terminal it asks first if the call could not be made now."""
    shown = None
    if sys.stdin.isatty() and not json and (request := ask_gateway(config, "GET", _path(approval_id))["approval"]):
        shown = request["state"]
        if request["status"] == "pending" and request["warnings"]:
            _print_warnings(request)
            typer.confirm("Approve anyway?", abort=True)
    _decide(config, approval_id, "approve", {"reason": reason, "shown": shown}, json)


@app.command()
def reject(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="From `approvals list`.")] = None,
    agent: Agent = None,
    tool: Tool = None,
    run: Run = None,
    rule: Rule = None,
    reason: Reason = None,
    config: Config = None,
    json: Json = False,
) -> None:
    """Refuse these calls, or all pending ones that match. One id alone also takes back an unused approval."""
    where = _given(agent=agent, tool=tool, run=run, rule=rule)
    if bool(ids) == bool(where):
        raise Failure("name the requests either by their ids or by --agent, --tool, --run or --rule")
    if ids and len(ids) == 1:
        return _decide(config, ids[0], "reject", {"reason": reason}, json)
    ids = ids or [each["id"] for each in ask_gateway(config, "GET", "/admin/approvals", params=where)["approvals"]]
    if not ids:
        raise Failure("no pending request matches; see `callgate approvals list`")
    done: dict[str, list[Any]] = {"rejected": [], "left": []}
    for start in range(0, len(ids), _IDS_AT_ONCE):
        body = {"ids": ids[start : start + _IDS_AT_ONCE], "reason": reason}
        for name, found in ask_gateway(config, "POST", "/admin/approvals/reject", json=body).items():
            done[name] += found
    left = (each["message"] for each in done["left"])
    print_answer(json, done, f"Rejected {counted(len(done['rejected']), 'request')}.", *left)
    if done["left"]:
        raise typer.Exit(1)
    return None


def approve_if_confirmed(config: Path | None, approval_id: str) -> bool:
    """Shows a request to the person at the terminal, and approves it if they agree."""
    request = ask_gateway(config, "GET", _path(approval_id))["approval"]
    if not request or request["status"] != "pending":
        return False
    say(f"Held by {_held_by(request)}: {_call_text(request)}", style="bold")
    _print_cautions(request)
    if not typer.confirm("Approve it and go on?"):
        return False
    _decide(config, approval_id, "approve", {"shown": request["state"]}, json=False)
    return True


def _decide(config: Path | None, approval_id: str, action: str, body: dict[str, Any], json: bool) -> None:
    answer = ask_gateway(config, "POST", f"{_path(approval_id)}/{action}", json=body)
    call = _call_text(answer)
    print_answer(json, answer, f"{answer['status'].capitalize()}: {call}")
    if not json:
        _print_warnings(answer)
        if answer["withdrawn"]:
            say(f"{answer['withdrawn']} had approved it. That is taken back, and the call has not been made.")


def _print_requests(requests: list[dict[str, Any]]) -> None:
    def row(each: dict[str, Any]) -> list[str]:
        status = each["status"] + (", caller waiting" if each["caller_waits_until"] else "")
        about = (each[key] for key in ("requested", "agent", "run_id", "tool"))
        return [each["id"], status, *about, _held_by(each), json_text(each["arguments"])]

    print_table(["ID", "STATUS", "REQUESTED", "AGENT", "RUN", "TOOL", "HELD BY", "ARGUMENTS"], map(row, requests))
    for each in requests:
        _print_cautions(each)


def _print_cautions(request: dict[str, Any]) -> None:
    from callgate_gateway.cli.origins_output import print_origins
    from callgate_gateway.core.origin import Origin

    _print_warnings(request)
    if request["origins"]:
        say()
        say(f"{request['id']} has values that no trusted source supplied:", style="bold")
        print_origins(msgspec.convert(request["origins"], list[Origin]))


def _call_text(request: dict[str, Any]) -> str:
    return f"{request['agent']} calling {request['tool']} {json_text(request['arguments'])}"


def _print_warnings(request: dict[str, Any]) -> None:
    for warning in request["warnings"]:
        say(f"{request['id']}: {warning['message']}", style="yellow")


def _print_history(history: dict[str, Any]) -> None:
    call = _call_text(history)
    say(f"{history['id']} is {history['status']}: {call}, in the run {history['run_id']}", style="bold")
    rule = f"the rule {history['rule']}" if history["rule"] else "the check for repeats"
    version = f" in version {history['version']}" if history["version"] else ""
    rows = [(history["requested"], "asked", f"call {history['call_id']}, held by {rule}{version}")]
    for each in history["decisions"]:
        rows.append((each["time"], each["status"], f"by {each['operator']}: {each['reason'] or 'no reason given'}"))
    for each in history["calls"]:
        what = "given back" if each["executed"] == "no" else "used"
        rows.append((each["time"], what, f"call {each['call_id']}, {each['outcome']}, in version {each['version']}"))
    print_table(["TIME", "WHAT", "DETAIL"], rows)


def _held_by(approval: dict[str, Any]) -> str:
    first = approval["repeats"]
    if approval["undoes"]:
        return f"{approval['rule']}, to undo {approval['undoes']}"
    return f"a REPEAT of {first['call_id']} ({first['outcome']})" if first else approval["rule"]


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _path(approval_id: str) -> str:
    return f"/admin/approvals/{quote(approval_id, safe='')}"
