"""Two periods, versions or evaluations side by side."""

from callgate_gateway.analysis.comparison.compare import METHOD, Comparison, compare
from callgate_gateway.analysis.comparison.sides import FORMS, LAST_WEEK, THIS_WEEK, read_selection, read_sides
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.console.context import Context, Page


async def show(context: Context) -> Page:
    names, agent = [context.typed("first"), context.typed("second")], context.typed("agent")
    deployment, now = context.gateway.snapshots.snapshot.deployment, context.gateway.clock.now()
    query = {"first": names[0] or LAST_WEEK, "second": names[1] or THIS_WEEK, "agent": agent}
    query["each_run"] = context.typed("each_run")
    examples = [LAST_WEEK, THIS_WEEK, "2d..1d", "1d..", f"version:{deployment.version}"]
    form = {"query": query, "agents": list(deployment.keyring.agents), "examples": examples, "forms": FORMS}

    def read(log: AuditReader) -> Comparison | str:
        try:
            selections = [read_selection(query[side] or "", now) for side in ("first", "second")]
            return compare(*read_sides(log, selections, agent, by_goal=not query["each_run"]))
        except ValueError as error:
            return str(error)

    found = await context.read(read) if any(names) else None  # It reads weeks of calls, so only when asked.
    if isinstance(found, str):
        return Page("compare", 400, **form, problem=found, found=None)
    return Page("compare", **form, problem=None, found=found, method=METHOD)
