"""The last word on a `tools/call`, in the form that the client's revision has."""

from typing import Any

from callgate_gateway.api.mcp.revisions import STRUCTURED_OBJECTS, tool_result_in
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.translate import write_answer
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.upstreams.mcp.results import is_plain


async def tool_result(outcome: Outcome, revision: str, for_structure: str | None = None) -> dict[str, Any]:
    result = await write_answer(outcome, modern=revision == MODERN)
    if revision >= STRUCTURED_OBJECTS and is_plain(result):
        return result
    size_bytes = len(outcome.result.data) if outcome.result else 0
    return await offload(size_bytes, tool_result_in, revision, for_structure or revision, result)
