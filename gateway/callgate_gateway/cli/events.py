"""callgate events"""

import time
from typing import Annotated

import typer

from callgate_gateway.cli.audit_log import open_audit_log
from callgate_gateway.cli.options import Config, Json, Local, Since
from callgate_gateway.cli.output import Failure, print_answer
from callgate_gateway.cli.terminal import say, styled

_TOPICS = "approvals, halts, files, tools, access or interventions."


def events(
    config: Config = None,
    operator: Annotated[str | None, typer.Option(metavar="NAME", help="Only what this operator did.")] = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help=_TOPICS)] = None,
    search: Annotated[str | None, typer.Option(metavar="TEXT", help="Only events that hold this text.")] = None,
    since: Since = None,
    until: Annotated[str | None, typer.Option(metavar="WHEN", help="Only events before this.")] = None,
    cursor: Annotated[str | None, typer.Option(metavar="ID", help="Only events before this one.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100_000, metavar="N", help="How many to show.")] = 50,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show who did what, and what each version of the files changed, newest first."""
    from callgate_gateway.analysis.review.event_words import as_json, particulars, summary
    from callgate_gateway.audit.event_search import EventQuery, EventSearch

    try:
        finder = EventSearch(EventQuery(operator, topic, search, since, until, cursor, limit), time.time())
    except ValueError as error:
        raise Failure(str(error)) from None
    with open_audit_log(config, local=local) as log:
        page = finder.page(log)
    if json or not page.events:
        print_answer(json, as_json(page), "No event matches.")
        return
    for event in page.events:
        say(styled(f"{event.time}  ", "dim"), styled(f"{event.operator or '-'}  ", "bold"), summary(event))
        for line in particulars(event):
            say(f"    {line}")
    if page.next_cursor:
        say(f"There are older events: add --cursor {page.next_cursor}", style="dim")
