"""Calls that the gateway makes on behalf of another call. Each takes the whole path, and is recorded under it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec

from callgate_gateway.core.call import Call, Purpose
from callgate_gateway.core.errors import Code, Error
from callgate_gateway.core.offload import offload
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.masking.masker import COST, MASKED, Masker, Unexaminable
from callgate_gateway.pipeline.snapshot import Snapshot
from callgate_gateway.policy.files import Mask
from callgate_gateway.policy.tool_steps import VALUES, Known, StepFailure, argument, arguments_of, compiled
from callgate_registry.definition import Read, Step

_ABSENT = (404, 410)

Execute = Callable[[Call, Snapshot], Awaitable[Outcome]]


class Answer(msgspec.Struct, frozen=True):
    outcome: Outcome
    error: Error | None
    value: Any = None  # Masked only if an agent wrote the call.

    @property
    def is_absent(self) -> bool:
        """The service has no such thing."""
        return bool(self.error and (result := self.outcome.result) and result.status in _ABSENT)


async def call_child(
    execute: Execute,
    parent: Call,
    purpose: Purpose,
    tool_name: str,
    arguments: dict[str, Any],
    snapshot: Snapshot,
    key: str | None = None,
    hidden: dict[str, str] | None = None,
) -> Answer:
    """It has a caller of its own, so it runs to its end even if its parent's has left, and tells that one nothing."""
    api = msgspec.structs.replace(parent.api, keep_nulls=True, whole_results=True, resends=False)
    size_bytes = len(msgspec.json.encode(arguments))
    call = Call(parent.agent, api, tool_name, arguments, parent.run_id, key, parent.trace, size_bytes)
    in_rollback = parent.in_rollback or purpose is Purpose.UNDO
    call = msgspec.structs.replace(
        call, parent_id=parent.id or None, purpose=purpose, in_rollback=in_rollback, hidden=hidden
    )
    outcome = await execute(call, snapshot)
    if outcome.unmasked:
        return Answer(outcome, None, outcome.unmasked.content)
    if outcome.error or outcome.result is None:
        return Answer(outcome, outcome.error)
    return Answer(outcome, None, outcome.result.content)


async def call_step(
    execute: Execute,
    parent: Call,
    purpose: Purpose,
    step: Step,
    known: Known,
    snapshot: Snapshot,
    key: str | None = None,
) -> Answer:
    """Makes a tool's `before`, `verify` or `undo`. A read of what is not there gives None. Raises StepFailure."""
    masks = snapshot.masks_on(parent.agent, ())
    size_bytes = len(msgspec.json.encode(known)) * (COST if masks else 1)
    arguments, hidden = await offload(size_bytes, _prepare, step, known, masks, parent.hidden or {})
    answer = await call_child(execute, parent, purpose, step.tool, arguments, snapshot, key, hidden)
    return Answer(answer.outcome, None) if isinstance(step, Read) and _found_nothing(step, answer) else answer


def _found_nothing(step: Read, answer: Answer) -> bool:
    if (error := answer.error) is None:
        return False
    if answer.is_absent:
        return True
    # MCP has no code for it, and any other error taken for it could have an undo delete a record that was there.
    words = step.not_found
    return bool(words and error.code is Code.TOOL_ERROR and words.casefold() in str(error.detail or "").casefold())


def _prepare(
    step: Step, known: Known, masks: list[Mask], hidden: dict[str, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments, and stand-ins for those that would be otherwise if they were made from masked values."""
    arguments = arguments_of(step, known)
    if not hidden and not (masks and any(compiled(text).reads(name) for text in step.args.values() for name in VALUES)):
        return arguments, {}
    masked = Known(known.args | hidden, _masked(known.before, masks), _masked(known.written, masks))
    same = set()
    for name, value in arguments.items():
        with suppress(StepFailure):
            if argument(step.args[name], masked) == value:
                same.add(name)
    return arguments, dict.fromkeys(arguments.keys() - same, MASKED)


def _masked(value: Any, masks: list[Mask]) -> Any:
    try:
        return value if value is msgspec.UNSET else Masker(masks).value(value)
    except Unexaminable:
        return MASKED


def why_not(answer: Answer) -> str:
    """Why a child call failed, as any agent may be told: with nothing that its tool said or was sent."""
    error = answer.error
    assert error
    return f"{error.code}, request {error.approval_id}" if error.approval_id else error.code.value
