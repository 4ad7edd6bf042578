"""The gateway as a server of the official SDK, which speaks the protocol."""

import asyncio
from collections.abc import Coroutine
from contextvars import ContextVar
from functools import partial
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from msgspec.structs import replace

from callgate_gateway.api.mcp.changes import MAX_STREAMS_PER_AGENT, ListChanges, TooManyStreams
from callgate_gateway.api.mcp.entries import EMPTY_LIST, listing_in
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.notifications import Notifications, notifications_for
from callgate_gateway.api.mcp.round_trips import StateSeal, modern_result, read_round_trip
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.api.mcp.translate import legacy_result, run_ids
from callgate_gateway.api.requests import header, read_run_id
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Refused, Unavailable
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.core.tasks import BackgroundTasks
from callgate_gateway.pipeline.gateway import Gateway

Context = ServerRequestContext[Any, Any]

# The SDK asks for a tool's schema with no word of who is calling.
current_agent: ContextVar[Agent] = ContextVar("agent")


class SdkServer:
    def __init__(self, gateway: Gateway, sessions: Sessions, changes: ListChanges) -> None:
        self._gateway = gateway
        self._sessions = sessions
        self._changes = changes
        self._running = BackgroundTasks()
        server: Server[Any] = Server("callgate", version=version("callgate"), get_tool_input_schema=self._input_schema)
        server.middleware.clear()  # The SDK's tracing, which logs a caller's malformed baggage word for word.
        server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tools/call", types.CallToolRequestParams, self._call)
        server.add_request_handler("subscriptions/listen", types.SubscriptionsListenRequestParams, self._listen)
        server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, self._set_log_level)
        self.info = server.server_info_stamp
        # With no sessions, any replica can answer any request.
        self.manager = StreamableHTTPSessionManager(server, stateless=True)

    def _input_schema(self, name: str) -> dict[str, Any] | None:
        snapshot = self._gateway.snapshots.snapshot
        tool = snapshot.tools.get(name)
        return tool.published_schema if tool and snapshot.offers(current_agent.get(), tool) else None

    async def _list(self, context: Context, _: object) -> dict[str, Any]:
        assert context.request
        request = context.request
        try:
            run_id = read_run_id(header(request, b"x-run-id"), *run_ids(request, context.meta or {}))
            tools = await self._gateway.tools_for(request.state.agent, run_id)
        except Refused as refusal:
            raise MCPError(types.INVALID_PARAMS, refusal.error.message) from None
        except Unavailable:
            raise MCPError(types.INTERNAL_ERROR, "The gateway cannot reach its store. Try again.") from None
        request.state.reply.result_fields = {"tools": await listing_in(context.protocol_version).of(tools)}
        return dict(EMPTY_LIST)

    async def _call(self, context: Context, _: object) -> dict[str, Any]:
        assert context.request
        context.request.state.handled = True  # Otherwise the endpoint records the call, as one that was turned away.
        if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return await self._modern_call(context)
        return await self._legacy_call(context)

    async def _modern_call(self, context: Context) -> dict[str, Any]:
        assert context.request and context.params
        call, meta = context.request.state.call, context.params["_meta"]
        fault = None
        try:
            capabilities = meta[types.CLIENT_CAPABILITIES_META_KEY]
            call.caller.round_trip = read_round_trip(context.params, capabilities, StateSeal(call, self._gateway))
        except Refused as refusal:
            if call.error is None:
                call = replace(call, error=(fault := refusal.error))
        notifications = self._notifications(context, meta.get(types.LOG_LEVEL_META_KEY))
        notifications.follow(call.caller)
        try:
            outcome = await self._relay(notifications, self._gateway.call(call))
        except asyncio.CancelledError:  # The caller closed the response.
            call.caller.leave()
            raise
        # A fault of the client's program, which no model can put right.
        if fault:
            raise MCPError(types.INVALID_PARAMS, f"{fault.message} {fault.next_step}")
        return await modern_result(call, outcome, self._gateway)

    async def _legacy_call(self, context: Context) -> dict[str, Any]:
        assert context.request
        legacy: LegacyCall = context.request.state.legacy
        session = Session.of(context.request)
        notifications = self._notifications(context, self._sessions.log_level(session))

        async def run() -> Outcome:
            # Held past the end of the request: a disconnect is not a cancel, though a cancel may follow it.
            with self._sessions.holding(session, legacy):
                return await legacy.run(self._gateway, session.capabilities if session else {}, notifications)

        return await legacy_result(await self._relay(notifications, run()))

    def _notifications(self, context: Context, log_level: object) -> Notifications:
        assert context.request
        token = (context.meta or {}).get("progress_token")
        return notifications_for(self._gateway, context.request.state.call, token, log_level, partial(_notify, context))

    async def _relay(self, notifications: Notifications, work: Coroutine[Any, Any, Outcome]) -> Outcome:
        # The SDK cancels this handler when the caller goes. The call itself must still reach its audit record.
        try:
            outcome: Outcome = await asyncio.shield(self._running.spawn(work))
            await notifications.flush()
        finally:
            notifications.close()
        return outcome

    async def _set_log_level(self, context: Context, params: types.SetLevelRequestParams) -> dict[str, Any]:
        assert context.request
        self._sessions.set_log_level(Session.of(context.request), params.level)
        return {}

    async def _listen(self, context: Context, params: types.SubscriptionsListenRequestParams) -> dict[str, Any]:
        assert context.request
        tag = {"_meta": {SUBSCRIPTION_ID_META_KEY: context.request_id}}
        honoured = {"toolsListChanged": True} if params.notifications.tools_list_changed else {}

        async def acknowledge() -> None:
            acknowledged = {**tag, "notifications": honoured}
            await _notify(context, {"method": "notifications/subscriptions/acknowledged", "params": acknowledged})

        async def announce() -> None:
            if honoured:
                await _notify(context, {"method": "notifications/tools/list_changed", "params": tag})

        try:
            await self._changes.follow(context.request, acknowledge, announce)
        except TooManyStreams:
            message = f"This agent already has {MAX_STREAMS_PER_AGENT} subscriptions open."
            raise MCPError(types.INTERNAL_ERROR, message) from None
        return {"resultType": "complete", **tag}


async def _notify(context: Context, notification: dict[str, Any]) -> None:
    typed = types.server_notification_adapter.validate_python(notification, by_name=False)
    await context.session.send_notification(typed, related_request_id=context.request_id)
