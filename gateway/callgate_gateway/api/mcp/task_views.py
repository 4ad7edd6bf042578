"""A task as its client sees it, in either design, read from its call's record on any replica."""

from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS
from msgspec import Struct

from callgate_gateway.api.mcp.round_trips import ANSWER_SECONDS, MODERN
from callgate_gateway.api.mcp.rounds import unfinished
from callgate_gateway.api.mcp.task_records import Record, TaskRecords
from callgate_gateway.api.mcp.tool_results import tool_result
from callgate_gateway.api.mcp.translate import ERROR_KEY
from callgate_gateway.core.call import IMPLICIT_RUN
from callgate_gateway.core.clock import timestamp
from callgate_gateway.core.errors import Code, Executed, Refused, shorten
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.answers import KEEP_SECONDS

Message = dict[str, Any]

POLL_MS = 500
MAX_MESSAGE_CHARS = 1000

_GRACE_SECONDS = 60
_CANCELLED = "The call was asked to stop, and may have taken effect. `tasks/result` says what came of it."


class View(Struct):
    task_id: str
    record: Record
    result: Message | None = None  # Once it has ended.
    ended: float = 0

    @property
    def questions(self) -> dict[str, Message]:
        record = self.record
        asked = record.questions if self.result is None and not record.cancelled else {}
        return {key: question for key, question in asked.items() if key not in record.responses}

    def status(self, revision: str) -> str:
        if self.record.cancelled and (revision != MODERN or self._did_nothing):
            return "cancelled"  # In 2025-11-25 it must be so at once, whatever the call goes on to do.
        if self.result is None:
            return "input_required" if self.questions else "working"
        return "failed" if revision != MODERN and self.result.get("isError") else "completed"

    def summary(self, revision: str) -> Message:
        created, status = int(self.task_id[:12], 16) / 1000, self.status(revision)
        task: Message = {"taskId": self.task_id, "status": status, "createdAt": timestamp(created)}
        task["lastUpdatedAt"] = timestamp(max(created, self.record.updated, self.ended))
        ttl, interval = ("ttlMs", "pollIntervalMs") if revision == MODERN else ("ttl", "pollInterval")
        task |= {ttl: int(KEEP_SECONDS * 1000), interval: POLL_MS}
        if self.result is None:
            message = _CANCELLED if status == "cancelled" else self.record.message
        elif self.result.get("isError"):  # Some clients never fetch the result of a task that failed.
            message = shorten(self.result["content"][0]["text"], MAX_MESSAGE_CHARS)
        else:
            message = "The call succeeded before it could be stopped." if status == "cancelled" else None
        return task | ({"statusMessage": message} if message else {})

    def details(self) -> Message:
        """The extension's `tasks/get`."""
        task = self.summary(MODERN)
        if task["status"] == "completed":
            task["result"] = {"resultType": "complete", **(self.result or {})}
        elif task["status"] == "input_required":
            task["inputRequests"] = self.questions
        return task

    @property
    def _did_nothing(self) -> bool:
        """A cancelled task has no result, so a call that may have acted is `completed`, with an error that says so."""
        error = self.result["_meta"].get(ERROR_KEY) if self.result and self.result.get("isError") else None
        return error is not None and error["executed"] == Executed.NO


async def view_of(
    gateway: Gateway, records: TaskRecords, task_id: object, revision: str, reader: str | None = None
) -> View:
    """`reader` is the run that is given the result. With none, it does not count as received.

    Raises MCPError, Refused or Unavailable.
    """
    if not (isinstance(task_id, str) and records.owns(task_id)):
        raise _unknown()
    record = await records.read(task_id)
    if record.result is not None:
        return View(task_id, record, record.result)
    try:
        outcome = await answer_for(gateway, records, record.call_id, reader)
    except Refused as refusal:
        if refusal.error.code is not Code.NOT_FOUND:
            raise
        raise _unknown() from None
    if outcome.pending:
        return View(task_id, record)
    if outcome.needs_input and not outcome.error:
        if gateway.clock.now() < max(outcome.ended, record.updated) + ANSWER_SECONDS + _GRACE_SECONDS:
            return View(task_id, record)
        outcome.error = unfinished(outcome, "the replica that waited for the answer has stopped")
    return View(task_id, record, await tool_result(outcome, revision), outcome.ended)


async def answer_for(gateway: Gateway, records: TaskRecords, call_id: str, reader: str | None) -> Outcome:
    run_id = None if reader == IMPLICIT_RUN else reader  # A client may name its run only when it calls.
    return await gateway.background.answer(records.agent, call_id, run_id=run_id, peek=reader is None)


def _unknown() -> MCPError:
    return MCPError(INVALID_PARAMS, "You have no such task. It may have expired.")
