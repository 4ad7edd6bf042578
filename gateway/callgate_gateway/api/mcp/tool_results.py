"""The last word on a `tools/call`, in the form that the client's revision has."""

from typing import Any

from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.translate import legacy_result, write_answer
from callgate_gateway.core.outcome import Outcome


async def tool_result(outcome: Outcome, revision: str) -> dict[str, Any]:
    return await (write_answer(outcome, modern=True) if revision == MODERN else legacy_result(outcome))
