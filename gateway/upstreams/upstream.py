"""A configured upstream, of whichever kind."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from gateway.config.settings import UpstreamSettings
from gateway.upstreams.delivery import Attempt, Delivery
from gateway.upstreams.http import HttpUpstream
from gateway.upstreams.mcp import HttpTarget, McpUpstream, StdioTarget
from tool_registry.mcp_import import Imported, import_mcp
from tool_registry.routes import HttpRequest, McpRoute
from tool_registry.tool import Tool


class Upstream:
    def __init__(self, name: str, settings: UpstreamSettings, folder: Path, on_listing: Callable[[], None]) -> None:
        self.name = name
        self.settings = settings
        self._http = HttpUpstream(settings.url, settings.headers) if settings.url else None
        self.mcp: McpUpstream | None = None
        if mcp := settings.mcp:
            target = HttpTarget(mcp.url, settings.headers) if mcp.url else StdioTarget(mcp.command, mcp.env, folder)
            self.mcp = McpUpstream(name, target, on_listing=on_listing)
            self.mcp.start()

    @property
    def state(self) -> str:
        """Nothing is known of an HTTP service between calls; its tools' circuits tell its health."""
        return self.mcp.state if self.mcp else "up"

    @property
    def problem(self) -> str | None:
        """Why its tools cannot be imported now."""
        return self.mcp.problem if self.mcp else None

    async def first_contact(self) -> None:
        """Returns when the first attempt to import its tools has ended."""
        if self.mcp:
            await self.mcp.first_contact()

    def imported(self) -> Imported | None:
        return import_mcp(self.name, self.mcp.tools) if self.mcp and self.mcp.tools is not None else None

    def prepare(self, tool: Tool, arguments: dict[str, Any]) -> HttpRequest | None:
        """The request that would be sent. Raises Unsendable, so that a call is refused before anything is reserved."""
        if tool.route is None or isinstance(tool.route, McpRoute) or self._http is None:
            return None
        request = tool.route.build(arguments, encoded_slashes=tool.settings.encoded_slashes)
        self._http.check(request)
        return request

    async def send(self, tool: Tool, attempt: Attempt) -> Delivery:
        if isinstance(tool.route, McpRoute):
            assert self.mcp
            return await self.mcp.send(tool.route.name, attempt)
        assert self._http and attempt.request
        return await self._http.send(attempt.request, attempt)

    async def close(self) -> None:
        for connection in (self._http, self.mcp):
            if connection:
                await connection.close()
