"""The latest runs, and one run as a timeline."""

from starlette.responses import Response

from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Context, Page
from callgate_gateway.console.timeline import stretches, tracks
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Refused, not_found, shorten

PAGE_STEPS = 200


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
        tracks=tracks(story.steps),
        stretches=stretches(story),
    )


async def resume(context: Context) -> Response:
    agent, run_id = context.exact("agent"), context.exact("run")
    await context.operations.resume_run(agent, run_id, renew=bool(context.exact("renew")))
    return redirect(link("/run", agent=agent, run=run_id, done="resumed"))


async def _why_paused(context: Context, agent: str, run_id: str) -> str | None:
    """From the store, which decides it, and which may have forgotten a run that the log still has."""
    try:
        state = await context.gateway.runs.status(agent, run_id, [])
    except Refused:
        return None
    return state["paused"] if state["status"] == "needs_input" else None
