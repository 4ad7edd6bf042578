"""callgate audit"""

from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.options import Config, Json, Since, read_since
from gateway.cli.output import Failure, print_json, print_json_lines, print_table
from gateway.terminal import json_text, outcome_text, say

if TYPE_CHECKING:
    from gateway.audit.reader import Filter
    from gateway.audit.records import EventRecord

app = typer.Typer(help="Read the audit log, whether or not the gateway is running.", no_args_is_help=True)

Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's calls.")]
Run = Annotated[str | None, typer.Option(metavar="ID", help="Only this run's calls.")]
Tool = Annotated[str | None, typer.Option(metavar="NAME", help="Only calls of this tool.")]
Events = Annotated[bool, typer.Option("--events", help="What operators did, and reloads, in place of calls.")]
Outcome = Annotated[str | None, typer.Option(metavar="CODE", help="success, interrupted, running or an error code.")]


@app.command("list")
def list_calls(
    config: Config = None,
    agent: Agent = None,
    run: Run = None,
    tool: Tool = None,
    outcome: Outcome = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="How many to show.")] = 50,
    events: Events = False,
    json: Json = False,
) -> None:
    """Show the latest calls, with the newest last."""
    from gateway.cli.files import open_audit_log

    where = _filter(agent, run, tool, outcome, since, events)
    if events:
        with open_audit_log(config) as log:
            _print_events(list(islice(log.events(where.since, newest_first=True), limit))[::-1], json)
        return
    with open_audit_log(config) as log:
        calls = list(islice(log.calls(where, newest_first=True), limit))[::-1]
    if json:
        print_json({"calls": [call.to_json() for call in calls]})
    elif calls:
        rows = (
            (call.time, call.agent, call.run_id, call.tool, outcome_text(call.outcome), call.executed, call.attempts)
            for call in calls
        )
        print_table(["TIME", "AGENT", "RUN", "TOOL", "OUTCOME", "EXECUTED", "TRIES"], rows)
    else:
        say("No calls match.", stderr=True)


@app.command()
def export(
    config: Config = None,
    agent: Agent = None,
    run: Run = None,
    tool: Tool = None,
    outcome: Outcome = None,
    since: Since = None,
    events: Events = False,
    json: Annotated[bool, typer.Option("--json", help="An export is always JSON Lines.")] = True,
) -> None:
    """Print one line of JSON for each call, refusals included, with the oldest first."""
    from gateway.cli.files import open_audit_log

    where = _filter(agent, run, tool, outcome, since, events)
    with open_audit_log(config) as log:
        print_json_lines(record.to_json() for record in (log.events(where.since) if events else log.calls(where)))


def _print_events(events: list["EventRecord"], json: bool) -> None:
    if json:
        print_json({"events": [event.to_json() for event in events]})
    else:
        rows = ((event.time, event.operator, event.action, json_text(event.detail)) for event in events)
        print_table(["TIME", "OPERATOR", "ACTION", "DETAIL"], rows)


def _filter(
    agent: str | None, run: str | None, tool: str | None, outcome: str | None, since: str | None, events: bool
) -> "Filter":
    from gateway.audit.reader import Filter
    from gateway.audit.records import INPUT_REQUIRED, INTERRUPTED, RUNNING, SUCCESS
    from gateway.errors import Code
    from tool_registry.nearest import did_you_mean

    if events and (agent or run or tool or outcome):
        raise Failure("--events takes only --since")
    # A misspelt outcome would match nothing, which reads as good news.
    outcomes = [SUCCESS, INPUT_REQUIRED, INTERRUPTED, RUNNING, *(code.value for code in Code)]
    if outcome is not None and outcome not in outcomes:
        raise Failure(f'"{outcome}" is not an outcome.{did_you_mean(outcome, outcomes)}')
    return Filter(agent, run, tool, outcome, read_since(since))
