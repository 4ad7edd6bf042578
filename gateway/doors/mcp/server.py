"""The gateway as a server of the official SDK, which speaks the protocol."""

import asyncio
from contextvars import ContextVar
from importlib.metadata import version
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from gateway.doors.mcp.translate import describe, write_answer
from gateway.identity import Agent
from gateway.service import Gateway

Context = ServerRequestContext[Any, Any]

# The SDK asks for a tool's schema with no word of who is calling.
current_agent: ContextVar[Agent] = ContextVar("agent")


class SdkServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._running: set[asyncio.Task[None]] = set()
        server: Server[Any] = Server("callgate", version=version("callgate"), get_tool_input_schema=self._input_schema)
        server.add_request_handler("tools/list", types.PaginatedRequestParams, self._list)
        server.add_request_handler("tools/call", types.CallToolRequestParams, self._call)
        # With no sessions, any replica can answer any request.
        self.manager = StreamableHTTPSessionManager(server, stateless=True)

    def _input_schema(self, name: str) -> dict[str, Any] | None:
        snapshot = self._gateway.live.snapshot
        tool = snapshot.tools.get(name)
        return tool.published_schema if tool and snapshot.policy.could_call(current_agent.get(), tool) else None

    async def _list(self, context: Context, _: object) -> dict[str, Any]:
        assert context.request
        await self._gateway.live.first_listings()
        tools = [describe(tool) for tool in self._gateway.live.snapshot.tools_for(context.request.state.agent)]
        if context.protocol_version not in MODERN_PROTOCOL_VERSIONS:
            tools = [
                _for_old_revisions(tool, "outputSchema", tool.get("outputSchema", {}).get("type") == "object")
                for tool in tools
            ]
        return {"tools": tools, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}

    async def _call(self, context: Context, _: object) -> dict[str, Any]:
        assert context.request
        call = context.request.state.call
        # The SDK cancels this handler when the caller does. The call itself must still reach its audit record.
        task = asyncio.create_task(self._gateway.call(call))
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            call.abandon()
            raise
        result = {"resultType": "complete", **write_answer(call)}
        if context.protocol_version in MODERN_PROTOCOL_VERSIONS:
            return result
        return _for_old_revisions(result, "structuredContent", isinstance(result.get("structuredContent"), dict))


def _for_old_revisions(message: dict[str, Any], key: str, is_object: bool) -> dict[str, Any]:
    """Before 2026-07-28 a structured result could only be an object. Any other is still there as text."""
    return message if is_object else {name: value for name, value in message.items() if name != key}
