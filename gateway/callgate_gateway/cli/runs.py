"""callgate runs"""

from typing import Annotated

import typer

from callgate_gateway.cli.audit_log import open_audit_log, run_owner
from callgate_gateway.cli.operate import clear_run
from callgate_gateway.cli.options import Config, Json, Local, Since, read_since
from callgate_gateway.cli.output import Failure, print_json
from callgate_gateway.cli.runs_compare import compare
from callgate_gateway.cli.runs_replay import replay
from callgate_gateway.cli.runs_rollback import rollback
from callgate_gateway.cli.terminal import say

app = typer.Typer(help="Follow one run or compare many, whether or not the gateway is running.", no_args_is_help=True)

_IMPLICIT_STEPS = 200

RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id, or `implicit` for calls that had none.")]
Owner = Annotated[str | None, typer.Option("--agent", metavar="NAME", help="Whose run, if several use that id.")]
Agent = Annotated[str | None, typer.Option(metavar="NAME", help="Only this agent's runs.")]
_LAST_HELP = f"Only the latest N steps; of the implicit run, {_IMPLICIT_STEPS} unless given."
Last = Annotated[int | None, typer.Option(min=1, max=10_000_000, metavar="N", help=_LAST_HELP)]


@app.command("list")
def list_runs(
    config: Config = None,
    agent: Agent = None,
    run: Annotated[str | None, typer.Option("--id", metavar="TEXT", help="Part of the run's id, in any case.")] = None,
    status: Annotated[str | None, typer.Option(help="open, paused, completed, failed or cancelled.")] = None,
    cause: Annotated[str | None, typer.Option(help="A diagnosis's cause or category, such as outage.")] = None,
    parent: Annotated[str | None, typer.Option(metavar="RUN", help="Only the children of this run.")] = None,
    since: Since = None,
    limit: Annotated[int, typer.Option(min=1, max=10_000, metavar="N", help="How many to show.")] = 20,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show runs, with the latest to do anything first."""
    from callgate_gateway.analysis.review.runs import check_filter, recent_runs
    from callgate_gateway.audit.run_index import RunFilter
    from callgate_gateway.cli.runs_output import print_runs

    try:
        where = check_filter(RunFilter(agent, run, status, cause, parent, read_since(since)))
    except ValueError as error:
        raise Failure(str(error)) from None
    with open_audit_log(config, local=local) as log:
        page = recent_runs(log, where, limit)
    runs = page.runs
    if json:
        print_json({"runs": runs})
    elif runs:
        print_runs(runs)
        if page.next_cursor:
            say("More runs match; --limit N shows them.", stderr=True)
    else:
        say("No runs match.", stderr=True)


@app.command()
def show(
    run: RunId, config: Config = None, agent: Owner = None, last: Last = None, local: Local = False, json: Json = False
) -> None:
    """Show a run's timeline, and why it failed."""
    from callgate_gateway.analysis.review.story import read_story
    from callgate_gateway.cli.runs_output import print_story
    from callgate_gateway.core.call import IMPLICIT_RUN
    from callgate_gateway.core.errors import shorten

    with open_audit_log(config, local=local) as log:
        owner = run_owner(log, run, agent)
        steps = last or (_IMPLICIT_STEPS if run == IMPLICIT_RUN else None)
        story = read_story(log, owner, run, last=steps) if owner else None
    if story is None or not (story.steps or story.events or story.tree):
        whose = f" of {shorten(agent)}" if agent else ""
        raise Failure(f'the log has no run "{shorten(run)}"{whose}; `callgate runs list` shows the latest')
    if story.has_earlier and not last:
        say(f"These are the latest {steps} steps; --last N reads more.", stderr=True)
    if json:
        print_json(story.to_json())
    else:
        print_story(story)


@app.command()
def export(
    run: RunId,
    config: Config = None,
    agent: Owner = None,
    last: Last = None,
    local: Local = False,
    json: Annotated[bool, typer.Option("--json", help="It always prints JSON.")] = False,
) -> None:
    """Print a run's trajectory as JSON: its goal, steps, events and diagnosis."""
    show(run, config, agent, last, local, json=True)


@app.command()
def trace(
    call_id: Annotated[str, typer.Argument(metavar="CALL", help="A call's id, or with --step a run's.")],
    step: Annotated[int | None, typer.Option(min=1, max=10_000_000, metavar="N", help="That run's step.")] = None,
    config: Config = None,
    agent: Owner = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show which earlier step supplied each id in a call."""
    from callgate_gateway.analysis.review import origins
    from callgate_gateway.audit.run_steps import Outline
    from callgate_gateway.cli.origins_output import print_origins
    from callgate_gateway.core.errors import shorten

    with open_audit_log(config, local=local) as log:
        if step is None:
            call = log.call(call_id)
        else:
            owner = run_owner(log, call_id, agent)
            found = Outline(log, owner, call_id).id_of(step) if owner else None
            call = log.call(found) if found else None
        if call is None:
            raise Failure(f'the log has no {f"step {step} of a run" if step else "call"} "{shorten(call_id)}"')
        traced = origins.trace(log, call)
    if json:
        print_json(traced)
        return
    say(f"{call.tool}, call {call.call_id}{'' if traced.origins else ', has no ids'}", style="bold")
    print_origins(traced.origins)
    if traced.omitted:
        say(f"{traced.omitted} more are not traced.")
    if call.arguments_cut:
        say("Only the start of its arguments is stored.")


@app.command()
def report(
    config: Config = None,
    agent: Agent = None,
    since: Since = None,
    top: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many rows each ranking has.")] = 10,
    local: Local = False,
    json: Json = False,
) -> None:
    """Sum up runs: how many complete, what stops them, and what agents get wrong.

    A saved call is a success that needed a retry, a repair or a fallback. Completion is a share of the runs that ended,
    while the causes of failure also cover open runs. With --since, a run with any call in the period counts whole.
    """
    from callgate_gateway.analysis.review.report import compare_runs
    from callgate_gateway.cli.runs_output import print_report

    with open_audit_log(config, local=local) as log:
        compared = compare_runs(log, agent=agent, since=read_since(since), top=top)
    if json:
        print_json(compared)
    elif compared["calls"]:
        print_report(compared)
    else:
        say("No runs match.", stderr=True)


app.command("clear")(clear_run)
app.command()(rollback)
app.command()(compare)
app.command()(replay)
