"""What an agent is told that it has: capabilities, instructions, tools, resources and prompts."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_PARAMS
from starlette.requests import Request

from callgate_gateway.api.mcp.entries import listing_in
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.revisions import TASKS, revision_for_structure
from callgate_gateway.api.mcp.round_trips import MODERN
from callgate_gateway.api.mcp.translate import run_ids
from callgate_gateway.api.requests import header, read_run_id
from callgate_gateway.core.errors import Refused, Unavailable
from callgate_gateway.core.pacing import paced
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.upstreams.mcp.tasks import EXTENSION

Message = dict[str, Any]

UNCACHED: Message = {"ttlMs": 0, "cacheScope": "private"}  # Agents see different things, and policy may change.
PAGE_BYTES = 1 << 20  # Large, since some clients read only the first page.

_CAPABILITIES: Message = {
    "tools": {"listChanged": True},
    "logging": {},
    "resources": {"listChanged": True, "subscribe": True},
    "prompts": {"listChanged": True},
    "completions": {},
}
_TASKS: Message = {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}
_APPS = "io.modelcontextprotocol/ui"


class Lists:
    """Its lists raise MCPError, Refused or Unavailable."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def introduction(self, request: Request, params: Mapping[str, Any], revision: str) -> Message:
        """The agent's own part of the result of `initialize` or `server/discover`."""
        agent, offers = request.state.agent, self._gateway.offers
        names = {"tools", "logging", *await offers.capabilities(agent)}
        capabilities = {name: value for name, value in _CAPABILITIES.items() if name in names}
        if "resources" in names:  # An app is a resource that a tool names.
            capabilities["extensions"] = {_APPS: {}}
        if revision == MODERN:
            capabilities.setdefault("extensions", {})[EXTENSION] = {}
        elif revision == TASKS:
            capabilities["tasks"] = _TASKS
        introduction: Message = {"capabilities": capabilities}
        with suppress(Refused, Unavailable):  # Its next request will say what is wrong.
            if instructions := await offers.instructions(agent, run_of(request, params)):
                introduction["instructions"] = instructions
        return introduction

    async def tools(self, reply: Reply, message: Message, revision: str) -> Message:
        request = reply.request
        tools = await self._gateway.tools_for(request.state.agent, run_of(request, message.get("params") or {}))
        listing = listing_in(revision_for_structure(request))
        published = self._gateway.snapshots.snapshot.published(request.state.agent, tools)
        return {"tools": await listing.of(published)} | (UNCACHED if revision == MODERN else {})

    async def offered(self, reply: Reply, message: Message, revision: str) -> Message:
        request, params = reply.request, message.get("params") or {}
        offered = await self._gateway.offers.listed(request.state.agent, run_of(request, params))
        field, entries, key = {
            "resources/list": ("resources", offered.resources, "uri"),
            "resources/templates/list": ("resourceTemplates", offered.templates, "uriTemplate"),
            "prompts/list": ("prompts", offered.prompts, "name"),
        }[message["method"]]
        page, cursor = await _page(entries, key, params.get("cursor"))
        return {field: page} | ({"nextCursor": cursor} if cursor else {}) | (UNCACHED if revision == MODERN else {})


def run_of(request: Request, params: Mapping[str, Any]) -> str:
    """Raises Refused."""
    return read_run_id(header(request, b"x-run-id"), *run_ids(request, params.get("_meta") or {}))


async def _page(entries: Sequence[Message], key: str, cursor: str | None) -> tuple[list[msgspec.Raw], str | None]:
    """A cursor has the next entry's place and its key, so that a change earlier in the list skips nothing."""
    page: list[msgspec.Raw] = []
    room = PAGE_BYTES
    async for place in paced(range(_start(entries, key, cursor) if cursor else 0, len(entries))):
        entry = msgspec.json.encode(entries[place])
        if (room := room - len(entry) - 1) < 0 and page:
            return page, f"{place} {entries[place][key]}"
        page.append(msgspec.Raw(entry))
    return page, None


def _start(entries: Sequence[Message], key: str, cursor: str) -> int:
    digits, _, wanted = cursor.partition(" ")
    if not (wanted and digits.isdecimal() and len(digits) < 10):
        raise MCPError(INVALID_PARAMS, "The cursor is not one that this list gave. List again without it.")
    if (place := int(digits)) < len(entries) and entries[place][key] == wanted:
        return place
    return next((found for found, entry in enumerate(entries) if entry[key] == wanted), place)
