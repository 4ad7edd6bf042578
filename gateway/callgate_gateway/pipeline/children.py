"""Calls that the gateway makes on behalf of another call. Each takes the whole path, and is recorded under it."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Error
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.snapshot import Snapshot

Execute = Callable[[Call, Snapshot], Awaitable[Outcome]]


class Answer(msgspec.Struct, frozen=True):
    outcome: Outcome
    error: Error | None
    value: Any = None  # Masked only if an agent wrote the call.


async def call_child(
    execute: Execute,
    parent: Call,
    purpose: Purpose,
    tool_name: str,
    arguments: dict[str, Any],
    snapshot: Snapshot,
    key: str | None = None,
) -> Answer:
    """It has a caller of its own, so it runs to its end even if its parent's has left, and tells that one nothing."""
    api = msgspec.structs.replace(parent.api, keep_nulls=True, whole_results=True, resends=False)
    size_bytes = len(msgspec.json.encode(arguments))
    call = Call(parent.agent, api, tool_name, arguments, parent.run_id, key, parent.trace, size_bytes)
    outcome = await execute(msgspec.structs.replace(call, parent_id=parent.id, purpose=purpose), snapshot)
    if outcome.unmasked:
        return Answer(outcome, None, outcome.unmasked.content)
    if outcome.error or outcome.result is None:
        return Answer(outcome, outcome.error)
    return Answer(outcome, None, outcome.result.content)


def why_not(answer: Answer) -> str:
    """Why a child call failed, as any agent may be told: with nothing that its tool said or was sent."""
    error = answer.error
    assert error
    return f"{error.code}, request {error.approval_id}" if error.approval_id else error.code.value
