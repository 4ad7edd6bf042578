"""Reading one of a server's lists, page by page. One bad entry or cursor does not cost the rest."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import mcp_types
import msgspec
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import find_invalid_x_mcp_header
from pydantic import BaseModel, ValidationError

from callgate_gateway.upstreams.mcp.channel import Message, garbled

MAX_LIST_BYTES = 64 * 1024 * 1024
_ENTRIES_PER_TURN = 250  # Of the event loop.

Fetch = Callable[[str, Message], Awaitable[Message]]


@dataclass(frozen=True)
class Kind:
    noun: str
    method: str
    member: str  # Of a page.
    key: str  # Of an entry.
    model: type[BaseModel]
    dispensable: tuple[str, ...]
    max_entries: int = 10_000
    max_pages: int = 1000


_DECORATION = ("title", "icons", "annotations", "_meta")
_OF_RESOURCE = (*_DECORATION, "description", "mimeType", "size")
# Without its annotations a tool is a destructive write, which is the most careful reading.
TOOLS = Kind("tool", "tools/list", "tools", "name", mcp_types.Tool, (*_DECORATION, "outputSchema", "execution"))
PROMPTS = Kind("prompt", "prompts/list", "prompts", "name", mcp_types.Prompt, _DECORATION)
RESOURCES = Kind("resource", "resources/list", "resources", "uri", mcp_types.Resource, _OF_RESOURCE, 100_000, 10_000)
TEMPLATES = Kind(
    "resource template",
    "resources/templates/list",
    "resourceTemplates",
    "uriTemplate",
    mcp_types.ResourceTemplate,
    _OF_RESOURCE,
)


class ListReader:
    """What it has read stays here if `read` fails or is cancelled."""

    def __init__(self, kind: Kind, *, check_headers: bool = False) -> None:
        self.kind = kind
        self.entries: dict[str, Message] = {}
        self.problems: list[str] = []
        self.failed = False
        self._check_headers = check_headers

    async def read(self, fetch: Fetch) -> None:
        kind = self.kind
        cursors: list[str | int] = []
        room, room_bytes = kind.max_entries, MAX_LIST_BYTES
        while len(cursors) < kind.max_pages and room >= 0 and room_bytes >= 0:
            # An empty cursor is a cursor, but some servers write it for "no more".
            maybe_over, known = cursors[-1:] == [""], len(self.entries)
            try:
                page = await fetch(kind.method, {"cursor": cursors[-1]} if cursors else {})
            except MCPError:
                if maybe_over:
                    return
                raise
            entries, cursor = page.get(kind.member) or [], page.get("nextCursor")
            if not isinstance(entries, list):
                raise garbled(f"its `{kind.member}` is not a list")
            if not isinstance(cursor, str | int | None):
                raise garbled("its `nextCursor` is not a string")
            await self._add_all(entries[:room])
            room, room_bytes = room - len(entries), room_bytes - len(msgspec.json.encode(entries))
            if (cursor is None and room >= 0) or (maybe_over and len(self.entries) == known):
                return
            if cursor != "" and cursor in cursors:
                self.problems.append(f"The {kind.noun} list repeats a cursor, so it may be incomplete.")
                return
            cursors.append(cursor if cursor is not None else "")
        limits = f"{kind.max_entries} {kind.noun}s, {kind.max_pages} pages or {MAX_LIST_BYTES >> 20} MB"
        self.problems.append(f"The {kind.noun} list was cut off at the limit of {limits}.")

    async def _add_all(self, entries: list[Any]) -> None:
        for count, entry in enumerate(entries, 1):
            self._add(entry)
            if count % _ENTRIES_PER_TURN == 0:
                await asyncio.sleep(0)
        self.problems = list(dict.fromkeys(self.problems))

    def _add(self, entry: Any) -> None:
        kind = self.kind
        name = entry.get(kind.key) if isinstance(entry, dict) else None
        subject = f"The {kind.noun} {name[:128]!r}" if isinstance(name, str) else f"A {kind.noun} with no {kind.key}"
        if kind is TOOLS and isinstance(entry, dict):
            _complete_schema(entry)
        elif isinstance(entry, dict):  # A tool's nulls are part of its pin.
            entry = {key: value for key, value in entry.items() if value is not None}
        malformed = self._malformed_fields(entry)
        fault = None
        if essential := [key for key in malformed if key not in kind.dispensable]:
            fault = f"its `{essential[0]}` is missing or malformed" if essential[0] else "it is not an object"
        elif self._check_headers and find_invalid_x_mcp_header(entry["inputSchema"]):
            fault = "its `x-mcp-header` is not valid"
        else:
            for key in malformed:
                del entry[key]
                self.problems.append(f"{subject} is listed without its malformed `{key}`.")
        if fault is None and self.entries.setdefault(entry[kind.key], entry) != entry:
            fault = f"an earlier {kind.noun} has the same {kind.key}"
        if fault:
            self.problems.append(f"{subject} was set aside: {fault}.")

    def _malformed_fields(self, entry: Any) -> list[str]:
        try:
            self.kind.model.model_validate(entry, strict=True, by_name=False)
        except ValidationError as error:
            return list(dict.fromkeys(str(each["loc"][0]) if each["loc"] else "" for each in error.errors()))
        return []


def _complete_schema(tool: Message) -> None:
    """Arguments are always an object, whether or not the schema says so."""
    if "input_schema" in tool:  # As the Python SDK's models are written out when their aliases are forgotten.
        tool.setdefault("inputSchema", tool["input_schema"])
    schema = {} if tool.get("inputSchema") is None else tool["inputSchema"]
    if not isinstance(schema, dict):
        return
    nulls = [key for key in ("type", "properties", "required") if schema.get(key, ...) is None]
    if "type" not in schema or nulls:
        tool["inputSchema"] = {"type": "object", **{key: value for key, value in schema.items() if key not in nulls}}
