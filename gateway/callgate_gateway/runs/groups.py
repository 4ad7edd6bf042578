"""The value of a limit's `by`, as a keyed hash: it may be long, or a secret."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Code, Error, Refused, shorten
from callgate_gateway.policy.conditions import Failure
from callgate_gateway.policy.decision import Facts, agent_facts
from callgate_gateway.policy.files import Limit
from callgate_gateway.policy.inputs import cel_view
from callgate_gateway.runs.fingerprints import Fingerprints
from callgate_registry.routes import as_text


def of_call(limit: Limit, facts: Facts, fingerprints: Fingerprints) -> str:
    """Raises Refused."""
    assert limit.by
    if not isinstance(value := limit.by.evaluate(facts), Failure):
        return fingerprints.of(limit.id, _spelt_alike(value))
    cause = f"{limit.by.text} could not be worked out ({shorten(value.reason, 160)})"
    advice = "You cannot fix this. Tell the user." if limit.by_identity else "Correct the arguments and call again."
    raise Refused(
        Error(Code.DENIED, f"The call was not made: for the limit {limit.id}, {cause}.", advice, rule=limit.id)
    )


def of_agent(limits: Iterable[Limit], agent: Agent, fingerprints: Fingerprints) -> dict[str, str]:
    """Those that are known without a call, by the limit's id."""
    groups = {}
    for limit in limits:
        if limit.by and limit.by_identity:
            with suppress(Refused):  # So are all of its calls that the limit is about.
                groups[limit.id] = of_call(limit, {"agent": agent_facts(agent)}, fingerprints)
    return groups


def _spelt_alike(value: Any) -> Any:
    """To a tool, 5, 5.0 and "5" are likely to be one customer."""
    if isinstance(value, dict):
        return {_spelt_alike(key): _spelt_alike(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt_alike(item) for item in value]
    return as_text(cel_view(value))
