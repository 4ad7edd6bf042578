"""callgate audit"""

import getpass
import os
import time
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from callgate_gateway.cli.audit_log import as_failure, audit_place, open_audit_log
from callgate_gateway.cli.options import Config, Json, Local, Since, read_since
from callgate_gateway.cli.output import Failure, print_answer, print_json, print_lines, print_table
from callgate_gateway.cli.terminal import json_text, outcome_text, say
from callgate_gateway.core.plurals import counted

if TYPE_CHECKING:
    from callgate_gateway.audit.filters import Filter
    from callgate_gateway.audit.records import CallRecord, EventRecord

app = typer.Typer(help="Read the audit log, whether or not the gateway is running.", no_args_is_help=True)

_TAIL_SECONDS = 0.25

Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's calls.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="Only this run's calls.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="Only calls of this tool.")]
Search = Annotated[
    str | None, typer.Option(metavar="TEXT", help="Only calls with this in their arguments or result, in any case.")
]
Until = Annotated[str | None, typer.Option(metavar="WHEN", help="Only before this: a duration ago or a time.")]
Effect = Annotated[
    str | None, typer.Option(metavar="NAME", help="read, idempotent, write, irreversible, or not_read for those three.")
]
Retried = Annotated[bool, typer.Option("--retried", help="Only calls that took more than one attempt.")]
Rule = Annotated[str | None, typer.Option(metavar="ID", help="Only calls that this rule decided.")]
Events = Annotated[bool, typer.Option("--events", help="What operators did, and reloads, in place of calls.")]
Outcome = Annotated[
    str | None, typer.Option(metavar="CODE", help="success, an error code, or failure for any failure.")
]


@app.command("list")
def list_calls(
    config: Config = None,
    agent: Agent = None,
    run: Run = None,
    tool: Tool = None,
    outcome: Outcome = None,
    effect: Effect = None,
    rule: Rule = None,
    retried: Retried = False,
    since: Since = None,
    until: Until = None,
    search: Search = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="How many to show.")] = 50,
    events: Events = False,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show the latest calls, with the newest last."""
    from callgate_gateway.audit.search import search as find

    where = _filter(agent, run, tool, outcome, effect, rule, retried, search, since, until, events)
    with open_audit_log(config, local=local) as log:
        if events:
            _print_events(
                list(islice(log.events(where.since, until=where.until, newest_first=True), limit))[::-1], json
            )
            return
        found = find(log, where, limit)
    calls = found.calls[::-1]
    if json:
        print_json({"calls": [call.to_json() for call in calls], **found.coverage()})
        return
    if calls:
        headings = ["TIME", "AGENT", "RUN", "TOOL", "EFFECT", "OUTCOME", "EXECUTED", "TRIES", "DECIDED BY"]
        print_table(headings, map(_row, calls))
    if not calls:
        say("No calls match.", stderr=True)
    elif found.older and found.total:
        say(f"The latest {len(calls):,} of {counted(found.total, 'call')}. Raise --limit for more.", stderr=True)
    else:
        say(f"{counted(len(calls), 'call')}.", stderr=True)
    _warn_of_cut(found.cut)
    _warn_of_pruning(found.pruned_before)


@app.command()
def tail(
    config: Config = None,
    agent: Agent = None,
    run: Run = None,
    tool: Tool = None,
    outcome: Outcome = None,
    effect: Effect = None,
    rule: Rule = None,
    retried: Retried = False,
    search: Search = None,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, max=10_000, help="How many past calls to show.")] = 10,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show the latest calls, then each new one as it ends, until interrupted."""
    where = _filter(agent, run, tool, outcome, effect, rule, retried, search)
    with open_audit_log(config, local=local) as log:
        ends = log.ends()
        ended = (call for call in log.calls(where, newest_first=True) if call.outcome != "running")
        calls = past = list(islice(ended, lines))[::-1]
        shown = {call.call_id for call in past}
        while True:
            for call in calls:
                if json:
                    print_lines([json_text(call.to_json(), indent=-1)])
                else:
                    names = "  ".join(name or "-" for name in (call.agent, call.run_id, _subject(call)))
                    say(f"{call.time}  {names}  ", outcome_text(call.outcome))
            time.sleep(_TAIL_SECONDS)
            calls = [call for call in log.calls_after(ends) if where.admits(call) and call.call_id not in shown]


@app.command()
def export(
    config: Config = None,
    agent: Agent = None,
    run: Run = None,
    tool: Tool = None,
    outcome: Outcome = None,
    effect: Effect = None,
    rule: Rule = None,
    retried: Retried = False,
    since: Since = None,
    until: Until = None,
    search: Search = None,
    events: Events = False,
    format: Annotated[
        Literal["jsonl", "csv"], typer.Option(help="JSON Lines, or CSV that is safe in a spreadsheet.")
    ] = "jsonl",
    local: Local = False,
    json: Annotated[bool, typer.Option("--json", help="The same as --format jsonl.")] = False,
) -> None:
    """Print one line for each call, refusals included, with the oldest first."""
    from callgate_gateway.audit.csv_export import csv_lines
    from callgate_gateway.audit.records import CallRecord, EventRecord
    from callgate_gateway.audit.search import count_cut

    where = _filter(agent, run, tool, outcome, effect, rule, retried, search, since, until, events)
    with open_audit_log(config, local=local) as log:
        records = (
            record.to_json() for record in (log.events(where.since, until=where.until) if events else log.calls(where))
        )
        if format == "csv" and not json:
            print_lines(csv_lines((EventRecord if events else CallRecord).__struct_fields__[1:], records))
        else:
            print_lines(json_text(record, indent=-1) for record in records)
        _warn_of_cut(count_cut(log, where))
        _warn_of_pruning(log.pruned_before(where.since))


@app.command()
def verify(
    config: Config = None,
    head: Annotated[
        list[str] | None, typer.Option(metavar="HEAD|FILE", help="A head, or a file with the output of an earlier run.")
    ] = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Check that no record was edited, removed or reordered. Save the heads elsewhere, to check the end too."""
    from callgate_gateway.audit import verification
    from callgate_gateway.audit.index_check import index_problems

    saved = []
    for given in head or ():
        found = verification.read_heads(given) or verification.read_heads(Path(given).read_text(errors="replace"))
        if not found:
            raise Failure(f"{given} holds no head")
        saved += found
    with open_audit_log(config, local=local) as log:
        result = verification.verify(log, saved)
        if not result.problems:
            result.problems.extend(index_problems(log))
    heads = list(map(str, result.heads))
    answer = {
        "ok": not result.problems,
        "records": result.records,
        "head": ",".join(heads),
        "problems": result.problems,
    }
    verified = [f"{counted(result.records, 'record')} verified.", *(f"head {each}" for each in heads)]
    print_answer(json, answer, *(result.problems or verified), style="red" if result.problems else "")
    if result.problems:
        raise typer.Exit(1)


@app.command()
def prune(
    before: Annotated[
        str, typer.Option(metavar="WHEN", help="A duration ago (90d) or an ISO time; UTC unless it says.")
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count them.")] = False,
    config: Config = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Delete the records from before a time. The rest stay verifiable, and the log records who pruned it."""
    from callgate_gateway.audit.log import record_alone
    from callgate_gateway.audit.pruning import NotPruned, Pruning

    cutoff, now = read_since(before) or 0, time.time()
    if cutoff > now:
        raise Failure("--before is in the future")
    pruning = Pruning(*audit_place(config), local, cutoff)
    try:
        with as_failure():
            if dry_run:
                count = pruning.count()
            else:
                pruning.require_sound()
                count = pruning.carry_out(now, who_runs_this(), partial(record_alone, pruning.folder))
    except NotPruned as error:
        raise Failure(f"nothing was deleted: {error}") from None
    done = "Would delete" if dry_run else "Deleted"
    print_answer(json, {"records": count, "deleted": not dry_run}, f"{done} {counted(count, 'record')}.")


@app.command()
def ship(config: Config = None, json: Json = False) -> None:
    """Copy to audit.database what a stopped gateway left unshipped. A running one does this by itself."""
    from callgate_gateway.audit import shipping
    from callgate_gateway.audit.sources import database_class

    folder, url = audit_place(config)
    if url is None:
        raise Failure("audit.database is not set")
    with as_failure(), closing(database_class()(url, writable=True)) as database:
        count = shipping.ship(folder, database)
    print_answer(json, {"records": count}, f"Shipped {counted(count, 'record')}.")


def who_runs_this() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user often has no name.
        return f"uid {os.getuid()}"


def _warn_of_pruning(before: str | None) -> None:
    from callgate_gateway.audit.search import pruned_warning

    if before:
        say(pruned_warning(before), stderr=True)


def _warn_of_cut(cut: int) -> None:
    from callgate_gateway.audit.search import cut_warning

    if cut:
        say(cut_warning(cut), stderr=True)


def _row(call: "CallRecord") -> tuple[object, ...]:
    decider = f"{call.allowed_by}, approved by {call.approved_by}" if call.approved_by else call.rule
    outcome = outcome_text(call.outcome)
    called = call.time, call.agent, call.run_id, _subject(call), call.effect
    return *called, outcome, call.executed, call.attempts, decider


def _subject(call: "CallRecord") -> str | None:
    """Every read of an upstream has one name, so its URI is shown too. So is why the gateway made a call itself."""
    from callgate_gateway.core.errors import shorten
    from callgate_registry.offering import method_of

    if call.purpose:
        return f"{call.tool} ({call.purpose})"
    given = call.arguments if isinstance(call.arguments, dict) and method_of(call.tool or "") else {}
    return f"{call.tool} {shorten(str(given['uri']), 200)}" if "uri" in given else call.tool


def _print_events(events: list["EventRecord"], json: bool) -> None:
    from callgate_gateway.core.errors import shorten

    if json:
        print_json({"events": [event.to_json() for event in events]})
    else:
        rows = ((event.time, event.operator, event.action, shorten(json_text(event.detail), 160)) for event in events)
        print_table(["TIME", "OPERATOR", "ACTION", "DETAIL"], rows)


def _filter(
    agent: str | None,
    run: str | None,
    tool: str | None,
    outcome: str | None,
    effect: str | None,
    rule: str | None,
    retried: bool,
    search: str | None,
    since: str | None = None,
    until: str | None = None,
    events: bool = False,
) -> "Filter":
    from callgate_gateway.audit.filters import read_filter

    typed = {"agent": agent, "run": run, "tool": tool, "outcome": outcome, "effect": effect, "rule": rule}
    typed |= {"retried": "true" if retried else None, "search": search}
    if events and any(typed.values()):
        raise Failure("--events takes only --since and --until")
    try:
        return read_filter({**typed, "since": since, "until": until}, time.time())
    except ValueError as error:
        raise Failure(str(error)) from None
