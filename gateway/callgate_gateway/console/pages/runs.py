"""The latest runs, and one run as a timeline in which its loops show."""

from itertools import groupby
from typing import Any

from callgate_gateway.analysis.review.failed_steps import is_write
from callgate_gateway.analysis.review.runs import STATUSES, check_filter, recent_runs
from callgate_gateway.analysis.review.story import Story, TimelineStep, read_stretch, with_diagnosis
from callgate_gateway.analysis.review.whole_run import IMPLICIT_CALLS, Review
from callgate_gateway.api.requests import malformed
from callgate_gateway.audit.causes import CAUSE_NAMES
from callgate_gateway.audit.outcomes import tone
from callgate_gateway.audit.reader import AuditReader
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.audit.run_index import RunFilter
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Code, Refused, not_found, shorten
from callgate_gateway.core.plurals import counted

PAGE_STEPS = 200
_LEAD_IN = 10  # Steps shown before the one that was asked for.
_MAX_TRACKS = 12


async def recent(context: Context) -> Page:
    query = {name: context.typed(name) for name in ("agent", "id", "status", "cause", "parent")}
    before = context.typed("before")
    where = RunFilter(query["agent"], query["id"], query["status"], query["cause"], query["parent"], before=before)
    try:
        check_filter(where)
    except ValueError as error:
        raise malformed(str(error), "Go back and correct it.") from None
    page = await context.read(lambda log: recent_runs(log, where))
    agents = list(context.gateway.snapshots.snapshot.deployment.keyring.agents)
    return Page("runs", page=page, query=query, before=before, agents=agents, statuses=STATUSES, causes=CAUSE_NAMES)


async def show(context: Context) -> Page:
    agent, run_id = context.exact("agent"), context.exact("run")
    if not agent or not run_id:
        raise not_found("A run is named by its agent and its id.")
    story, wanted = await context.read(lambda log: _read_page(log, context, agent, run_id))
    if not (story.timeline or story.tree):
        raise not_found(f'The log has no run "{shorten(run_id)}" of the agent "{shorten(agent)}".')
    stored = await _stored_status(context, agent, run_id)
    paused = stored["paused"] if stored.get("status") == "needs_input" else None
    return Page(
        "run",
        story=story,
        wanted=wanted,
        before=context.typed("before"),
        implicit=run_id == IMPLICIT_RUN,
        implicit_calls=IMPLICIT_CALLS,
        paused=paused,
        no_budget=await context.operations.budget_warning(agent, run_id) if paused else None,
        open_calls=stored.get("open_calls", []),
        writes=[step for step in story.steps if is_write(step.call) and not (step.call.purpose or step.is_undone)],
        tracks=_tracks(story.steps),
        stretches=[(circling, list(entries)) for circling, entries in groupby(story.timeline, is_circling)],
    )


async def resume(context: Context) -> Done:
    agent, run_id = context.exact("agent"), context.exact("run")
    await context.operations.resume_run(agent, run_id, renew=bool(context.exact("renew")))
    return Done(link("/run", agent=agent, run=run_id), "The run {} of {} is resumed.", (run_id, agent))


def _read_page(log: AuditReader, context: Context, agent: str, run_id: str) -> tuple[Story, int | None]:
    """Also the number of the step that was asked for, if any."""
    review, before, wanted = Review(log, agent), context.typed("before"), None
    step, call_id = (context.typed("step") or "").replace(",", ""), context.typed("call")
    if run_id == IMPLICIT_RUN:
        before = f"{call_id}0" if call_id else before  # Just past that call.
    elif step or call_id:
        outline = review.outline(run_id)
        wanted = outline.number(call_id) if call_id else int(step) if step.isdecimal() else 0
        if not 0 < wanted <= outline.length:
            raise not_found(f'The run has {counted(outline.length, "step")}, and no step "{shorten(step)}".')
        before = outline.id_of(max(wanted - _LEAD_IN, outline.pruned + 1) + PAGE_STEPS)
    return with_diagnosis(review, read_stretch(log, review, agent, run_id, PAGE_STEPS, before)), wanted


async def _stored_status(context: Context, agent: str, run_id: str) -> dict[str, Any]:
    """The store decides whether a run is paused, and may have forgotten one that the log still has."""
    try:
        return await context.gateway.runs.status(agent, run_id, [])
    except Refused:
        return {}


def is_circling(entry: TimelineStep | EventRecord) -> bool:
    """The call was made before, and got nothing new. Asking again while it waits is what an agent is told to do."""
    if not isinstance(entry, TimelineStep):
        return False
    return entry.call.outcome == Code.LOOP_DETECTED or (entry.same_answer and tone(entry.call.outcome) != "waiting")


def _tracks(steps: list[TimelineStep]) -> dict[str, list[TimelineStep]]:
    """Each tool's steps. Tools past the first few share a track."""
    by_tool: dict[str, list[TimelineStep]] = {}
    for step in steps:
        name = step.call.tool or "no tool"
        by_tool.setdefault(name if name in by_tool or len(by_tool) < _MAX_TRACKS else "other tools", []).append(step)
    return by_tool
