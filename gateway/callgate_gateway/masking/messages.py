"""Masking what an MCP tool says to the caller before its result: progress, logs and questions."""

from collections.abc import Sequence
from typing import Any

import msgspec
from mcp_types import INTERNAL_ERROR

from callgate_gateway.core.call import LogListener
from callgate_gateway.core.offload import LARGE_BYTES, offload
from callgate_gateway.masking.masker import COST, MASKED, Masker, Unexaminable
from callgate_gateway.masking.settings import Hidden
from callgate_gateway.upstreams.delivery import Attempt


def mask_messages(attempt: Attempt, masks: Sequence[Hidden]) -> None:
    on_progress, listener, ask = attempt.on_progress, attempt.log_listener, attempt.ask

    def masked(value: Any) -> Any:
        try:
            return Masker(masks).value(value)
        except Unexaminable:
            return MASKED

    async def report(progress: float, total: float | None, message: str | None) -> None:
        assert on_progress
        await on_progress(progress, total, message and await offload(len(message) * COST, masked, message))

    def hear(level: str, logger: str | None, data: Any) -> None:
        assert listener
        if len(msgspec.json.encode((logger, data))) * COST > LARGE_BYTES:  # This cannot wait for a thread.
            logger, data = None, MASKED
        listener.hear(level, masked(logger), masked(data))

    async def put(method: str, params: dict[str, Any]) -> dict[str, Any]:
        assert ask
        try:
            size_bytes = len(msgspec.json.encode(params)) * COST
            params = await offload(size_bytes, lambda: Masker(masks).value(params, by_name=False))
        except Unexaminable as reason:
            return {"error": {"code": INTERNAL_ERROR, "message": f"The question was withheld, because {reason}."}}
        return await ask(method, params)

    attempt.on_progress = report if on_progress else None
    attempt.log_listener = LogListener(listener.level, hear) if listener else None
    attempt.ask = put if ask else None
