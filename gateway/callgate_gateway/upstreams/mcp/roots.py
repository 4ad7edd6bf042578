"""A client's roots, as one session of a legacy server knows them.

Servers ask when they start, before any client has called, and again only when told of a change. So the session's roots
are brought into line with the caller's before each call.
"""

import asyncio
from collections.abc import Hashable
from contextlib import suppress

from mcp.shared.exceptions import MCPError

from callgate_gateway.upstreams.mcp.callers import InFlight
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, Message
from callgate_gateway.upstreams.mcp.context import Context

UPTAKE_SECONDS = 3.0
DEAF_UPTAKE_SECONDS = 0.1  # For a server that ignored the last change.
MAX_FOLDERS = 100
_POLL_SECONDS = 0.02
# The reference filesystem server, and those modelled on it, show with this tool which folders are in force.
FOLDERS_TOOL = "list_allowed_directories"
_OFF_LIMITS = (
    "One of your client's roots was not given to the server: it is no local folder, or holds the gateway's own files. "
    "An operator can give the server folders of its own."
)
_CHANGED = {"jsonrpc": "2.0", "method": "notifications/roots/list_changed"}


class RootsMissed(Exception):
    """The server read its roots only as it started. It has had no call, so another can start with these."""

    def __init__(self, roots: list[Message]) -> None:
        self.roots = roots


class Roots:
    def __init__(self, channel: Channel, context: Context) -> None:
        self.declared = context.roots
        self.wanted = False  # The server has asked for them.
        self.withheld = False  # The server proved to have folders of the operator's.
        self.may_restart = True  # The server holds nothing yet that a restart would lose.
        self._channel = channel
        self._context = context
        self._shows_folders = False
        self._current: list[Message] = []
        self._source: Hashable = None  # The connection that they came from, while it has announced no change.
        self._given = asyncio.Event()
        self._updating = asyncio.Lock()
        self._announced = False  # The server's next request is for `_current`, whoever is calling.
        self._changes = 0  # That clients have announced.
        self._changes_told: int | None = 0  # None if the last announcement was cut short.
        self._last_folders: list[Message] = []  # A filesystem server keeps its folders when it is given no roots.
        self._uptake_seconds = UPTAKE_SECONDS
        self._missed: list[Message] = []

    def start_with(self, roots: list[Message]) -> None:
        self._current, self.may_restart = roots, False

    async def guard_folders(self) -> None:
        """Roots would replace the folders that the server has now. If it cannot say, it is taken to have some."""
        self._shows_folders = True
        if self._current:  # From `start_with`: its predecessor had none, and it would show these.
            return
        self.withheld = True
        with suppress(ChannelError, MCPError, TimeoutError):
            async with asyncio.timeout(UPTAKE_SECONDS * 3):
                shown = await self._folders()
            self.withheld = shown is None or "/" in shown or "\\" in shown

    def client_changed(self) -> None:
        """A server that has asked for roots is told at the next call, when the client can be asked for the new ones."""
        self._source = None
        self._changes += 1
        if self.declared and not self.wanted:
            self._channel.tell(_CHANGED)

    async def update(self, call: InFlight) -> None:
        """Raises RootsMissed, and from then on for every call."""
        changes, roots = self._changes, await self._of(call)
        async with self._updating:
            if not self._missed and (roots != self._current or self._changes_told != changes):
                self._changes_told = None
                await self._announce(roots)
                self._changes_told = changes
                if self.may_restart and not self._given.is_set():
                    self._missed = roots
            if self._missed:
                raise RootsMissed(self._missed)
            self._source = call.attempt.conversation if call.roots is not None and changes == self._changes else None

    async def answer(self, call: InFlight | None) -> list[Message]:
        if call and not self._announced and not self.withheld:
            roots = await self._of(call)
            if not self._channel.stateful:
                return roots  # All agents share this object.
            if not self._announced:
                self._current, self._source = roots, None
        return self._current

    def given(self, roots: list[Message]) -> None:
        if roots is self._current:
            self._given.set()

    async def _of(self, call: InFlight) -> list[Message]:
        attempt = call.attempt
        if call.roots is None and attempt.conversation and attempt.conversation == self._source:
            call.roots = self._current
        if call.roots is None and "roots" in attempt.capabilities:
            match await call.ask("roots/list", {}):
                case {"result": {"roots": list(roots)}}:
                    call.roots = [root for root in roots if isinstance(root, dict) and isinstance(root.get("uri"), str)]
                    if self._shows_folders:
                        call.roots = self._without_gateway(call.roots[:MAX_FOLDERS], attempt.notes)
        return call.roots or []

    def _without_gateway(self, roots: list[Message], notes: list[str]) -> list[Message]:
        safe = [{**root, "uri": uri} for root in roots if (uri := self._context.safe_root(root["uri"]))]
        if len(safe) < len(roots):
            notes.append(_OFF_LIMITS)
        return safe

    async def _announce(self, roots: list[Message]) -> None:
        """Returns when the server is using the new roots, as far as that can be known."""
        self._announced, self._source = True, None
        try:
            with suppress(MCPError, TimeoutError):
                moves = self._shows_folders and roots and roots != self._last_folders
                before = await self._folders() if moves else None
                self._current = roots
                self._given.clear()
                await self._channel.notify(_CHANGED)
                seconds, self._uptake_seconds = self._uptake_seconds, DEAF_UPTAKE_SECONDS
                async with asyncio.timeout(seconds):
                    await self._given.wait()
                self._uptake_seconds = UPTAKE_SECONDS
                # Nothing acknowledges a response, and the next request could overtake the server's work on it.
                async with asyncio.timeout(UPTAKE_SECONDS):
                    await self._channel.request("ping", {}, {})
                    while before is not None and await self._folders() == before:
                        await asyncio.sleep(_POLL_SECONDS)
            self._last_folders = roots or self._last_folders
        finally:
            self._announced = False

    async def _folders(self) -> str | None:
        with suppress(MCPError):
            match await self._channel.request("tools/call", {"name": FOLDERS_TOOL, "arguments": {}}, {}):
                case {"content": list(blocks), **rest} if not rest.get("isError"):
                    return " ".join(str(block.get("text")) for block in blocks if isinstance(block, dict))
        return None
