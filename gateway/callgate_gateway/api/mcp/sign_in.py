"""Error -32042, "have the user open this link, then call again", for a client that can open links.

Other clients get the ordinary tool error, which has the links in its text.
"""

from collections.abc import Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import URL_ELICITATION_REQUIRED

from callgate_gateway.api.mcp.round_trips import meta_of
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.upstreams.mcp.capabilities import declares
from callgate_gateway.upstreams.mcp.results import URL_ELICITATIONS_KEY

Message = dict[str, Any]


def links_to_open(outcome: Outcome, capabilities: Mapping[str, Any]) -> list[Message]:
    if not declares(capabilities, "elicitation", "url"):
        return []
    links: list[Message] = meta_of(outcome).get(URL_ELICITATIONS_KEY, [])
    # The gateway's own request. Any other detail may be an upstream's words.
    if (error := outcome.error) and error.code is Code.TOOL_ERROR and not (outcome.result or outcome.replay_of):
        links = error.detail.get("elicitations", []) if isinstance(error.detail, dict) else []
    return links


def as_legacy_error(outcome: Outcome, links: list[Message]) -> MCPError:
    assert outcome.error
    return MCPError(URL_ELICITATION_REQUIRED, outcome.error.to_text(), {"elicitations": links})


def as_input_requests(links: list[Message]) -> Message:
    return {
        f"link-{number}": {
            "method": "elicitation/create",
            "params": {"mode": "url", "url": link["url"], "message": link["message"]},
        }
        for number, link in enumerate(links, 1)
    }


def refusal_in(responses: Message | None, call: Call) -> Error | None:
    if all(response.get("action") == "accept" for response in (responses or {}).values()):
        return None
    message = f"{call.tool_name} did not run: it needs the user to open a link, and they chose not to."
    return Error(Code.TOOL_ERROR, message, "Continue without it, or ask the user what to do.")
