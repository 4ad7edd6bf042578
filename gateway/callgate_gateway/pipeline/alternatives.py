"""Other tools to offer with an error: only those that this agent may call, and that are up."""

from collections.abc import Callable, Iterator

from callgate_gateway.core.call import Agent, Call
from callgate_gateway.core.errors import Code, Error, Executed, Offer, shorten
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.runs.access import in_scope
from callgate_registry.definition import Effect
from callgate_registry.nearest import nearest
from callgate_registry.tool import DESTRUCTIVE, Tool

_MAX_GUESSES = 3
# After these the right move is to mend the request or to wait, and no other tool would fare better.
_NO_OFFERS = {
    Code.MALFORMED_REQUEST,
    Code.TOO_LARGE,
    Code.GATEWAY_UNAVAILABLE,
    Code.DUPLICATE_CALL,
    Code.IN_PROGRESS,
    Code.HALTED,
}
_TOOL_IS_OUT = {Code.DENIED, Code.CIRCUIT_OPEN, Code.UPSTREAM_FAILED, Code.UPSTREAM_TIMEOUT, Code.LOOP_DETECTED}


def offer_alternatives(call: Call, error: Error, snapshot: Snapshot, is_up: Callable[[Tool], bool]) -> None:
    # After a write that may have happened, another tool that does the same would do it twice.
    in_doubt = error.executed is not Executed.NO and call.tool is not None and not call.tool.effect.repeatable
    if error.code in _NO_OFFERS:
        return
    offers: dict[str, Offer] = {}
    for name, reason in _candidates(call, error, snapshot):
        tool = snapshot.tools.get(name)
        if in_doubt and error.code is not Code.TOOL_ERROR and tool and tool.effect is not Effect.READ:
            continue
        if (
            tool
            and tool is not call.tool
            and snapshot.offers(call.agent, tool)
            and in_scope(call.scope, tool)
            and is_up(tool)
        ):
            offers.setdefault(name, Offer(name, reason or _purpose(tool)))
    error.alternatives = list(offers.values())


def _candidates(call: Call, error: Error, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    if call.tool is None:
        permitted = [tool.name for tool in snapshot.tools_for(call.agent)]
        yield from ((name, "") for name in nearest(call.tool_name, permitted, limit=_MAX_GUESSES))
        return
    for rule in snapshot.policy.compile(call.agent, call.tool).rules:
        if rule.id == error.rule:
            yield from ((alternative.tool, alternative.when) for alternative in rule.alternatives)
    yield from ((alternative.tool, alternative.when) for alternative in call.tool.alternatives)
    if not call.tool.alternatives and error.code in _TOOL_IS_OUT:
        yield from ((tool.name, "") for tool in _stand_ins(call.agent, call.tool, snapshot))


def _stand_ins(agent: Agent, failed: Tool, snapshot: Snapshot) -> list[Tool]:
    as_safe = list(Effect)[: list(Effect).index(failed.effect) + 1]

    def fits(tool: Tool) -> bool:
        no_worse = tool.effect in as_safe and (DESTRUCTIVE in failed.labels or DESTRUCTIVE not in tool.labels)
        return no_worse and snapshot.offers(agent, tool)

    return snapshot.search.similar(failed, fits, _MAX_GUESSES)


def _purpose(tool: Tool) -> str:
    return shorten((tool.when_to_use or tool.description).strip().partition("\n")[0], 160) or "It may serve instead."
