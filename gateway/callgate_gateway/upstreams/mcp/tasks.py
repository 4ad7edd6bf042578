"""Following a task that a server made of a call, until it ends or the attempt is cancelled.

Once the task exists the tool is running. So whatever goes wrong here, no delivery may say that it did not run: the
sender would make the call again.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR

from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp import results
from callgate_gateway.upstreams.mcp.callers import InFlight
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message, garbled, log

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_TASK = "io.modelcontextprotocol/related-task"

POLL_SECONDS = 1.0  # Unless the server names a wait.
MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.05, 5.0
CANCEL_SECONDS = 5.0

# Takes a method, its params and the attempt whose headers it has.
Request = Callable[[str, Message, Attempt], Coroutine[Any, Any, Message]]


class _Question(msgspec.Struct):
    method: str
    params: Message | None = None


class _Failure(msgspec.Struct):
    code: int = INTERNAL_ERROR
    message: str = ""


class State(msgspec.Struct, rename="camel"):
    """A task of either design."""

    task_id: str
    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = None
    poll_interval: float | None = None  # Its name in 2025-11-25.
    input_requests: dict[str, _Question] | None = None
    result: Message | None = None
    error: _Failure | None = None

    @classmethod
    def read(cls, task: object) -> "State":
        try:
            return msgspec.convert(task, cls)
        except msgspec.ValidationError:
            raise garbled("it is not a task") from None

    @property
    def poll_seconds(self) -> float:
        named = self.poll_interval if self.poll_interval_ms is None else self.poll_interval_ms
        return POLL_SECONDS if named is None else min(max(named / 1000, MIN_POLL_SECONDS), MAX_POLL_SECONDS)


def take_related_id(message: Message) -> str | None:
    """Removes the name of a server's task from params or a result. No client knows that task."""
    meta = message.get("_meta")
    related = meta.pop(RELATED_TASK, None) if isinstance(meta, dict) else None
    if related and not meta:
        del message["_meta"]
    return related["taskId"] if isinstance(related, dict) and isinstance(related.get("taskId"), str) else None


class Task:
    def __init__(self, state: State, call: InFlight, channel: Channel, request: Request) -> None:
        self.id, self.attempt = state.task_id, call.attempt
        self.has_ended = False
        self._state = state
        self._call = call
        self._channel = channel
        self._request = request
        self._reports = 0
        self._reported: str | None = None
        self._answered: set[str] = set()

    async def follow(self, *, modern: bool) -> Delivery:
        try:
            return await (self._poll() if modern else self._await_result())
        except MCPError as error:
            cause = f"The server no longer tells of the task that it began (JSON-RPC error {error.code})."
            return Delivery(fault=Fault.GARBLED, cause=cause)
        except ChannelError as error:
            if error.delivery.fault in (Fault.GARBLED, Fault.TOO_LARGE):
                return error.delivery
            return Delivery(fault=Fault.DROPPED, cause=f"The task that the server began was lost. {error.problem}")
        finally:
            self.attempt.sent = True  # A later request that never left has said otherwise.

    async def cancel(self) -> None:
        """Only a request, so the call stays in doubt whatever the server answers."""
        with suppress(MCPError, ChannelError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                await self._request("tasks/cancel", {"taskId": self.id}, self._aside())

    async def _poll(self) -> Delivery:
        """The extension: the task itself has the questions, and then the result."""
        await self._report()
        if self._state.status == "working":
            await asyncio.sleep(MIN_POLL_SECONDS)  # Some servers make a task of every call, however quick.
        while (state := await self._refresh()).status in ("working", "input_required"):
            asked = {key: each for key, each in (state.input_requests or {}).items() if key not in self._answered}
            if not asked:
                await asyncio.sleep(state.poll_seconds)
            elif not await self._answer(asked):
                return results.tool_error("The tool's task stopped to ask for input, and was told to cancel.")
        self.has_ended = True
        if state.status == "completed" and state.result is not None:
            return results.from_result(state.result, None)
        return self._failure(state.error or _Failure())

    async def _answer(self, asked: dict[str, _Question]) -> bool:
        responses = {}
        for key, question in asked.items():
            response = await self._call.ask(question.method, question.params or {})
            if response is None or "result" not in response:
                return False
            responses[key] = response["result"]
        await self._persist("tasks/update", {"inputResponses": responses})
        self._answered |= asked.keys()  # The task may show them a while longer.
        return True

    async def _await_result(self) -> Delivery:
        """2025-11-25: `tasks/result` waits for the end, and the server's questions come while it does."""
        watching = asyncio.create_task(self._watch_status()) if self.attempt.on_progress else None
        try:
            result = await self._persist("tasks/result", {}, own_stream=True)
        except MCPError as error:
            # It is the tool's own error only if the task has ended with one.
            if (await self._refresh()).status not in ("completed", "failed", "cancelled"):
                raise
            self.has_ended = True
            return self._failure(_Failure(error.code, error.message))
        finally:
            if watching:
                watching.cancel()
        self.has_ended = True
        take_related_id(result)
        return results.from_result(result, None)

    async def _watch_status(self) -> None:
        with suppress(MCPError, ChannelError):
            await self._report()
            while True:
                await self._refresh()
                await asyncio.sleep(self._state.poll_seconds)

    def _failure(self, error: _Failure) -> Delivery:
        state = self._state
        if state.status == "cancelled":
            return Delivery(fault=Fault.GARBLED, cause="Its task was cancelled at the server, perhaps part of the way.")
        words = (error.code == INTERNAL_ERROR and state.status_message) or error.message
        delivery = results.from_error(MCPError(error.code, words))
        if delivery.fault is Fault.TOOL_ERROR and not delivery.rejected:
            return delivery
        return Delivery(delivery.reply, Fault.GARBLED, cause=f"Its task ended with JSON-RPC error {error.code}.")

    async def _refresh(self) -> State:
        self._state = State.read(await self._persist("tasks/get", {}))
        await self._report()
        return self._state

    async def _report(self) -> None:
        words = self._state.status_message
        if words and words != self._reported and self.attempt.on_progress:
            self._reports, self._reported = self._reports + 1, words
            try:
                await self.attempt.on_progress(self._reports, None, words)
            except Exception:
                log.debug("A task's status was dropped.", exc_info=True)

    async def _persist(self, method: str, params: Message, *, own_stream: bool = False) -> Message:
        """Asking after a task is safe to repeat, so an outage costs only time."""
        while True:
            try:
                attempt = self.attempt if own_stream else self._aside()
                return await self._request(method, {"taskId": self.id, **params}, attempt)
            except ChannelError as error:
                if not self._may_pass(error.delivery):
                    raise
                await asyncio.sleep(max(self._state.poll_seconds, error.delivery.retry_after or 0))

    def _may_pass(self, failure: Delivery) -> bool:
        if self._channel.stateful and self._channel.problem:
            return False  # The task went with its session.
        if not isinstance(failure.reply, HttpReply):
            return failure.fault in (Fault.UNREACHABLE, Fault.DROPPED)
        if failure.reply.status == 401 and self.attempt.identity:
            # The task has outlasted the call's token. A request of no identity is given the session's current one.
            self.attempt.identity = None
            return True
        return failure.reply.status in (408, 429) or failure.reply.status >= 500

    def _aside(self) -> Attempt:
        """With the call's credentials, and none of its listeners."""
        return replace(self.attempt, on_progress=None, log_listener=None)
