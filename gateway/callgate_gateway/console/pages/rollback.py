"""Rolling a run back: first a dry run, and then what that showed."""

from hashlib import sha256

from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page

_ROWS = 200  # Of each list.


async def roll_back(context: Context) -> Page | Done:
    """A dry run reads from upstreams, so it too is a form, and never a link."""
    agent, run_id, to = context.exact("agent"), context.exact("run"), context.exact("to") or None
    skip, shown = context.exact("skip").split(), context.exact("shown")
    report = await context.operations.rollback_run(agent, run_id, to=to, dry_run=True, skip=skip)
    # A run that is still working may have written more since the admin looked.
    digest = sha256(" ".join(item.call_id for item in report.undone).encode()).hexdigest()
    if shown != digest:
        form = {"agent": agent, "run": run_id, "to": to or ""}
        ids = [item.call_id for items in (report.undone, report.failed, report.cannot_undo) for item in items[:_ROWS]]
        calls = await context.read_if_possible(lambda log: {call_id: log.call(call_id) for call_id in ids})
        listing = {"report": report, "calls": calls or {}, "most": _ROWS}
        return Page("rollback", **listing, form=form, skip=skip, digest=digest, has_changed=bool(shown))
    report = await context.operations.rollback_run(agent, run_id, to=to, skip=skip)
    message = f"The rollback of the run {{}} {'is complete' if report.complete else 'has ended, and is not complete'}."
    return Done(link("/run", agent=agent, run=run_id), message, (run_id,), "good" if report.complete else "refused")
