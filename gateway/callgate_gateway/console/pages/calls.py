"""Searching the calls, and one call in full."""

import re
from itertools import islice

from starlette.responses import Response

from callgate_gateway.audit.filters import OUTCOMES, Filter, check_outcome, parse_since
from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Page, Visit
from callgate_gateway.core.errors import not_found, shorten

PAGE_CALLS = 50
_CALL_ID = re.compile("[0-9a-f]{1,64}")


async def search(visit: Visit) -> Page | Response:
    if call_id := visit.typed("id"):
        return redirect(link(f"/calls/{_checked(call_id)}"))
    query = {name: visit.typed(name) for name in ("agent", "run", "tool", "outcome", "since")}
    before = visit.typed("before")
    agents = list(visit.gateway.snapshots.snapshot.deployment.keyring.agents)
    form = {"query": query, "before": before, "outcomes": OUTCOMES, "agents": agents}
    try:
        since = parse_since(query["since"], visit.gateway.clock.now()) if query["since"] else None
        outcome = check_outcome(query["outcome"])
    except ValueError as error:
        return Page("calls", 400, calls=[], older=None, problem=str(error), **form)
    where = Filter(query["agent"], query["run"], query["tool"], outcome, since, before and _checked(before))
    found = await visit.read(lambda log: list(islice(log.calls(where, newest_first=True), PAGE_CALLS + 1)))
    calls = found[:PAGE_CALLS]
    return Page("calls", calls=calls, older=calls[-1].call_id if found[PAGE_CALLS:] else None, problem=None, **form)


async def show(visit: Visit) -> Page:
    call_id = _checked(visit.exact("id"))
    if call := await visit.read(lambda log: log.call(call_id)):
        return Page("call", call=call, open_approvals={approval.id for approval in visit.approvals})
    raise not_found(f"The log has no call {call_id}. It may have been pruned.")


def _checked(call_id: str) -> str:
    if not _CALL_ID.fullmatch(call_id):
        raise not_found(f'"{shorten(call_id)}" is not the id of a call.')
    return call_id
