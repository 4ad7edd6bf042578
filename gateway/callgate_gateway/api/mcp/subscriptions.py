"""The ways of asking to hear of changes: `subscriptions/listen`, or a legacy client's GET and `resources/subscribe`."""

from functools import partial
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY
from mcp_types import INVALID_PARAMS, INVALID_REQUEST
from starlette.requests import Request

from callgate_gateway.api.mcp.changes import Changes
from callgate_gateway.api.mcp.listeners import Listener
from callgate_gateway.api.mcp.lists import run_of
from callgate_gateway.api.mcp.offerings import call_of, offering_error
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.sessions import Session
from callgate_gateway.core.outcome import Outcome
from callgate_gateway.pipeline.gateway import Gateway
from callgate_registry.offering import SUBSCRIBE

Message = dict[str, Any]

MAX_RESOURCES_PER_AGENT = 1000


class Subscriptions:
    """Its methods raise MCPError, Refused or Unavailable, and only before their streams begin."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._changes = Changes(gateway)

    def close(self) -> None:
        self._changes.close()

    async def listen(self, reply: Reply, message: Message, _: str) -> Message:
        """The acknowledgement names what the client will hear of, so a resource that is refused is only left out."""
        request, params = reply.request, message["params"]
        wanted, tag = params["notifications"], {"_meta": {SUBSCRIPTION_ID_META_KEY: message["id"]}}
        kinds = [kind for kind in await self._kinds(request) if wanted.get(f"{kind}ListChanged")]
        uris = dict.fromkeys(wanted.get("resourceSubscriptions") or ())
        with self._changes.listener_for(request, run_of(request, params), None) as listener:
            self._require_room(listener, len(uris))
            await self._changes.follow_lists(listener, kinds)
            for uri in uris:
                if not listener.has_ended:
                    await self._subscribe(listener, request, params | {"uri": uri})
            honoured: Message = {f"{kind}ListChanged": True for kind in kinds}
            if listener.subscriptions:
                honoured["resourceSubscriptions"] = list(listener.subscriptions)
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

    async def subscribe(self, reply: Reply, message: Message, revision: str) -> Message:
        request, params = reply.request, message["params"]
        if (session := Session.of(request)) is None:
            raise MCPError(INVALID_REQUEST, "A subscription needs the Mcp-Session-Id that `initialize` gave.")
        with self._changes.listener_for(request, run_of(request, params), session) as listener:
            self._require_room(listener, params["uri"] not in listener.subscriptions)
            if (outcome := await self._subscribe(listener, request, params)).error:
                raise offering_error(SUBSCRIBE, params, outcome, revision)
        return {}

    async def unsubscribe(self, reply: Reply, message: Message, _: str) -> Message:
        if listener := self._changes.of_session(Session.of(reply.request)):
            listener.unsubscribe(message["params"]["uri"])
        return {}

    def end_session(self, session: Session) -> None:
        if listener := self._changes.of_session(session):
            self._changes.end(listener)

    async def _subscribe(self, listener: Listener, request: Request, params: Message) -> Outcome:
        uri, call = params["uri"], call_of(request, SUBSCRIBE, params)
        outcome, stop = await self._gateway.offers.subscribe(call, partial(listener.resource_updated, uri))
        if stop:
            listener.subscribed(uri, stop)
            try:
                self._require_room(listener, 0)  # Others may have taken it meanwhile.
            except MCPError:
                listener.unsubscribe(uri)
                raise
        return outcome

    def _require_room(self, listener: Listener, more: int) -> None:
        if self._changes.count_subscriptions(listener.agent) + more > MAX_RESOURCES_PER_AGENT:
            words = f"An agent may subscribe to {MAX_RESOURCES_PER_AGENT} resources at once. Unsubscribe from some."
            raise MCPError(INVALID_PARAMS, words)

    async def _kinds(self, request: Request) -> list[str]:
        """The lists that the agent has."""
        capabilities = await self._gateway.offers.capabilities(request.state.agent)
        return ["tools", *(kind for kind in ("resources", "prompts") if kind in capabilities)]
