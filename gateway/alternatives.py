"""Other tools to offer with an error: only those that this agent may call, and that are up."""

from collections.abc import Iterator

from gateway.call import Call
from gateway.errors import Code, Error, Offer, shorten
from gateway.resilience.breaker import Circuits
from gateway.snapshot import Snapshot
from tool_registry.nearest import nearest
from tool_registry.tool import Tool

_MAX_NEAR_NAMES = 3
# After these the right move is to mend the request or to wait, and no other tool would fare better.
_NO_OFFERS = {Code.MALFORMED_REQUEST, Code.TOO_LARGE, Code.GATEWAY_UNAVAILABLE}


def offer_alternatives(call: Call, error: Error, snapshot: Snapshot, circuits: Circuits) -> None:
    if error.code in _NO_OFFERS:
        return
    offers: dict[str, Offer] = {}
    for name, reason in _candidates(call, error, snapshot):
        tool = snapshot.tools.get(name)
        if (
            tool
            and tool is not call.tool
            and snapshot.policy.could_call(call.agent, tool)
            and _is_up(tool, snapshot, circuits)
        ):
            offers.setdefault(name, Offer(name, reason or _purpose(tool)))
    error.alternatives = list(offers.values())


def _candidates(call: Call, error: Error, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    if call.tool is None:
        permitted = [tool.name for tool in snapshot.tools_for(call.agent)]
        yield from ((name, "") for name in nearest(call.tool_name, permitted, limit=_MAX_NEAR_NAMES))
        return
    for rule in snapshot.policy.standing(call.agent, call.tool).rules:
        if rule.id == error.rule:
            yield from ((alternative.tool, alternative.when) for alternative in rule.alternatives)
    yield from ((alternative.tool, alternative.when) for alternative in call.tool.alternatives)


def _is_up(tool: Tool, snapshot: Snapshot, circuits: Circuits) -> bool:
    return snapshot.upstreams[tool.upstream].state != "down" and not circuits.of(tool).wait_seconds()


def _purpose(tool: Tool) -> str:
    return shorten((tool.when_to_use or tool.description).strip().partition("\n")[0], 160) or "It may serve instead."
