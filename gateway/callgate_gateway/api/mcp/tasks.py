"""Tasks for clients: the extension of 2026-07-28, and the design of 2025-11-25.

A task is a view of a background call. A client that asks for none never comes here.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import mcp_types as types
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import MCP_NAME_HEADER, decode_header_value
from starlette.requests import Request

from callgate_gateway.api import requests
from callgate_gateway.api.mcp import sign_in
from callgate_gateway.api.mcp.entries import may_be_slow
from callgate_gateway.api.mcp.lists import run_of
from callgate_gateway.api.mcp.replies import Reply, as_protocol_errors
from callgate_gateway.api.mcp.revisions import TASKS
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.sessions import Session
from callgate_gateway.api.mcp.task_calls import TaskCall
from callgate_gateway.api.mcp.task_records import Record, TaskRecords, signal_of
from callgate_gateway.api.mcp.task_views import View, view_of
from callgate_gateway.api.mcp.translate import MCP
from callgate_gateway.core.call import Call
from callgate_gateway.core.errors import Refused, Unavailable
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.prefer import MAX_WAIT_SECONDS
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.tasks import EXTENSION, RELATED_TASK

Message = dict[str, Any]

PAGE_TASKS = 20

_QUESTION = "task:"  # Begins the id of a task's request to a legacy client, so that any replica can take the response.


class Tasks:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._running: dict[asyncio.Task[None], TaskCall] = {}

    def close(self) -> None:
        """Their calls run on, and have records of their own."""
        for running, task in self._running.items():
            task.stop()
            if task.has_begun.is_set():
                running.cancel()

    def is_wanted(self, params: Message, call: Call, revision: str) -> bool:
        if revision != MODERN:
            return revision == TASKS and params.get("task") is not None
        tool = self._gateway.snapshots.snapshot.tools.get(call.tool_name)
        return tool is not None and may_be_slow(tool) and _declares_extension(params)

    async def create(
        self, call: Call, read_again: Callable[[], Awaitable[Call]], revision: str, capabilities: Message
    ) -> Message | Outcome:
        """The task's handle, or the outcome if the client is better served without a task. Raises MCPError.

        A modern client gets an outcome that comes soon, and any client one that asks its user to sign in.
        """
        task = TaskCall(self._gateway, call, read_again, revision)
        self._running[running := asyncio.create_task(task.complete(capabilities))] = task
        running.add_done_callback(self._running.pop)
        await task.has_begun.wait()
        if task.unrecorded and (revision == MODERN or sign_in.links_to_open(task.unrecorded, capabilities)):
            return task.unrecorded
        if revision == MODERN:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._gateway.snapshots.snapshot.deployment.settings.background.after):
                    await task.needs_client.wait()
            if call.caller.has_hung_up:  # It will never have the id, and its repeat must find the answer unread.
                task.stop()
            elif outcome := await task.receive():
                return outcome
        with as_protocol_errors():
            return await self._handle(task, revision)

    async def _handle(self, task: TaskCall, revision: str) -> Message:
        try:
            await task.hand_over()
            handle = (await view_of(self._gateway, task.records, task.id, revision)).summary(revision)
        except (Refused, Unavailable):
            if not task.is_recorded:
                raise
            handle = View(task.id, Record("")).summary(revision)  # It is running, so it must not be made again.
        return {"resultType": "task", **handle} if revision == MODERN else {"task": handle}

    async def get(self, reply: Reply, message: Message, revision: str) -> Message:
        records, view = await self._named(reply.request, message, revision, (MODERN, TASKS), reads=revision == MODERN)
        if view.status(revision) == "failed":  # Its status has the error's text.
            reader = run_of(reply.request, message["params"])
            view = await view_of(self._gateway, records, view.task_id, revision, reader)
        return view.details() if revision == MODERN else view.summary(revision)

    async def update(self, reply: Reply, message: Message, revision: str) -> Message:
        records, view = await self._named(reply.request, message, revision, (MODERN,))
        if not isinstance(given := message["params"].get("inputResponses"), dict):
            raise MCPError(types.INVALID_PARAMS, "`inputResponses` must be an object.")
        responses = {key: {"result": each} for key, each in requests.read_arguments(given).items()}
        await _respond(records, view.task_id, responses)
        return {}

    async def cancel(self, reply: Reply, message: Message, revision: str) -> Message:
        records, view = await self._named(reply.request, message, revision, (MODERN, TASKS))
        if view.result is None and not view.record.cancelled:
            view.record = await records.change(view.task_id, _mark_cancelled)
            with suppress(Refused):
                await self._gateway.background.cancel(records.agent, view.record.call_id)
        elif revision != MODERN:
            raise MCPError(types.INVALID_PARAMS, f"The task cannot be cancelled: it is {view.status(revision)}.")
        return {} if revision == MODERN else view.summary(revision)

    async def result(self, reply: Reply, message: Message, revision: str) -> Message:
        """Waits for the end, and meanwhile puts the task's questions to the client."""
        records, view = await self._named(reply.request, message, revision, (TASKS,), reads=True)
        task_id, related, sent = view.task_id, {RELATED_TASK: {"taskId": view.task_id}}, set[str]()

        async def check() -> Message | None:
            view = await view_of(self._gateway, records, task_id, revision, run_of(reply.request, message["params"]))
            for key in view.questions.keys() - sent:
                sent.add(key)
                params = view.questions[key]["params"]
                params["_meta"] = (params.get("_meta") or {}) | related
                await reply.notify({"id": f"{_QUESTION}{task_id}:{key}", **view.questions[key]})
            return view.result

        if (result := view.result) is None:
            session, waiter = Session.of(reply.request), Call(records.agent, MCP, "tasks/result")
            reply.may_stream = bool(session and session.capabilities)
            with _waiting(reply, waiter.caller.hang_up):
                also = [view.record.call_id]
                result = await self._gateway.waiting.until(waiter, signal_of(task_id), check, MAX_WAIT_SECONDS, also)
        if result is None:
            raise MCPError(types.INTERNAL_ERROR, "The task is still running, and this request cannot wait. Ask again.")
        return result | {"_meta": result["_meta"] | related}

    async def listed(self, reply: Reply, message: Message, revision: str) -> Message:
        _require(revision, (TASKS,))
        records = TaskRecords(self._gateway, reply.request.state.agent)
        cursor = (message.get("params") or {}).get("cursor")
        if cursor is not None and not (isinstance(cursor, str) and records.owns(cursor)):
            raise MCPError(types.INVALID_PARAMS, "The cursor is not one that this list gave. List again without it.")
        left, tasks = [each for each in await records.newest() if cursor is None or each < cursor], []
        for task_id in left[:PAGE_TASKS]:
            with suppress(MCPError, Refused):  # It has expired, or its tool is no longer granted.
                tasks.append((await view_of(self._gateway, records, task_id, revision)).summary(revision))
                tasks[-1].pop("statusMessage", None)  # The tools of other runs wrote some.
        return {"tasks": tasks} | ({"nextCursor": left[PAGE_TASKS - 1]} if len(left) > PAGE_TASKS else {})

    async def take_response(self, request: Request, response: Message) -> bool:
        """A legacy client's. Whether a task was waiting for it."""
        if not str(response["id"]).startswith(_QUESTION):
            return False
        task_id, _, key = response["id"].removeprefix(_QUESTION).partition(":")
        records = TaskRecords(self._gateway, request.state.agent)
        body = {name: response[name] for name in ("result", "error") if name in response}
        with suppress(Unavailable, Refused):
            return records.owns(task_id) and await _respond(records, task_id, {key: requests.read_arguments(body)})
        return False

    async def _named(
        self, request: Request, message: Message, revision: str, revisions: tuple[str, ...], *, reads: bool = False
    ) -> tuple[TaskRecords, View]:
        _require(revision, revisions)
        params = message.get("params") or {}
        if revision == MODERN and not _declares_extension(params):
            required: Message = {"requiredCapabilities": {"extensions": {EXTENSION: {}}}}
            raise MCPError(types.MISSING_REQUIRED_CLIENT_CAPABILITY, f"This needs the extension {EXTENSION}.", required)
        named = request.headers.get(MCP_NAME_HEADER)
        if revision == MODERN and named is not None and decode_header_value(named) != params.get("taskId"):
            raise MCPError(types.HEADER_MISMATCH, "The Mcp-Name header is not the task's id.")
        records = TaskRecords(self._gateway, request.state.agent)
        reader = run_of(request, params) if reads else None
        return records, await view_of(self._gateway, records, params.get("taskId"), revision, reader)


@contextmanager
def _waiting(reply: Reply, on_hang_up: Callable[[], None]) -> Iterator[None]:
    reply.keep_alive(acknowledge=False)
    reply.connection.watch(on_hang_up)
    try:
        yield
    finally:
        reply.stop_pinging()
        reply.connection.watch(None)


def _require(revision: str, revisions: tuple[str, ...]) -> None:
    if revision not in revisions:
        raise MCPError(types.METHOD_NOT_FOUND, f"Revision {revision} does not have this method.")


def _declares_extension(params: Message) -> bool:
    return EXTENSION in (params["_meta"][types.CLIENT_CAPABILITIES_META_KEY].get("extensions") or ())


def _mark_cancelled(record: Record) -> Record:
    record.cancelled = True
    return record


async def _respond(records: TaskRecords, task_id: str, responses: dict[str, Message]) -> bool:
    """Whether any question was open. A question takes only its first response."""

    def change(record: Record) -> bool:
        awaited = {key: responses[key] for key in responses.keys() & record.questions.keys() - record.responses.keys()}
        record.responses |= awaited
        return bool(awaited)

    return await records.change(task_id, change)
