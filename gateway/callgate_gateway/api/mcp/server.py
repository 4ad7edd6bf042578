"""The official SDK's server, as the judge of what is valid MCP.

It answers the handshake, pings and every protocol error. Any other request it only accepts, and the gateway answers:
the SDK would drop the fields that it does not know, and cancel a call that must still be recorded.
"""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any, NoReturn

import mcp_types as types
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.exceptions import MCPError
from starlette.requests import Request
from starlette.types import Message, Send

from callgate_gateway.api.mcp.lists import Lists
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.sessions import Session, Sessions
from callgate_gateway.core.call import Agent
from callgate_gateway.pipeline.gateway import Gateway

Context = ServerRequestContext[Any, Any]

# The SDK asks for a tool's schema with no word of who is calling.
_current_agent: ContextVar[Agent] = ContextVar("agent")


class SdkServer:
    def __init__(self, gateway: Gateway, sessions: Sessions, lists: Lists, methods: Iterable[str]) -> None:
        self._gateway = gateway
        self._sessions = sessions
        self._lists = lists
        server: Server[Any] = Server("callgate", version=version("callgate"), get_tool_input_schema=self._input_schema)
        # In place of the SDK's tracing, which logs a caller's malformed baggage word for word.
        server.middleware[:] = [self._introduce]
        for method in methods:  # The SDK holds each to its revision's own schema, whatever type is named here.
            server.add_request_handler(method, types.RequestParams, _accept)
        server.add_request_handler("logging/setLevel", types.SetLevelRequestParams, self._set_log_level)
        self.info = server.server_info_stamp
        # With no sessions, any replica can answer any request.
        self.manager = StreamableHTTPSessionManager(server, stateless=True)

    async def accepts(self, request: Request, body: bytes, send: Send) -> bool:
        """Whether the request is valid, and left for the gateway to answer. If not, it has been answered."""
        unread = [body]
        response: list[Message] = []

        async def receive() -> Message:
            return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.Future()

        async def keep(message: Message) -> None:
            response.append(message)

        _current_agent.set(request.state.agent)
        request.state.accepted = False
        await self.manager.handle_request(request.scope, receive, keep)
        if request.state.accepted:
            return True
        for message in response:
            await send(message)
        return False

    def _input_schema(self, name: str) -> dict[str, Any] | None:
        snapshot = self._gateway.snapshots.snapshot
        tool = snapshot.tools.get(name)
        return tool.published_schema if tool and snapshot.offers(_current_agent.get(), tool) else None

    async def _introduce(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        """Each agent is told of its own capabilities and instructions."""
        result = await call_next(ctx)
        if ctx.method not in ("initialize", "server/discover") or not isinstance(result, dict):
            return result
        assert ctx.request
        revision = result.get("protocolVersion", MODERN)
        return result | await self._lists.introduction(ctx.request, ctx.params or {}, revision)

    async def _set_log_level(self, context: Context, params: types.SetLevelRequestParams) -> dict[str, Any]:
        assert context.request
        self._sessions.set_log_level(Session.of(context.request), params.level)
        return {}


async def _accept(context: Context, _: object) -> NoReturn:
    assert context.request
    context.request.state.accepted = True
    raise MCPError(types.INTERNAL_ERROR, "This answer is never sent.")
