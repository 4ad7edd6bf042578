"""Searching the calls, and one call in full."""

import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import msgspec
from starlette.responses import Response, StreamingResponse

from callgate_gateway.analysis.review.origins import trace
from callgate_gateway.api.approval_review import history_of
from callgate_gateway.audit import search as searching
from callgate_gateway.audit.csv_export import csv_lines
from callgate_gateway.audit.filters import EFFECTS, OUTCOMES, PARAMETERS, Filter, read_filter
from callgate_gateway.audit.index import CatchingUp
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import CallRecord
from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.errors import not_found, shorten
from callgate_gateway.core.hidden import visible

PAGE_CALLS = 50
_EXPORTED_AT_ONCE = 500
_FORMATS = {"csv": "text/csv", "jsonl": "application/jsonl"}
_OUTCOMES = {
    "failure": "Any failure",
    "failed": "Failed",
    "refused": "Refused",
    "waiting": "Waiting",
    **{outcome: outcome for outcome in OUTCOMES},
}
_EFFECTS = {"not_read": "Any but read", **{effect: effect for effect in EFFECTS}}
_CALL_ID = re.compile("[0-9a-f]{1,64}")


async def search(context: Context) -> Page | Response:
    if call_id := context.typed("id"):
        return redirect(link(f"/calls/{_checked(call_id)}"))
    query = {name: context.typed(name) for name in PARAMETERS}
    query["search"] = context.exact("search") or None  # Spaces are part of literal text.
    before = context.typed("before")
    agents = list(context.gateway.snapshots.snapshot.deployment.keyring.agents)
    form = {"query": query, "before": before, "outcomes": _OUTCOMES, "effects": _EFFECTS, "agents": agents}
    try:
        where = read_filter(query, context.gateway.clock.now(), before and _checked(before))
    except ValueError as error:
        return Page("calls", 400, found=None, problem=str(error), **form)
    if saved_as := context.typed("format"):
        return await _export(context, where, saved_as)

    def find(log: AuditReader) -> Page:
        try:
            found = searching.search(log, where, PAGE_CALLS)
        except CatchingUp as cause:
            return Page("calls", 503, found=None, problem=f"This search must wait: {cause}.", **form)
        form["query"] = query | {"retried": "1" if where.retried else None}
        return Page("calls", found=found, where=where, cut_warning=searching.cut_warning, problem=None, **form)

    return await context.read(find)


async def _export(context: Context, where: Filter, saved_as: str) -> Response:
    """Newest first. Each part is a read of its own, so a slow download holds no thread and no connection to the log."""
    if saved_as not in _FORMATS:
        raise not_found(f'A search is saved as csv or jsonl, not as "{shorten(saved_as)}".')
    # Before the response begins, while a failure can still be shown as one. A later one breaks the download off.
    first = await context.read(partial(_exported_part, where, saved_as, True))

    async def parts(part: bytes, older: str | None) -> AsyncIterator[bytes]:
        yield part
        while older:
            part, older = await context.read(partial(_exported_part, replace(where, before=older), saved_as, False))
            yield part

    headers = {"Content-Disposition": f'attachment; filename="calls.{saved_as}"'}
    return StreamingResponse(parts(*first), media_type=_FORMATS[saved_as], headers=headers)


def _exported_part(where: Filter, saved_as: str, is_first: bool, log: AuditReader) -> tuple[bytes, str | None]:
    calls = list(islice(log.calls(where, newest_first=True, expected=_EXPORTED_AT_ONCE), _EXPORTED_AT_ONCE))
    records = (call.to_json() for call in calls)
    lines: Iterator[str]
    if saved_as == "csv":
        lines = islice(csv_lines(CallRecord.__struct_fields__[1:], records), 0 if is_first else 1, None)
    else:
        lines = (visible(msgspec.json.encode(record).decode()) for record in records)
    part = "".join(f"{line}\n" for line in lines).encode()
    return part, calls[-1].call_id if len(calls) == _EXPORTED_AT_ONCE else None


async def show(context: Context) -> Page:
    call_id = _checked(context.exact("id"))
    if call := await context.read(lambda log: log.call(call_id)):
        traced = await context.read(lambda log: trace(log, call))
        approval = call.approval_id and await history_of(context.gateway, call.approval_id, call.run_id)
        return Page("call", call=call, trace=traced, approval=approval)
    raise not_found(f"The log has no call {call_id}. It may have been pruned.")


def _checked(call_id: str) -> str:
    if not _CALL_ID.fullmatch(call_id):
        raise not_found(f'"{shorten(call_id)}" is not the id of a call.')
    return call_id
