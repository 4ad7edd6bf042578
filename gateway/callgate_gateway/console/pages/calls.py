"""Searching the calls, and one call in full."""

import re
from itertools import islice

from starlette.responses import Response

from callgate_gateway.analysis.review.origins import trace
from callgate_gateway.audit.filters import OUTCOMES, PARAMETERS, read_filter
from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.errors import not_found, shorten

PAGE_CALLS = 50
_CALL_ID = re.compile("[0-9a-f]{1,64}")


async def search(context: Context) -> Page | Response:
    if call_id := context.typed("id"):
        return redirect(link(f"/calls/{_checked(call_id)}"))
    query = {name: context.typed(name) for name in PARAMETERS}
    before = context.typed("before")
    agents = list(context.gateway.snapshots.snapshot.deployment.keyring.agents)
    form = {"query": query, "before": before, "outcomes": OUTCOMES, "agents": agents}
    try:
        where = read_filter(query, context.gateway.clock.now(), before and _checked(before))
    except ValueError as error:
        return Page("calls", 400, calls=[], older=None, problem=str(error), **form)
    found = await context.read(lambda log: list(islice(log.calls(where, newest_first=True), PAGE_CALLS + 1)))
    calls = found[:PAGE_CALLS]
    return Page("calls", calls=calls, older=calls[-1].call_id if found[PAGE_CALLS:] else None, problem=None, **form)


async def show(context: Context) -> Page:
    call_id = _checked(context.exact("id"))
    if call := await context.read(lambda log: log.call(call_id)):
        traced = await context.read(lambda log: trace(log, call))
        return Page("call", call=call, trace=traced, open_approvals={approval.id for approval in context.approvals})
    raise not_found(f"The log has no call {call_id}. It may have been pruned.")


def _checked(call_id: str) -> str:
    if not _CALL_ID.fullmatch(call_id):
        raise not_found(f'"{shorten(call_id)}" is not the id of a call.')
    return call_id
