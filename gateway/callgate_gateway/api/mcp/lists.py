"""What an agent is told that it has: capabilities, instructions, tools, resources and prompts."""

from collections.abc import Mapping
from typing import Any

from starlette.requests import Request

from callgate_gateway.api.mcp.entries import listing_in
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.translate import run_ids
from callgate_gateway.api.requests import header, read_run_id
from callgate_gateway.pipeline.gateway import Gateway

Message = dict[str, Any]

# Lists differ by agent, and a change of policy holds at once.
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}


class Lists:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def introduction(self, request: Request, params: Mapping[str, Any]) -> Message:
        """The agent's own part of the result of `initialize` or `server/discover`."""
        return {"capabilities": {"tools": {"listChanged": True}, "logging": {}}}

    async def tools(self, reply: Reply, message: Message, revision: str) -> Message:
        request = reply.request
        tools = await self._gateway.tools_for(request.state.agent, run_of(request, message.get("params") or {}))
        return {"tools": await listing_in(revision).of(tools)} | (_UNCACHED if revision == MODERN else {})


def run_of(request: Request, params: Mapping[str, Any]) -> str:
    """Raises Refused."""
    return read_run_id(header(request, b"x-run-id"), *run_ids(request, params.get("_meta") or {}))
