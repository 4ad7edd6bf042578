"""The inbox: each call that waits for a person, with the steps that led to it."""

from typing import Any

from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.api.approval_origins import origins_of
from callgate_gateway.audit.filters import texts
from callgate_gateway.audit.records import CUT
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import not_found, shorten
from callgate_gateway.runs.approvals import Status

_PAGE_REQUESTS = 25
_STEPS_SHOWN = 10


async def show(context: Context) -> Page:
    queue = sorted(context.approvals, key=lambda approval: approval.status != "pending")
    sheet, wanted = context.sheet(queue, _PAGE_REQUESTS), context.exact("id")
    if wanted:
        chosen = next((approval for approval in queue if approval.id == wanted), None)
        if chosen is None:
            raise not_found(f'No approval "{shorten(wanted)}" is open. It may have expired or been used.')
    else:
        # After a decision nothing is chosen, so that a second click cannot approve the next request unread.
        waiting = (approval for approval in sheet.items if approval.status == "pending" and not context.exact("done"))
        chosen = next(waiting, None)
    if chosen is None:
        return Page("approvals", sheet=sheet, chosen=None)

    snapshot = context.gateway.snapshots.snapshot
    run_id = snapshot.redactor.scrubber.text(chosen.run_id)  # As the log has it.
    story = await context.read_if_possible(
        lambda log: read_story(log, chosen.agent, run_id, last=_STEPS_SHOWN, before=chosen.call_id)
    )
    arguments = context.operations.arguments_of(chosen)
    return Page(
        "approvals",
        sheet=sheet,
        chosen=chosen,
        arguments=arguments,
        steps=_whole_steps(arguments) if chosen.tool == "gate_plan" else None,
        tools=snapshot.tools,
        run_id=run_id,
        implicit=run_id == IMPLICIT_RUN,
        story=story,
        origins=(await origins_of(context.gateway, [chosen]))[0],
        tool=snapshot.tools.get(chosen.tool),
        rule=next((rule for rule in snapshot.deployment.policy.rules if rule.id == chosen.rule), None),
    )


def _whole_steps(arguments: Any) -> Any:
    """None if the plan is stored cut or redacted away, since part of a list would pass for all of it."""
    plan = arguments.get("plan")
    return plan if isinstance(plan, list) and not any(CUT in text for text in texts(plan)) else None


async def decide(status: Status, context: Context) -> Done:
    approval = await context.operations.decide(context.exact("id"), status, context.typed("reason"))
    message = {
        "approved": "Approved {} for {}. The agent can now make that call, once.",
        "rejected": "Rejected {} for {}. The agent is told when it asks again.",
    }[status]
    return Done(link("/approvals"), message, (approval.tool, approval.agent))
