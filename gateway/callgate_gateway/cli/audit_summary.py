"""callgate audit summary"""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from callgate_gateway.cli.audit_log import open_audit_log
from callgate_gateway.cli.options import Config, Json, Local
from callgate_gateway.cli.output import Failure, print_json, print_table
from callgate_gateway.cli.terminal import say
from callgate_gateway.core.plurals import counted

if TYPE_CHECKING:
    from callgate_gateway.audit.summary import Figures

_COLUMNS = ["TOOL", "CALLS", "SUCCEEDED", "WAITING", "REFUSED", "FAILED", "P50 MS", "P95 MS"]


def summary(
    config: Config = None,
    since: Annotated[str, typer.Option(metavar="WHEN", help="A duration ago or a time.")] = "24h",
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Only before this.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=1000, metavar="N", help="How many tools to show.")] = 20,
    local: Local = False,
    json: Json = False,
) -> None:
    """Count a period's calls, and show which tools are failing."""
    import msgspec

    from callgate_gateway.audit.search import pruned_warning
    from callgate_gateway.audit.summary import read_period, read_summary
    from callgate_gateway.core.errors import shorten

    try:
        period = read_period(since, until, time.time())
    except ValueError as error:
        raise Failure(str(error)) from None
    with open_audit_log(config, local=local) as log:
        found = read_summary(log, *period, limit)
    if json:
        print_json(msgspec.to_builtins(found))
        return
    say(f"{counted(found.total.calls, 'call')} from {found.since} until {found.until}.")
    if found.pruned_before:
        say(pruned_warning(found.pruned_before))
    for each in found.failing:
        said = shorten(each.message or each.outcome, 200)
        say(f"{each.tool} has been failing since {each.since}: {said} Cause: {each.cause}.")
    if found.total.calls:
        print_table(_COLUMNS, [*(_row(*each) for each in found.tools.items()), _row("(all calls)", found.total)])
        say("Latencies are of calls that were sent, and within 5%.")
    if found.tool_count > limit:
        say(f"This shows {limit:,} of {found.tool_count:,} tools, of which {found.failing_count:,} are failing.")


def _row(name: str, figures: "Figures") -> tuple[object, ...]:
    counts = figures.calls, figures.succeeded, figures.waiting, figures.refused, figures.failed
    return name, *(f"{count:,}" for count in counts), figures.p50_ms, figures.p95_ms
