"""The latest runs, and one run as a timeline."""

from starlette.responses import Response

from callgate_gateway.analysis.review.runs import recent_runs
from callgate_gateway.analysis.review.story import read_story
from callgate_gateway.console.browser import link, redirect
from callgate_gateway.console.context import Page, Visit
from callgate_gateway.console.timeline import lanes, stretches
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.errors import Refused, not_found, shorten

PAGE_STEPS = 200


async def recent(visit: Visit) -> Page:
    agent, before = visit.typed("agent"), visit.typed("before")
    page = await visit.read(lambda log: recent_runs(log, agent=agent, cursor=before))
    agents = list(visit.gateway.snapshots.snapshot.deployment.keyring.agents)
    return Page("runs", page=page, agent=agent, before=before, agents=agents)


async def show(visit: Visit) -> Page:
    agent, run_id, before = visit.exact("agent"), visit.exact("run"), visit.typed("before")
    if not agent or not run_id:
        raise not_found("A run is named by its agent and its id.")
    story = await visit.read(lambda log: read_story(log, agent, run_id, last=PAGE_STEPS, before=before))
    if not story.timeline:
        raise not_found(f'The log has no run "{shorten(run_id)}" of the agent "{shorten(agent)}".')
    return Page(
        "run",
        story=story,
        before=before,
        implicit=run_id == IMPLICIT_RUN,
        paused=await _why_paused(visit, agent, run_id),
        lanes=lanes(story.steps),
        stretches=stretches(story),
    )


async def resume(visit: Visit) -> Response:
    agent, run_id = visit.exact("agent"), visit.exact("run")
    await visit.operations.resume_run(agent, run_id, renew=bool(visit.exact("renew")))
    return redirect(link("/run", agent=agent, run=run_id, done="resumed"))


async def _why_paused(visit: Visit, agent: str, run_id: str) -> str | None:
    """From the store, which decides it, and which may have forgotten a run that the log still has."""
    try:
        state = await visit.gateway.runs.status(agent, run_id, [])
    except Refused:
        return None
    return state["paused"] if state["status"] == "needs_input" else None
