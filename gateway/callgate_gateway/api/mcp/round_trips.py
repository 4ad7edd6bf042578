"""A tool that asks for input ends its call, and the caller comes back with answers and the state it was given."""

import hmac
from typing import Any, NamedTuple

from mcp.shared.exceptions import MCPError
from mcp_types import MISSING_REQUIRED_CLIENT_CAPABILITY

from callgate_gateway.api import requests
from callgate_gateway.api.mcp.translate import write_answer
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error, Executed
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.resilience.error_messages import CHECK_FIRST
from callgate_gateway.upstreams.mcp.results import REQUIRED_CAPABILITIES_KEY
from callgate_registry.definition import Effect

MODERN = "2026-07-28"
ANSWER_SECONDS = 600

_HELD, _SIGN_IN, _APPROVAL = "held", "sign-in", "approval"

# What a tool can ask for, with the refinements of each.
ANSWERABLE = {"elicitation": ("form", "url"), "sampling": ("context", "tools"), "roots": ()}
# A server offers MCP Apps only to a client that can show them. No other capability means anything through the gateway.
SHOWS_APPS = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}


def answerable(declared: object) -> dict[str, Any]:
    """The part of a client's capabilities that upstreams are told of."""
    if not declared or not isinstance(declared, dict):
        return {}
    kept: dict[str, Any] = {
        name: {refinement: {} for refinement in refinements if refinement in declared[name]}
        for name, refinements in ANSWERABLE.items()
        if isinstance(declared.get(name), dict)
    }
    match declared.get("extensions"):
        case {"io.modelcontextprotocol/ui": {"mimeTypes": list(shown)}} if "text/html;profile=mcp-app" in shown:
            kept |= SHOWS_APPS
    return kept


class State(NamedTuple):
    """What a `requestState` of the gateway's stands for."""

    upstream: str | None = None  # A modern server's own state.
    follows: str | None = None  # The id of the call in which that server asked.
    held: str | None = None  # Or the token of a call that this replica holds.
    sign_in: bool = False  # Or the user was sent to a link, which the server has not heard of.
    approval: bool = False  # Or to the console, to have the call approved.


class StateSeal:
    """Ties a `requestState` to one agent, tool and set of arguments, for a while.

    An upstream sees every agent as the same client, so it cannot tell that one has brought another's state.
    The arguments are those that the caller will repeat, and not the repaired ones.
    """

    def __init__(self, call: Call, gateway: Gateway) -> None:
        self._subject = (call.agent.name, call.method, call.tool_name, call.arguments)
        self._run_id = call.run_id
        self._fingerprints = gateway.fingerprints
        self._clock = gateway.clock

    def close(self, call_id: str, state: str | None) -> str:
        return self._sealed(call_id if state is None else f"{call_id}.{state}")

    def close_held(self, token: str) -> str:
        return self._sealed(f"{_HELD}.{token}")

    def close_sign_in(self) -> str:
        return self._sealed(_SIGN_IN)

    def close_approval(self) -> str:
        return self._sealed(_APPROVAL)

    def open(self, sealed: str | None) -> State:
        """Raises Refused."""
        if sealed is None:
            return State()
        expiry, _, rest = sealed.partition(".")
        signature, _, content = rest.partition(".")
        origin, has_state, state = content.partition(".")
        advice = "Make the call again from the start, with no requestState."
        if origin == _HELD:
            advice = f"The call that asked has not been sent again. {CHECK_FIRST}"
        if not hmac.compare_digest(signature.encode(), self._signature(expiry, content).encode()):
            subject = "agent, run, tool and arguments" if origin == _HELD else "agent, tool and arguments"
            raise requests.malformed(f"The requestState was not issued for this {subject}.", advice)
        if origin == _HELD:
            return State(held=state)  # It expires where it is held.
        if origin == _APPROVAL:
            return State(approval=True)  # It grants nothing, and a person may take long.
        if self._clock.now() > int(expiry):
            raise requests.malformed(f"The requestState has expired: it lasts {ANSWER_SECONDS // 60} minutes.", advice)
        return State(sign_in=True) if origin == _SIGN_IN else State(state if has_state else None, origin or None)

    def _sealed(self, content: str) -> str:
        expiry = str(int(self._clock.now()) + ANSWER_SECONDS)
        return f"{expiry}.{self._signature(expiry, content)}.{content}"

    def _signature(self, expiry: str, content: str) -> str:
        # Any other retry is admitted anew. A held call's result must stay in the run that has its labels.
        run = (self._run_id,) if content.startswith(f"{_HELD}.") else ()
        return self._fingerprints.of("round trip", *self._subject, expiry, content, *run)


async def input_required(call: Call, outcome: Outcome, gateway: Gateway) -> dict[str, Any]:
    """A modern server's questions, for a modern client."""
    result = await write_answer(outcome, modern=True)
    # Such a tool may have acted before it asked, so only the round that brings its answers may repeat the call.
    call_id = outcome.call_id if outcome.tool and outcome.tool.effect is Effect.IRREVERSIBLE else ""
    if (state := result.get("requestState")) is not None or call_id:
        result["requestState"] = StateSeal(call, gateway).close(call_id, state)
    return result


def meta_of(outcome: Outcome) -> dict[str, Any]:
    """The `_meta` of an MCP server's own answer."""
    return outcome.result.value.get("_meta") or {} if outcome.result and outcome.result.kind == "mcp" else {}


def require_capabilities(call: Call, outcome: Outcome) -> None:
    """Raises MCPError if the tool needs what the client's program lacks, which no model can put right."""
    if required := meta_of(outcome).get(REQUIRED_CAPABILITIES_KEY):
        message = f"{call.tool_name} needs a capability that this client did not declare."
        raise MCPError(MISSING_REQUIRED_CLIENT_CAPABILITY, message, {"requiredCapabilities": required})


def no_longer_held(call: Call) -> Error:
    message = (
        f"The answers did not reach {call.tool_name}: they came twice, after more than {ANSWER_SECONDS // 60} minutes, "
        "after a restart, or to another replica of the gateway. The call that asked has not been sent again."
    )
    return Error(Code.MALFORMED_REQUEST, message, CHECK_FIRST, Executed.UNKNOWN)
