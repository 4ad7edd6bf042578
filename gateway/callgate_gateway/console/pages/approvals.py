"""The inbox: each call that waits for a person, with the steps that led to it, and what became of it."""

from dataclasses import replace
from typing import Any

from msgspec.structs import asdict

from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.api.approval_origins import origins_of
from callgate_gateway.api.approval_review import InboxFilter, history_of, past_of, standing_of
from callgate_gateway.api.requests import malformed
from callgate_gateway.audit.filters import texts
from callgate_gateway.audit.records import CUT
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import RUNS_SCRIPT, link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import HTTP_STATUS, Code, Error, Refused, conflict
from callgate_gateway.core.plurals import counted
from callgate_gateway.runs.approvals import MAX_REASON_CHARS, Approval, Listed, Status, unknown

_PAGE_REQUESTS = 25
_STEPS_SHOWN = 10
_OPTIONS_SHOWN = 100
_PICKED = "pick."


async def show(context: Context, refusal: Error | None = None) -> Page:
    queue = await _queue(context)
    wanted, following = context.exact("id"), queue["following"]
    # After a decision nothing is chosen, so that a second click cannot approve the next request unread.
    if not (wanted or refusal or context.exact("done") or context.exact("after")):
        wanted = next((each.id for each in queue["rows"] if each.status == "pending"), "")
    chosen = await context.gateway.inbox.get(wanted) if wanted else None
    history = same_calls = None
    if chosen:
        following = _next(queue["waiting"], chosen.call_id)
        history, same_calls = await past_of(context.gateway, chosen)
    elif wanted and not (history := await history_of(context.gateway, wanted)):
        raise Refused(refusal) if refusal else unknown(wanted)
    page = Page(
        "approvals",
        HTTP_STATUS[refusal.code] if refusal else 200,
        **queue | {"following": following},
        **await _about(context, chosen) if chosen else {},
        options=_options(context.approvals),
        pending=[each for each in context.approvals if each.status == "pending"],
        chosen=chosen,
        history=history,
        same_calls=same_calls,
        refusal=refusal,
        typed=context.fields.get("reason", "") if refusal else "",
        most_chars=MAX_REASON_CHARS,
    )
    page.headers = RUNS_SCRIPT
    return page


async def refresh(context: Context) -> Page:
    """The parts of the inbox that its script keeps current."""
    wanted, gateway = context.exact("id"), context.gateway
    chosen = await gateway.inbox.get(wanted) if wanted else None
    standing = (await standing_of(gateway, [chosen]))[0] if chosen else None
    return Page("inbox_live", **await _queue(context), wanted=wanted, chosen=chosen, standing=standing)


async def decide(status: Status, context: Context) -> Done | Page:
    try:
        approval, warnings = await context.operations.decide(
            context.exact("id"), status, context.reason, context.exact("shown") or None
        )
    except Refused as refusal:
        return await _again(context, refusal)
    if status == "rejected":
        message = "Rejected {} for {} in the run {} ({}). The agent is told when it asks again."
    elif warnings:
        message = "Approved {} for {} in the run {} ({}), but the call cannot be made now." + " {}" * len(warnings)
    else:
        message = "Approved {} for {} in the run {} ({}). The agent can now make that call, once."
    names = (
        approval.tool,
        approval.agent,
        _run_of(context, approval),
        approval.id,
        *(each.message for each in warnings),
    )
    onward = link("/approvals", **asdict(_filter(context)), after=approval.call_id)
    return Done(onward, message, names, "refused" if warnings else "good")


async def reject_many(context: Context) -> Done | Page:
    try:
        done = await context.operations.reject_many(await _named(context), context.reason)
    except Refused as refusal:
        return await _again(context, refusal)
    message = f"Rejected {counted(len(done.rejected), 'request')}."
    if done.left:
        message += f" {counted(len(done.left), 'was', 'were')} no longer pending:" + " {}" * len(done.left[:3])
    onward = link("/approvals", **asdict(_filter(context)), page=context.exact("page"))
    return Done(onward, message, tuple(each.message for each in done.left[:3]), "refused" if done.left else "good")


async def _named(context: Context) -> list[str]:
    """Those that were ticked, or all that the filter showed. One that has arrived since is not among them."""
    through, _, count = context.exact("all").partition(" ")
    if not through:
        if picked := _picked(context):
            return picked
        raise malformed("No request was ticked, so none was rejected.", "Tick some, and send it again.")
    where = _filter(context)
    ids = [
        each.id
        for each in await context.gateway.inbox.open()
        if each.status == "pending" and where.admits(each) and each.call_id <= through
    ]
    if not count.isdecimal() or len(ids) > int(count):
        raise conflict("More requests match than the page showed, so none was rejected.")
    return ids


async def _again(context: Context, refusal: Refused) -> Page:
    """The page as things now stand, with what was typed still in its form."""
    if refusal.error.code not in (Code.CONFLICT, Code.MALFORMED_REQUEST, Code.NOT_FOUND):
        raise refusal
    return await show(replace(context, approvals=await context.gateway.inbox.open()), refusal.error)


async def _queue(context: Context) -> dict[str, Any]:
    where = _filter(context)
    queue = sorted(filter(where.admits, context.approvals), key=lambda each: each.status != "pending")
    waiting = [each for each in queue if each.status == "pending"]
    following = _next(waiting, context.exact("after"))
    place = context.exact("id") or (following.id if following else "")
    number = next((index for index, each in enumerate(queue) if each.id == place), 0) // _PAGE_REQUESTS + 1
    sheet = replace(context, fields={"page": context.exact("page") or str(number)}).sheet(queue, _PAGE_REQUESTS)
    rows = await context.gateway.inbox.in_full(sheet.items)
    return {
        "query": asdict(where),
        "sheet": sheet,
        "rows": rows,
        "runs": [_run_of(context, each) for each in rows],
        "standings": await standing_of(context.gateway, rows),
        "waiting": waiting,
        "following": following,
        "after": context.exact("after"),
        "picked": _picked(context),
    }


async def _about(context: Context, chosen: Approval) -> dict[str, Any]:
    snapshot = context.gateway.snapshots.snapshot
    run_id = _run_of(context, chosen)
    story = await context.read_if_possible(
        lambda log: read_story(log, chosen.agent, run_id, last=_STEPS_SHOWN, before=chosen.call_id)
    )
    arguments = context.operations.arguments_of(chosen)
    return {
        "arguments": arguments,
        "steps": _whole_steps(arguments) if chosen.tool == "gate_plan" else None,
        "tools": snapshot.tools,
        "run_id": run_id,
        "implicit": run_id == IMPLICIT_RUN,
        "story": story,
        "standing": (await standing_of(context.gateway, [chosen]))[0],
        "origins": (await origins_of(context.gateway, [chosen]))[0],
        "tool": snapshot.tools.get(chosen.tool),
        "rule": next((rule for rule in snapshot.deployment.policy.rules if rule.id == chosen.rule), None),
    }


def _filter(context: Context) -> InboxFilter:
    return InboxFilter(*map(context.typed, InboxFilter.__struct_fields__))


def _options(approvals: list[Listed]) -> dict[str, list[str]]:
    found = {name: {getattr(each, name) for each in approvals} - {None} for name in ("agent", "tool", "rule")}
    return {name: sorted(values)[:_OPTIONS_SHOWN] for name, values in found.items()}


def _next(waiting: list[Listed], call_id: str) -> Listed | None:
    """After the last comes the first that was skipped."""
    others = [each for each in waiting if each.call_id != call_id]
    return next((each for each in others if each.call_id > call_id), others[0] if others else None)


def _picked(context: Context) -> list[str]:
    return [name.removeprefix(_PICKED) for name in context.fields if name.startswith(_PICKED)]


def _run_of(context: Context, approval: Approval) -> str:
    """As the log has it."""
    return context.gateway.snapshots.snapshot.redactor.scrubber.text(approval.run_id)


def _whole_steps(arguments: Any) -> Any:
    """None if the plan is stored cut or redacted away, since part of a list would pass for all of it."""
    plan = arguments.get("plan")
    return plan if isinstance(plan, list) and not any(CUT in text for text in texts(plan)) else None
