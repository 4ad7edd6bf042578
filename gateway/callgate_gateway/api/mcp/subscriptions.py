"""The ways of asking to hear of changes: `subscriptions/listen`, and a legacy client's GET stream."""

from typing import Any

from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from starlette.requests import Request

from callgate_gateway.api.mcp.changes import Changes
from callgate_gateway.api.mcp.lists import run_of
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.sessions import Session
from callgate_gateway.pipeline.gateway import Gateway

Message = dict[str, Any]


class Subscriptions:
    """Its methods raise MCPError, Refused or Unavailable, and only before their streams begin."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._changes = Changes(gateway)

    def close(self) -> None:
        self._changes.close()

    async def listen(self, reply: Reply, message: Message, _: str) -> Message:
        request, params = reply.request, message["params"]
        wanted, tag = params["notifications"], {"_meta": {SUBSCRIPTION_ID_META_KEY: message["id"]}}
        kinds = [kind for kind in await self._kinds(request) if wanted.get(f"{kind}ListChanged")]
        honoured: Message = {f"{kind}ListChanged": True for kind in kinds}
        with self._changes.listener_for(request, run_of(request, params), None) as listener:
            await self._changes.follow_lists(listener, kinds)
            acknowledged = tag | {"notifications": honoured}
            await reply.notify({"method": "notifications/subscriptions/acknowledged", "params": acknowledged})
            await listener.stream_to(reply, tag)
        return tag

    async def stream(self, reply: Reply) -> None:
        request = reply.request
        with self._changes.listener_for(request, run_of(request, {}), Session.of(request)) as listener:
            await self._changes.follow_lists(listener, await self._kinds(request))
            await reply.ping()
            await listener.stream_to(reply, {})
        await reply.end_stream()

    def end_session(self, session: Session) -> None:
        if listener := self._changes.of_session(session):
            self._changes.end(listener)

    async def _kinds(self, request: Request) -> list[str]:
        return ["tools"]
