"""One conversation with a server, from its handshake until its channel is lost.

Listings and calls bypass the SDK's models, which drop unknown fields and reject a whole page for one bad tool.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import mcp_types
from mcp.shared import inbound
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY

from callgate_gateway.core.call import Tell
from callgate_gateway.core.tasks import BackgroundTasks, reconnect_delays
from callgate_gateway.core.trace import TRACEPARENT
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp import answers, questions, tasks
from callgate_gateway.upstreams.mcp.callers import Callers, InFlight
from callgate_gateway.upstreams.mcp.channel import LOG_METHOD, Channel, ChannelError, Message, pass_on_log
from callgate_gateway.upstreams.mcp.context import Context
from callgate_gateway.upstreams.mcp.handshake import CLIENT_META, shake_hands
from callgate_gateway.upstreams.mcp.http import HttpChannel
from callgate_gateway.upstreams.mcp.listing import Listing, read_listing
from callgate_gateway.upstreams.mcp.roots import FOLDERS_TOOL, Roots
from callgate_gateway.upstreams.mcp.subscriptions import Subscriptions
from callgate_registry.mcp_import import task_support

LISTEN_AGAIN_SECONDS = 1.0
CLOSE_SECONDS = 1.0

# Some servers list their MCP Apps only to a client that can show them.
_APPS: Message = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}
_ELICITATION_COMPLETE = "notifications/elicitation/complete"
_MAX_SIGN_INS = 32


class Connection:
    def __init__(self, channel: Channel, context: Context, *, probe: bool) -> None:
        self.channel = channel
        self.probe = probe
        self.modern_version: str | None = None
        self.roots = Roots(channel, context)
        self.subscriptions = Subscriptions(self)
        self.on_resources_changed: Callable[[], None] = lambda: None
        self._context = context
        self._callers = Callers()
        self._questions = questions.Questions(channel, self._callers, self.roots, relayed=context.questions)
        self._starting_streams: dict[int, Callable[[Message], None]] = {}  # By request id.
        self._mirrored_arguments: dict[str, dict[tuple[str, ...], str]] = {}
        self._sign_ins: dict[str, Tell] = {}  # Who was sent to each link, by its `elicitationId`.
        self._makes_tasks = False  # A modern server that has the extension, and so may make a task of any call.
        self._needs_task: set[str] = set()  # A legacy server's tools that run in no other way.
        self._tasks: dict[str, tasks.Task] = {}
        self._cancelling = BackgroundTasks()
        channel.on_message = self._hear

    async def open(self, seconds_for_prompts: float) -> Listing:
        capabilities = _APPS | (questions.CAPABILITIES if self._context.questions else {})
        if self._context.roots:
            capabilities["roots"] = {"listChanged": True}
        greeting = await shake_hands(self.channel, probe=self.probe, capabilities=capabilities)
        self.modern_version = greeting.version if greeting.modern else None
        self._makes_tasks = greeting.modern and tasks.EXTENSION in greeting.capabilities.get("extensions", ())
        unread = Listing(instructions=greeting.instructions, capabilities=greeting.capabilities)
        listing = await self.list_again(unread, seconds_for_prompts)
        if self._context.guard_folders and FOLDERS_TOOL in listing.tools and not greeting.modern:
            await self.roots.guard_folders()
        return listing

    async def close(self) -> None:
        self._questions.close()
        await self._cancelling.close(CLOSE_SECONDS)
        await self.subscriptions.close()
        await self.channel.close()

    async def list_again(self, before: Listing, seconds_for_prompts: float) -> Listing:
        mirrors = self.modern_version is not None and isinstance(self.channel, HttpChannel)
        listing = await read_listing(self.fetch, before, seconds_for_prompts, check_headers=mirrors)
        if mirrors:
            tools = listing.tools.items()
            self._mirrored_arguments = {name: inbound.x_mcp_header_map(tool["inputSchema"]) for name, tool in tools}
        if not self.modern_version:
            self._needs_task = {name for name, tool in listing.tools.items() if task_support(tool) == "required"}
        return listing

    async def call(self, method: str, name: str, attempt: Attempt) -> Delivery:
        params, meta, headers = self._compose(method, name, attempt)
        call, answered = InFlight(attempt), True
        if self.roots.wanted and self.channel.stateful and not self.roots.withheld:
            await self._update_roots(call)
        self.roots.may_restart = False
        self._callers.enter(call)
        try:
            result = await self._request(method, params, meta, headers, attempt)
            if "task" in params and "task" in result:
                return await self._follow(result["task"], call)
            if self._makes_tasks and method == "tools/call" and result.get("resultType") == "task":
                return await self._follow(result, call)
        except MCPError as error:
            self._note_sign_ins(error, attempt)
            return answers.from_error(method, error, modern=bool(self.modern_version))
        except BaseException:
            answered = False
            raise
        finally:
            self._callers.leave(call, answered=answered)
        return answers.from_result(method, result, attempt.round_trip if self.modern_version else None)

    async def _follow(self, created: object, call: InFlight) -> Delivery:
        task = tasks.Task(tasks.State.read(created), call, self.channel, self._request_of_task)
        self._tasks[task.id] = task
        try:
            return await task.follow(modern=bool(self.modern_version))
        finally:
            self._tasks.pop(task.id, None)
            if not task.has_ended:
                self._cancelling.spawn(task.cancel())

    def _request_of_task(self, method: str, params: Message, attempt: Attempt) -> Coroutine[Any, Any, Message]:
        if not self.modern_version:
            return self._request(method, params, {}, {}, attempt)
        headers = {inbound.MCP_NAME_HEADER: inbound.encode_header_value(params["taskId"])}
        return self._request(method, params, _declaring_tasks(attempt), headers, attempt)

    def _note_sign_ins(self, error: MCPError, attempt: Attempt) -> None:
        """The server says that one is complete only after this call has ended."""
        links = error.data.get("elicitations") if isinstance(error.data, dict) else None
        for link in links if isinstance(links, list) else ():
            if attempt.tell and isinstance(link, dict) and isinstance(link.get("elicitationId"), str):
                self._sign_ins[link["elicitationId"]] = attempt.tell
                if len(self._sign_ins) > _MAX_SIGN_INS:
                    del self._sign_ins[next(iter(self._sign_ins))]

    async def _update_roots(self, call: InFlight) -> None:
        try:
            await self.roots.update(call)
        except ChannelError as error:  # Whatever became of that exchange, the call itself has not left.
            if error.delivery.fault is Fault.UNREACHABLE or self.channel.problem:
                raise ChannelError(error.problem, Fault.UNREACHABLE) from None

    def _compose(self, method: str, name: str, attempt: Attempt) -> tuple[Message, Message, dict[str, str]]:
        """A call's params, `_meta` and headers."""
        headers: dict[str, str] = {}
        meta: Message = {TRACEPARENT: traceparent} if (traceparent := attempt.headers.get(TRACEPARENT)) else {}
        if method == "completion/complete":
            return attempt.arguments, meta, headers
        params: Message = (
            {"uri": name} if method == "resources/read" else {"name": name, "arguments": attempt.arguments}
        )
        if not self.modern_version:
            if name in self._needs_task and method == "tools/call":
                params["task"] = {}
            return params, meta, headers
        # A modern request speaks for its own caller, though the connection may be shared.
        if method == "tools/call":
            headers = inbound.mcp_param_headers(self._mirrored_arguments.get(name, {}), attempt.arguments)
        headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(name)
        if attempt.log_listener:
            meta[mcp_types.LOG_LEVEL_META_KEY] = attempt.log_listener.level
        if round_trip := attempt.round_trip:
            meta[mcp_types.CLIENT_CAPABILITIES_META_KEY] = round_trip.capabilities
            given = {"inputResponses": round_trip.input_responses, "requestState": round_trip.request_state}
            params |= {key: value for key, value in given.items() if value is not None}
        if self._makes_tasks and method == "tools/call":
            meta |= _declaring_tasks(attempt)
        return params, meta, headers

    async def listen_for_changes(self, capabilities: Message) -> None:
        """Keep open the stream that announces changes to the lists, unless the server turns it down."""
        kinds = ("tools", *(kind for kind in ("prompts", "resources") if kind in capabilities))
        wanted = {f"{kind}ListChanged": True for kind in kinds}
        for delay_seconds in reconnect_delays(LISTEN_AGAIN_SECONDS, 60):
            try:
                if self.modern_version:
                    await self.listen(wanted, lambda _: self.channel.stream_opened())
                elif isinstance(self.channel, HttpChannel):
                    await self.channel.listen()
                else:
                    return  # A legacy child needs no invitation.
            except MCPError:
                return
            except ChannelError:
                pass
            await asyncio.sleep(delay_seconds)

    async def listen(self, wanted: Message, on_start: Callable[[Message], None]) -> None:
        """Hold a modern server's stream open until it ends. `on_start` is given what the server agreed to send."""
        self._starting_streams[request_id := self.channel.new_id()] = on_start
        try:
            await self._request("subscriptions/listen", {"notifications": wanted}, {}, {}, request_id=request_id)
        finally:
            del self._starting_streams[request_id]

    def fetch(self, method: str, params: Message) -> Coroutine[Any, Any, Message]:
        """A request of the gateway's own."""
        meta = {mcp_types.CLIENT_CAPABILITIES_META_KEY: _APPS} if self.modern_version else {}
        return self._request(method, params, meta, {})

    def _request(
        self,
        method: str,
        params: Message,
        meta: Message,
        headers: dict[str, str],
        attempt: Attempt | None = None,
        request_id: int | None = None,
    ) -> Coroutine[Any, Any, Message]:
        if self.modern_version:
            meta = {mcp_types.PROTOCOL_VERSION_META_KEY: self.modern_version, **CLIENT_META, **meta}
            headers[inbound.MCP_PROTOCOL_VERSION_HEADER] = self.modern_version
            headers[inbound.MCP_METHOD_HEADER] = method
        return self.channel.request(method, {**params, "_meta": meta} if meta else params, headers, attempt, request_id)

    def _hear(self, message: Message, attempt: Attempt | None) -> None:
        """Whatever the server says that is neither an answer nor progress."""
        params = message["params"] if isinstance(message.get("params"), dict) else {}
        if task := self._tasks.get(tasks.take_related_id(params) or ""):
            attempt = task.attempt
        match message:
            case {"method": str(method), "id": str(request_id) | int(request_id)}:
                self._questions.take(request_id, method, params, attempt)
            case {"method": "notifications/cancelled", "params": {"requestId": str(request_id) | int(request_id)}}:
                self._questions.withdraw(request_id)
            case {"method": "notifications/tools/list_changed" | "notifications/prompts/list_changed"}:
                self.channel.tools_changed.set()
            case {"method": "notifications/resources/list_changed"}:
                self.on_resources_changed()
            case {"method": "notifications/resources/updated", "params": {"uri": str(uri)}}:
                self.subscriptions.updated(uri)
            case {"method": "notifications/subscriptions/acknowledged"}:
                self._start_stream(params)
            case {"method": method} if method == LOG_METHOD and (listener := self._listener(attempt)):
                pass_on_log(params, listener)
            case {"method": method, "params": {"elicitationId": str(link_id)}} if method == _ELICITATION_COMPLETE:
                listener = self._listener(attempt)
                if tell := self._sign_ins.pop(link_id, listener.tell if listener else None):
                    tell(method, params)

    def _start_stream(self, params: Message) -> None:
        meta, granted = params.get("_meta"), params.get("notifications")
        stream_id = str(meta.get(SUBSCRIPTION_ID_META_KEY)) if isinstance(meta, dict) else ""
        if stream_id.isdecimal() and len(stream_id) < 20 and (on_start := self._starting_streams.get(int(stream_id))):
            on_start(granted if isinstance(granted, dict) else {})
        else:
            self.channel.stream_opened()

    def _listener(self, attempt: Attempt | None) -> Attempt | None:
        """Who may hear a notification. In a shared session, one that names no call may be about another agent."""
        if attempt is None and self._context.questions and self.channel.stateful:
            calls = self._callers.meant(None)
            return calls[-1].attempt if calls and self._callers.is_clear(calls) else None
        return attempt


def _declaring_tasks(attempt: Attempt) -> Message:
    """The gateway follows the task, whatever its caller can do."""
    declared = attempt.round_trip.capabilities if attempt.round_trip else {}
    extensions = declared.get("extensions", {}) | {tasks.EXTENSION: {}}
    return {mcp_types.CLIENT_CAPABILITIES_META_KEY: declared | {"extensions": extensions}}
