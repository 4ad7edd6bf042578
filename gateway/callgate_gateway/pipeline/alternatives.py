"""What to do about an error: call a fallback, or add the run's goal and other tools that would work."""

from collections.abc import Awaitable, Callable, Iterator

from msgspec.structs import replace

from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Offer, shorten
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.plan import OUTSIDE_PLAN
from callgate_gateway.guards.guard import Services
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.runs.inheritance import in_scope, reminder, scope_of
from callgate_registry.definition import Effect
from callgate_registry.nearest import nearest
from callgate_registry.routes import McpRoute
from callgate_registry.tool import DESTRUCTIVE, Tool

_MAX_SUGGESTIONS = 3
# After these the right move is to fix the request or to wait, and no other tool would fare better.
_NO_OFFERS = {
    Code.MALFORMED_REQUEST,
    Code.TOO_LARGE,
    Code.GATEWAY_UNAVAILABLE,
    Code.DUPLICATE_CALL,
    Code.IN_PROGRESS,
    Code.HALTED,
}
_LOSES_THE_THREAD = (Code.LOOP_DETECTED, Code.BUDGET_EXCEEDED)
_OUTAGES = {Code.CIRCUIT_OPEN, Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT}
_TOOL_IS_OUT = {Code.DENIED, Code.LOOP_DETECTED, *_OUTAGES}


async def fall_back(
    call: Call, outcome: Outcome, snapshot: Snapshot, execute: Callable[[Call, Snapshot], Awaitable[Outcome]]
) -> None:
    """One hop, as a call of its own. If that fails too, the first error stands."""
    name = outcome.tool.fallback if outcome.tool else None
    if not (name and outcome.error and outcome.error.code in _OUTAGES) or call.stands_in_for or outcome.abandoned:
        return
    if call.purpose:  # A stand-in may lag, and so proves nothing about a write.
        return
    assert outcome.tool
    arguments = outcome.tool.arguments_for(snapshot.tools.get(name), call.arguments)
    fresh = Call(call.agent, call.api, name, arguments, call.run_id, trace=call.trace, size_bytes=call.size_bytes)
    second = await execute(replace(fresh, stands_in_for=call.id), snapshot)
    if second.error is None:
        outcome.result, outcome.error, outcome.answered_by = second.result, None, name
        outcome.needs_input = second.needs_input
        outcome.masks = second.masks
        notes = [note for note in second.notes if note not in outcome.notes]
        outcome.notes += [f"{call.tool_name} is unavailable, so {name} answered in its place.", *notes]


def advise(call: Call, outcome: Outcome, services: Services, snapshot: Snapshot) -> None:
    error, failed, lineage = outcome.error, outcome.tool, outcome.admission.lineage
    assert error
    if error.code in _LOSES_THE_THREAD or error.rule == OUTSIDE_PLAN:
        error.next_step += reminder(lineage)
    if error.code in _NO_OFFERS or call.method or error.rule == OUTSIDE_PLAN:
        return
    # After a write that may have happened, another tool that does the same would do it twice.
    in_doubt = error.executed is not Executed.NO and failed is not None and not failed.effect.repeatable
    offers: dict[str, Offer] = {}
    scope, planned = scope_of(lineage), any(run.planned for run in lineage)
    for name, reason in _candidates(call, failed, error, snapshot):
        tool = snapshot.tools.get(name)
        if tool is None or tool is failed or not (snapshot.offers(call.agent, tool) and in_scope(scope, tool)):
            continue
        if planned and tool.effect is not Effect.READ:  # Its plan says which writes come next.
            continue
        does_it_twice = in_doubt and error.code is not Code.TOOL_ERROR and tool.effect is not Effect.READ
        if not does_it_twice and _is_up(call.agent, tool, services, snapshot):
            offers.setdefault(name, Offer(name, reason or _purpose(tool)))
    error.alternatives = list(offers.values())


def _is_up(agent: Agent, tool: Tool, services: Services, snapshot: Snapshot) -> bool:
    reachable = not tool.route or snapshot.upstreams[tool.upstream].state != "down"
    halted = any(halt.covers_tool(tool) for halt in services.halts.active)
    return reachable and not halted and not services.circuits.of(tool).wait_seconds(agent.name)


def _candidates(call: Call, failed: Tool | None, error: Error, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    if failed is None:
        permitted = list(snapshot.tools_for(call.agent))
        own = McpRoute(call.tool_name)  # A server's instructions speak of its tools without their prefix.
        unprefixed = [tool.name for tool in permitted if tool.route == own]
        close = nearest(call.tool_name, [tool.name for tool in permitted], limit=_MAX_SUGGESTIONS)
        yield from ((name, "") for name in list(dict.fromkeys(unprefixed + close))[:_MAX_SUGGESTIONS])
        return
    for rule in snapshot.policy.compile(call.agent, failed).rules:
        if rule.id == error.rule:
            yield from ((alternative.tool, alternative.when) for alternative in rule.alternatives)
    yield from ((alternative.tool, alternative.when) for alternative in failed.alternatives)
    if not failed.alternatives and error.code in _TOOL_IS_OUT:
        yield from ((tool.name, "") for tool in _stand_ins(call.agent, failed, snapshot))


def _stand_ins(agent: Agent, failed: Tool, snapshot: Snapshot) -> list[Tool]:
    as_safe = list(Effect)[: list(Effect).index(failed.effect) + 1]

    def fits(tool: Tool) -> bool:
        no_worse = tool.effect in as_safe and (DESTRUCTIVE in failed.labels or DESTRUCTIVE not in tool.labels)
        return no_worse and snapshot.offers(agent, tool)

    return snapshot.search.similar(failed, fits, _MAX_SUGGESTIONS)


def _purpose(tool: Tool) -> str:
    return shorten((tool.when_to_use or tool.description).strip().partition("\n")[0], 160) or "It may serve instead."
