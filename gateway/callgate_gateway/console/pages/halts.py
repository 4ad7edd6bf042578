"""The kill switch."""

from collections.abc import Mapping
from typing import get_args

from callgate_gateway.api.requests import malformed
from callgate_gateway.audit.event_search import EventQuery, EventSearch
from callgate_gateway.console.actions import Done
from callgate_gateway.console.browser import link
from callgate_gateway.console.context import Context, Page
from callgate_gateway.core.errors import HTTP_STATUS, Code, Refused, shorten
from callgate_gateway.runs.approvals import MAX_REASON_CHARS
from callgate_gateway.runs.halts import Halt, HaltAnswer, Scope

_SCOPES: Mapping[str, Scope] = {scope: scope for scope in get_args(Scope)}
_EVENTS_SHOWN = 10


async def show(context: Context, status: int = 200, problem: str | None = None) -> Page:
    snapshot = context.gateway.snapshots.snapshot
    search = EventSearch(EventQuery(topic="halts", limit=_EVENTS_SHOWN), context.gateway.clock.now())
    lately = await context.read_if_possible(search.page)
    return Page(
        "halts",
        status,
        problem=problem,
        halts=context.gateway.halts.active,
        scope=_SCOPES.get(context.exact("scope"), "agent"),
        form={name: context.exact(name) for name in ("name", "agent")} | {"reason": context.reason},
        most_chars=MAX_REASON_CHARS,
        known={
            "agent": list(snapshot.deployment.keyring.agents),
            "tool": list(snapshot.tools),
            "upstream": list(snapshot.upstreams),
        },
        history=lately and lately.events,
    )


async def halt(context: Context) -> Page | Done:
    if (scope := _SCOPES.get(context.exact("scope"))) is None:
        raise malformed(f"The scope should be one of {', '.join(_SCOPES)}.", "Go back and choose one.")
    # A run's id cannot be checked against a list, and may begin or end with a space.
    name = context.exact("name") if context.exact("name") == context.exact("linked") else context.typed("name")
    try:
        made = await context.operations.halt(scope, name or None, context.typed("agent"), context.reason)
    except Refused as refusal:
        if refusal.error.code is Code.DENIED:
            raise
        return await show(context, HTTP_STATUS[refusal.error.code], refusal.error.message)
    words, names = _target(made)
    return _done(made, f"Halted {words}. New calls are refused; those already sent will finish.", names)


async def lift(context: Context) -> Done:
    lifted = await context.operations.lift(context.exact("id"))
    words, names = _target(lifted)
    if lifted.reason:
        return _done(lifted, f"The halt of {words} ({{}}) is lifted.", (*names, shorten(lifted.reason)))
    return _done(lifted, f"The halt of {words} is lifted.", names)


def _done(answer: HaltAnswer, message: str, names: tuple[str, ...]) -> Done:
    return Done(link("/halts"), " ".join([message, *answer.warnings]), names, "refused" if answer.warnings else "good")


def _target(halt: Halt) -> tuple[str, tuple[str, ...]]:
    names = tuple(name for name in (halt.name, halt.agent) if name)
    return {"all": "everything", "run": "the run {} of {}"}.get(halt.scope, f"the {halt.scope} {{}}"), names
