"""Who did what, and what each version of the files changed."""

import msgspec

from callgate_gateway.analysis.review.event_words import particulars, summary
from callgate_gateway.audit.event_search import TOPICS, EventQuery, EventSearch
from callgate_gateway.console.context import Context, Page

PAGE_EVENTS = 50


async def search(context: Context) -> Page:
    query = {name: context.typed(name) for name in ("operator", "topic", "search", "since", "until")}
    before, operators = context.typed("before"), context.gateway.snapshots.snapshot.deployment.settings.operators
    form = {"query": query, "before": before, "topics": list(TOPICS), "operators": list(operators)}
    try:
        wanted = msgspec.convert(query | {"cursor": before, "limit": PAGE_EVENTS}, EventQuery)
        finder = EventSearch(wanted, context.gateway.clock.now())
    except ValueError as error:
        return Page("events", 400, **form, problem=str(error))
    page = await context.read(finder.page)
    rows = [(event, summary(event), list(particulars(event))) for event in page.events]
    return Page("events", **form, problem=None, rows=rows, older=page.next_cursor)
