"""The latest runs, and one run as a timeline in which its loops show."""

from itertools import groupby

from callgate_gateway.analysis.review.failed_steps import is_write
from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.analysis.review.story import TimelineStep, read_story
from callgate_gateway.audit.outcomes import tone
from callgate_gateway.audit.records import EventRecord
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Code, Refused, not_found, shorten

PAGE_STEPS = 200
_MAX_TRACKS = 12


async def recent(context: Context) -> Page:
    agent, before = context.typed("agent"), context.typed("before")
    page = await context.read(lambda log: recent_runs(log, agent=agent, cursor=before))
    agents = list(context.gateway.snapshots.snapshot.deployment.keyring.agents)
    return Page("runs", page=page, agent=agent, before=before, agents=agents)


async def show(context: Context) -> Page:
    agent, run_id, before = context.exact("agent"), context.exact("run"), context.typed("before")
    if not agent or not run_id:
        raise not_found("A run is named by its agent and its id.")
    story = await context.read(lambda log: read_story(log, agent, run_id, last=PAGE_STEPS, before=before))
    if not story.timeline:
        raise not_found(f'The log has no run "{shorten(run_id)}" of the agent "{shorten(agent)}".')
    return Page(
        "run",
        story=story,
        before=before,
        implicit=run_id == IMPLICIT_RUN,
        paused=await _why_paused(context, agent, run_id),
        rollback=next((event for event in reversed(story.events) if event.action == "rollback_ended"), None),
        writes=[step for step in story.steps if is_write(step.call) and not (step.call.purpose or step.is_undone)],
        tracks=_tracks(story.steps),
        stretches=[(circling, list(entries)) for circling, entries in groupby(story.timeline, is_circling)],
    )


async def resume(context: Context) -> Done:
    agent, run_id = context.exact("agent"), context.exact("run")
    await context.operations.resume_run(agent, run_id, renew=bool(context.exact("renew")))
    return Done(link("/run", agent=agent, run=run_id), "The run {} of {} is resumed.", (run_id, agent))


async def _why_paused(context: Context, agent: str, run_id: str) -> str | None:
    """From the store, which decides it, and which may have forgotten a run that the log still has."""
    try:
        state = await context.gateway.runs.status(agent, run_id, [])
    except Refused:
        return None
    return state["paused"] if state["status"] == "needs_input" else None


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
