"""Lists of tools as JSON. An entry is written once, and writing thousands holds up no call."""

import asyncio
import logging
import zlib
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import msgspec

from callgate_gateway.core.pacing import paced
from callgate_registry.tool import Tool

log = logging.getLogger(__name__)

_LARGE_BYTES = 16 * 1024  # A schema of this size can take milliseconds to export, and pacing cannot split that.


class Listing:
    def __init__(self, describe: Callable[[Tool], dict[str, Any]]) -> None:
        self._describe = describe
        self._entries: WeakKeyDictionary[Tool, bytes | None] = WeakKeyDictionary()

    async def of(self, tools: Iterable[Tool]) -> msgspec.Raw:
        written = bytearray()
        async for tool in paced(tools):
            if entry := await self._entry(tool):
                written += (b"," if written else b"[") + zlib.decompress(entry)
        written += b"]" if written else b"[]"
        return msgspec.Raw(written)

    async def _entry(self, tool: Tool) -> bytes | None:
        """Compressed, since one is kept for each format."""
        if tool not in self._entries:
            try:
                is_large = len(msgspec.json.encode((tool.schema.document, dict(tool.mcp_fields)))) > _LARGE_BYTES
                entry = await asyncio.to_thread(self._describe, tool) if is_large else self._describe(tool)
                self._entries[tool] = zlib.compress(msgspec.json.encode(entry), 1)
            except Exception:  # Its definition is an upstream's, and must not cost the list.
                log.exception("%s is left out of a list of tools, since it cannot be described", tool.name)
                self._entries[tool] = None
        return self._entries[tool]
