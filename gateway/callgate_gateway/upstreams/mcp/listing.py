"""Reading a server's tools, page by page. One bad tool or cursor does not cost the rest."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256

import msgspec
from mcp.shared.inbound import find_invalid_x_mcp_header
from mcp_types import Tool
from pydantic import ValidationError

from callgate_gateway.upstreams.mcp.channel import Message, garbled
from callgate_registry.mcp_import import definition_digest

MAX_PAGES = 1000
MAX_TOOLS = 10_000

# Without its annotations a tool is a destructive write, which is the most careful reading.
_DISPENSABLE = ("title", "icons", "annotations", "outputSchema", "execution", "_meta")


@dataclass
class Listing:
    tools: dict[str, Message] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    _digests: dict[str, bytes] = field(default_factory=dict)

    @cached_property
    def checksum(self) -> bytes:
        """Listings are compared as JSON, in which `true` is not `1`."""
        return sha256(msgspec.json.encode((self.tools, self.problems))).digest()

    def digest(self, name: str) -> bytes | None:
        if name not in self._digests and name in self.tools:
            self._digests[name] = definition_digest(self.tools[name])
        return self._digests.get(name)


def merge(listings: Sequence[Listing]) -> Listing:
    """Where two have a tool of one name, the later wins."""
    if len(listings) == 1:
        return listings[0]
    tools = {name: tool for listing in listings for name, tool in listing.tools.items()}
    return Listing(tools, list(dict.fromkeys(problem for listing in listings for problem in listing.problems)))


async def read_listing(fetch_page: Callable[[Message], Awaitable[Message]], *, check_headers: bool) -> Listing:
    listing = Listing()
    cursors: list[str] = []
    room = MAX_TOOLS
    while len(cursors) < MAX_PAGES and room >= 0:
        page = await fetch_page({"cursor": cursors[-1]} if cursors else {})
        tools, cursor = page.get("tools"), page.get("nextCursor")
        if not isinstance(tools, list) or not isinstance(cursor, str | None):
            raise garbled()
        for tool in tools[:room]:
            _add(listing, tool, check_headers)
        room -= len(tools)
        if not cursor and room >= 0:
            return listing
        if cursor in cursors:
            listing.problems.append("The tool list repeats a cursor, so it may be incomplete.")
            return listing
        cursors.append(cursor or "")
    listing.problems.append(f"The tool list was cut off at the limit of {MAX_TOOLS} tools or {MAX_PAGES} pages.")
    return listing


def _add(listing: Listing, tool: Message, check_headers: bool) -> None:
    malformed = _malformed_fields(tool)
    fault = None
    if essential := [key for key in malformed if key not in _DISPENSABLE]:
        fault = f"its `{essential[0]}` is missing or malformed" if essential[0] else "it is not an object"
    elif check_headers and find_invalid_x_mcp_header(tool["inputSchema"]):
        fault = "its `x-mcp-header` is not valid"
    else:
        for key in malformed:
            del tool[key]
            listing.problems.append(f"The tool {tool['name'][:128]!r} is listed without its malformed `{key}`.")
    if fault is None and listing.tools.setdefault(tool["name"], tool) != tool:
        fault = "an earlier tool has the same name"
    if fault:
        name = tool.get("name") if isinstance(tool, dict) else None
        subject = f"The tool {name[:128]!r}" if isinstance(name, str) else "A tool with no name"
        listing.problems.append(f"{subject} was set aside: {fault}.")


def _malformed_fields(tool: Message) -> list[str]:
    try:
        Tool.model_validate(tool, strict=True, by_name=False)
    except ValidationError as error:
        return list(dict.fromkeys(str(each["loc"][0]) if each["loc"] else "" for each in error.errors()))
    return []
