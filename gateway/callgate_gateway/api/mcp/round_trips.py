"""A tool that asks for input ends its call, and the caller comes back with answers and the state it was given."""

import hmac
from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.translate import write_answer
from callgate_gateway.core.call import Call, RoundTrip
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.results import REQUIRED_CAPABILITIES_KEY

ANSWER_SECONDS = 600

# What a tool can ask for, with the refinements of each. No other capability means anything through the gateway.
ANSWERABLE = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}


def answerable(declared: object) -> dict[str, Any]:
    """The part of a client's capabilities that upstreams are told of."""
    if not declared or not isinstance(declared, dict):
        return {}
    return {
        name: {refinement: {} for refinement in refinements if refinement in declared[name]}
        for name, refinements in ANSWERABLE.items()
        if isinstance(declared.get(name), dict)
    }


class StateSeal:
    """Ties an upstream's `requestState` to one agent, tool and set of arguments, for a while.

    An upstream sees every agent as the same client, so it cannot tell that one has brought another's state.
    The arguments are those that the caller will repeat, and not the repaired ones.
    """

    def __init__(self, call: Call, gateway: Gateway) -> None:
        self._subject = (call.agent.name, call.tool_name, call.arguments)
        self._fingerprints = gateway.fingerprints
        self._clock = gateway.clock

    def close(self, state: str) -> str:
        expiry = str(int(self._clock.now()) + ANSWER_SECONDS)
        return f"{expiry}.{self._signature(expiry, state)}.{state}"

    def open(self, sealed: str) -> str:
        expiry, _, rest = sealed.partition(".")
        signature, _, state = rest.partition(".")
        advice = "Make the call again from the start, with no requestState."
        if not hmac.compare_digest(signature.encode(), self._signature(expiry, state).encode()):
            raise requests.malformed("The requestState was not issued for this agent, tool and arguments.", advice)
        if self._clock.now() > int(expiry):
            raise requests.malformed(f"The requestState has expired: it lasts {ANSWER_SECONDS // 60} minutes.", advice)
        return state

    def _signature(self, expiry: str, state: str) -> str:
        return self._fingerprints.of("requestState", *self._subject, expiry, state)


def read_round_trip(params: Mapping[str, Any], capabilities: object, seal: StateSeal) -> RoundTrip:
    """From the params of a well-formed modern request. Raises Refused."""
    responses, sealed = params.get("inputResponses"), params.get("requestState")
    return RoundTrip(
        answerable(capabilities),
        None if responses is None else requests.read_arguments(responses),
        None if sealed is None else seal.open(sealed),
    )


async def modern_result(call: Call, outcome: Outcome, gateway: Gateway) -> dict[str, Any]:
    """Raises MCPError if the tool needs what the client's program lacks, which no model can put right."""
    result = {"resultType": "complete", **await write_answer(outcome, modern=True)}
    if outcome.error and (required := result["_meta"].get(REQUIRED_CAPABILITIES_KEY)):
        message = f"{call.tool_name} needs a capability that this client did not declare."
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, message, {"requiredCapabilities": required})
    if not outcome.error and outcome.needs_input and result.get("requestState") is not None:
        result["requestState"] = StateSeal(call, gateway).close(result["requestState"])
    return result
