"""A configured upstream, of whichever kind."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl

from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.call import Agent
from callgate_gateway.core.errors import Error, Refused, unavailable
from callgate_gateway.core.result import McpReply
from callgate_gateway.upstreams.credentials import Credentials
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.http import HttpUpstream
from callgate_gateway.upstreams.mcp.listing import Resources
from callgate_gateway.upstreams.mcp.subscriptions import NotSubscribed
from callgate_gateway.upstreams.mcp.upstream import McpUpstream
from callgate_gateway.upstreams.pins import INSTRUCTIONS, PROMPT, TEMPLATE
from callgate_registry.mcp_import import Imported, McpTool, import_mcp
from callgate_registry.offering import COMPLETE, GET_PROMPT, READ, SUBSCRIBE, Offering
from callgate_registry.routes import CANNOT_BE_SET, HttpRequest, HttpRoute, McpRoute, Unsendable
from callgate_registry.sending import build_request
from callgate_registry.tool import Tool

if TYPE_CHECKING:
    from callgate_gateway.upstreams.documents import DocumentLoader


def routes_unknown(upstream: str) -> Error:
    return unavailable(f"the OpenAPI document that lists the routes of {upstream} has not been fetched yet")


@dataclass(eq=False)
class Subscriber:
    on_update: Callable[[str, str], None]  # Takes the upstream's name and the URI.
    held: AsyncExitStack = field(default_factory=AsyncExitStack)
    upstream: "Upstream | None" = None
    has_left: bool = False

    def hear(self, upstream: str, uri: str) -> None:
        if not self.has_left:
            self.on_update(upstream, uri)


# Set round a call that subscribes. What that opens outlives the call, so it belongs to no attempt.
SUBSCRIBER: ContextVar[Subscriber] = ContextVar("subscriber")
ERROR_CODE = "code"  # In the reply of a read, prompt or completion that failed: the server's JSON-RPC code.


@lru_cache(maxsize=4096)
def _parsed(template: str) -> UriTemplate | None:
    try:
        return UriTemplate.parse(template)
    except InvalidUriTemplate:
        return None


def expands_to(template: str, uri: str) -> bool:
    return (parsed := _parsed(template)) is not None and parsed.match(uri) is not None


def has_template_for(listing: Resources, uri: str) -> bool:
    return any(expands_to(template, uri) for template in listing.templates)


class Upstream:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        mcp: McpUpstream | None,
        folder: Path,
        listed: Callable[[], None],
        resources_listed: Callable[[], None] = lambda: None,
        credentials: Credentials | None = None,
    ) -> None:
        self._watching = ExitStack()
        if mcp:
            self._watching.enter_context(mcp.watch_resources(lambda _: resources_listed()))
        self.name = name
        self.settings = settings
        self._http = (
            HttpUpstream(settings.url, settings.headers, settings.network(name, folder)) if settings.url else None
        )
        self.mcp = mcp
        self.credentials = credentials
        self.document: DocumentLoader | None = None
        if self._http and settings.openapi:
            from callgate_gateway.upstreams import documents  # Slow to import, and most deployments have none.

            self.document = documents.DocumentLoader(name, settings, self._http.headers, folder, listed, credentials)
        self._lister = self.mcp or self.document
        self.fixed_query = self._http.fixed_query if self._http else []

    @property
    def state(self) -> str:
        """Nothing is known of an HTTP service between calls; its tools' circuits tell its health."""
        return self._lister.state if self._lister else "up"

    @property
    def problem(self) -> str | None:
        """Why its tools cannot be imported now, it cannot be reached, or it has no token."""
        parts = self._lister, self._http, self.credentials.oauth if self.credentials else None
        return next((part.problem for part in parts if part and part.problem), None)

    @property
    def document_error(self) -> str | None:
        """Why its OpenAPI file cannot be used."""
        return self.document.problem if self.document and self.document.is_file else None

    @property
    def listing_problems(self) -> list[str]:
        if self.document and self.document.imported:
            return self.document.imported.warnings
        return self.mcp.listing_problems if self.mcp else []

    @property
    def has_listed(self) -> bool:
        return self.mcp is not None and self.mcp.tools is not None

    @property
    def resources(self) -> Resources:
        assert self.mcp
        return self.mcp.resources

    async def resources_of(self, agent: Agent, run_id: str) -> Resources:
        """With those that exist only in the caller's own session."""
        assert self.mcp
        try:
            identity = self.credentials.identify(agent) if self.credentials else None
        except Refused:
            return self.resources
        return await self.mcp.list_resources(agent.name, run_id, identity)

    def has(self, uri: str) -> bool:
        return uri in self.resources.resources or has_template_for(self.resources, uri)

    def may_serve(self, capability: str) -> bool:
        return self.mcp is not None and (not self.has_listed or capability in self.mcp.capabilities)

    def steering(self) -> dict[str, list[dict[str, Any]]]:
        """What else but tools a model reads as instructions, by the kind of pin."""
        assert self.mcp
        text = self.mcp.instructions
        return {
            PROMPT: self.mcp.prompts,
            TEMPLATE: list(self.resources.templates.values()),
            INSTRUCTIONS: [{"name": INSTRUCTIONS, "text": text}] if text else [],
        }

    async def file_read(self) -> None:
        """Returns when its OpenAPI file, if it has one, is imported or found faulty."""
        if self.document and self.document.is_file:
            await self.document.contacted.wait()

    async def first_contact(self) -> None:
        """Returns when the first attempt to import its tools has ended."""
        if self._lister:
            await self._lister.contacted.wait()

    def imported(self) -> Imported | None:
        if self.document:
            return self.document.imported
        return import_mcp(self.name, self.mcp.tools) if self.mcp and self.mcp.tools is not None else None

    def prepare(self, tool: Tool, arguments: dict[str, Any]) -> HttpRequest | None:
        """The request that would be sent. Raises Unsendable, so that a call is refused before anything is reserved."""
        if tool.route is None or isinstance(tool.route, McpRoute) or self._http is None:
            return None
        if tool.route.template.names and tool.siblings is None:
            raise Refused(routes_unknown(self.name))
        request = build_request(tool, tool.route, arguments)
        if self.fixed_query or tool.route.fixed_query:
            self._refuse_fixed(tool, tool.route, request, arguments)
        return request

    def _refuse_fixed(self, tool: Tool, route: HttpRoute, request: HttpRequest, arguments: dict[str, Any]) -> None:
        """No argument may compete with a parameter that the operator fixed."""
        fixed = {name.casefold() for name, _ in self.fixed_query}
        for name, _ in parse_qsl(request.query, keep_blank_values=True) if fixed else ():
            if name.casefold() in fixed:
                raise Unsendable(name, CANNOT_BE_SET)
        # Many frameworks merge the body into the query. A field that the schema declares is meant to be there.
        fixed |= {name.casefold() for name, _ in route.fixed_query}
        for name in arguments if request.body else ():
            if name.casefold() in fixed and name not in tool.schema.properties:
                raise Unsendable(name, CANNOT_BE_SET)

    def sender_for(self, tool: Tool) -> Callable[[Attempt], Awaitable[Delivery]]:
        if isinstance(tool, Offering):
            return partial(self._ask, tool)
        if isinstance(tool.route, McpRoute):
            assert self.mcp and isinstance(tool, McpTool)
            return partial(self.mcp.send, tool.route.name, pinned=tool.pinned)
        assert self._http
        return self._http.send

    async def _ask(self, offering: Offering, attempt: Attempt) -> Delivery:
        assert self.mcp
        if offering.method == SUBSCRIBE:
            return await self._subscribe(attempt)
        if offering.method == COMPLETE and not self.may_serve("completions"):
            return Delivery(McpReply({"completion": {"values": []}}))  # Another upstream may be why the client asks.
        name = attempt.arguments["uri"] if offering.method == READ else offering.own_name
        pinned = offering.pinned if offering.method == GET_PROMPT else None
        delivery = await self.mcp.send(name, attempt, pinned, method=offering.method)
        if delivery.code is not None and isinstance(delivery.reply, McpReply):
            delivery.reply.result[ERROR_CODE] = delivery.code
        return delivery

    async def _subscribe(self, attempt: Attempt) -> Delivery:
        assert self.mcp
        subscriber, uri = SUBSCRIBER.get(), attempt.arguments["uri"]
        opening = self.mcp.subscribe(
            uri, attempt.agent, attempt.run_id, partial(subscriber.hear, self.name), attempt.identity
        )
        attempt.sent, subscriber.upstream = True, self
        try:
            await subscriber.held.enter_async_context(opening)
        except NotSubscribed as refusal:
            reply = McpReply({"content": [{"type": "text", "text": str(refusal)}], "isError": True})
            return Delivery(reply, Fault.TOOL_ERROR, rejected=True)
        return Delivery(McpReply({}))

    async def close(self) -> None:
        self._watching.close()
        for connection in (self._lister, self._http):
            if connection:
                await connection.close()
