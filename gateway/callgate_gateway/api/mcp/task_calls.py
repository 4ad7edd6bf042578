"""The call behind a task, on the replica that runs it.

Its client may come back to any replica, so its status and questions go to the store, and answers come from there.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from callgate_gateway.api.mcp.notifications import notifications_for
from callgate_gateway.api.mcp.questions import for_legacy_client, for_modern_client
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.rounds import Rounds
from callgate_gateway.api.mcp.task_records import Record, TaskRecords, signal_of
from callgate_gateway.api.mcp.task_views import MAX_MESSAGE_CHARS, answer_for
from callgate_gateway.api.mcp.tool_results import tool_result
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused, Unavailable, shorten
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.runs.waiting import RECHECK_SECONDS

Message = dict[str, Any]

PAUSE_SECONDS = 0.1  # However much a tool says, its task is written no more often than this.

_WAIT_SECONDS = 60
_RETRY_SECONDS = 1


class TaskCall(Rounds):
    def __init__(self, gateway: Gateway, call: Call, read_again: Callable[[], Awaitable[Call]], revision: str) -> None:
        super().__init__(call, read_again)
        self.records = TaskRecords(gateway, call.agent)
        self.id = ""  # Once its call has been admitted or refused.
        self.has_begun = asyncio.Event()
        self.needs_client = asyncio.Event()  # It has a question, or has ended.
        self.unrecorded: Outcome | None = None  # Its last outcome, if no call's record has that.
        self._gateway = gateway
        self._revision = revision
        self._call_id = ""
        self._recorded: Outcome | None = None  # The latest round's, if that has a record.
        self._message: str | None = None
        self._result: Message | None = None
        self._has_ended = False
        self._on_progress = call.caller.on_progress  # Until it is a task, its request is told.
        self._is_handed_over = asyncio.Event()

    async def complete(self, capabilities: Message) -> None:
        notifications = notifications_for(self._gateway, self._call, "", None, self._hear)
        keeping = asyncio.create_task(self._keep_record())
        try:
            outcome = await self.run(self._gateway, capabilities, notifications)
            if outcome is not self._recorded or outcome.needs_input:
                self._result, self.unrecorded = await tool_result(outcome, self._revision), outcome
            self._has_ended = True
        finally:
            keeping.cancel()
            self.has_begun.set()
            self.needs_client.set()
        while self._is_handed_over.is_set() and not await self._try_to_exchange():
            await asyncio.sleep(_RETRY_SECONDS)

    async def receive(self) -> Outcome | None:
        """Its outcome, if it has ended. That counts as received, and so a write may then be made again."""
        if self._has_ended and self.unrecorded is None:
            with suppress(Refused, Unavailable):
                return await answer_for(self._gateway, self.records, self._call_id, self._call.run_id)
        return self.unrecorded

    @property
    def is_recorded(self) -> bool:
        """Whether its call's own record is enough to follow it."""
        return self._recorded is not None

    async def hand_over(self) -> None:
        """Before its client is given the id. Raises Unavailable."""
        self._is_handed_over.set()
        self._on_progress = None
        await self._exchange()
        if self._revision != MODERN:
            await self.records.enlist(self.id)

    def stop(self) -> None:
        self._questions.stop()

    async def _send(self, gateway: Gateway, call: Call) -> Outcome:
        is_listed = call.tool_name in gateway.snapshots.snapshot.tools  # A user's tools may have yet to be listed.
        outcome = await (gateway.background.start(call) if is_listed else gateway.call(call))
        self.id = self.id or self.records.id_for(outcome.call_id)
        if not outcome.pending:
            return outcome
        self._call_id, self._recorded = outcome.call_id, outcome
        self.has_begun.set()
        self._wake()
        while True:
            try:
                with suppress(Unavailable):
                    outcome = await gateway.background.answer(call.agent, self._call_id, _WAIT_SECONDS, peek=True)
            except Refused:  # Its client is refused likewise.
                return outcome
            self._recorded = outcome
            if not outcome.pending:
                return outcome
            await asyncio.sleep(_RETRY_SECONDS)  # There may have been no room to wait.

    async def ask(self, method: str, params: Message) -> Message:
        question = (for_modern_client if self._revision == MODERN else for_legacy_client)(method, params)
        try:
            return await self._questions.ask(question, self._announce)
        finally:
            self._wake()

    async def _announce(self, _: str) -> None:
        self.needs_client.set()
        self._wake()

    async def _hear(self, progress: Message) -> None:
        report = progress["params"]
        counted = f"{report['progress']:g} of {report['total']:g}" if "total" in report else self._message
        self._message = shorten(report["message"], MAX_MESSAGE_CHARS) if report.get("message") else counted
        self._wake()
        if self._on_progress:
            await self._on_progress(report["progress"], report.get("total"), report.get("message"))

    def _wake(self) -> None:
        self._gateway.waiting.wakeups.signal_here(signal_of(self.id))

    async def _keep_record(self) -> None:
        await self._is_handed_over.wait()
        with self._gateway.waiting.wakeups.listening([signal_of(self.id)]) as woken:
            while True:
                woken.clear()
                seconds = RECHECK_SECONDS if await self._try_to_exchange() else _RETRY_SECONDS
                await asyncio.sleep(PAUSE_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(seconds):
                        await woken.wait()

    async def _try_to_exchange(self) -> bool:
        with suppress(Unavailable):
            await self._exchange()
            return True
        return False

    async def _exchange(self) -> None:
        def change(record: Record) -> tuple[dict[str, Message], bool]:
            record.call_id, record.message = self._call_id or record.call_id, self._message
            record.questions, record.result = self._questions.unanswered, self._result
            # A response stays until its question has gone, in case this transaction's reply is lost.
            record.responses = {key: each for key, each in record.responses.items() if key in record.questions}
            return record.responses, record.cancelled

        responses, cancelled = await self.records.change(self.id, change)
        for key, response in responses.items():
            self._questions.answer(key, response)
        if cancelled and not self._questions.stopped:
            self._questions.stop("its task was cancelled")
            with suppress(Refused):  # The request to cancel may have named an earlier round.
                await self._gateway.background.cancel(self.records.agent, self._call_id)
