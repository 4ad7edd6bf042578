"""One MCP upstream, and the task that keeps it connected."""

import asyncio
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal, NoReturn

import msgspec
from mcp.shared.exceptions import MCPError

from gateway.upstreams.delivery import Attempt, Delivery, Fault
from gateway.upstreams.mcp.channel import Channel, ChannelError, SessionForgotten, log
from gateway.upstreams.mcp.connection import Connection
from gateway.upstreams.mcp.http import HttpChannel, HttpTarget
from gateway.upstreams.mcp.listing import Listing
from gateway.upstreams.mcp.stdio import StdioChannel, StdioTarget
from gateway.upstreams.pool import Pool

HANDSHAKE_SECONDS = 30.0
LISTING_SECONDS = 30.0
RELIST_SECONDS = 60.0
# However many calls or notifications ask for them, handshakes are this far apart, and so are listings.
MIN_PAUSE_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 15.0


class McpUpstream:
    def __init__(self, name: str, target: StdioTarget | HttpTarget, *, on_listing: Callable[[], None]) -> None:
        self.name = name
        self.state: Literal["connecting", "up", "down"] = "connecting"  # Down stays down until an attempt succeeds.
        self.problem: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.listing_problems: list[str] = []
        self._target = target
        self._on_listing = on_listing
        self._pool: Pool | None = None  # Outlives a channel, so that replacing one disturbs no call.
        self._connection: Connection | None = None
        self._supervisor: asyncio.Task[None] | None = None
        self._cleanup: asyncio.Task[None] | None = None
        self._closed = False
        self._contacted = asyncio.Event()
        self._attempt_ended = asyncio.Event()
        self._wanted = asyncio.Event()

    def start(self) -> None:
        self._supervisor = asyncio.create_task(self._supervise(), name=f"mcp upstream {self.name}")

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.state, self.problem = "down", "The upstream was closed."
            self._end_attempt()
            if self._supervisor:
                self._supervisor.cancel()
        if self._supervisor:
            await asyncio.wait([self._supervisor])
        if self._cleanup:
            await asyncio.shield(self._cleanup)
        if self._pool:
            await self._pool.close()

    async def first_contact(self) -> None:
        """Return when the first attempt to connect has listed the tools or failed."""
        await self._contacted.wait()

    async def send(self, tool_name: str, attempt: Attempt) -> Delivery:
        """Call a tool once. Raises nothing but `CancelledError`, which also cancels the call at the server."""
        try:
            try:
                return await (await self._connected()).call(tool_name, attempt)
            except SessionForgotten:
                return await (await self._connected()).call(tool_name, attempt)
        except ChannelError as error:
            return error.delivery
        except Exception:
            log.exception("%s: a call to %r failed unexpectedly", self.name, tool_name)
            return Delivery(fault=Fault.GARBLED if attempt.sent else Fault.UNREACHABLE)

    async def _connected(self) -> Connection:
        if not self._closed and (self._connection is None or self._connection.channel.problem):
            self._wanted.set()
            await self._attempt_ended.wait()
        if self._closed or self._connection is None:
            raise ChannelError("The upstream is down.", Fault.UNREACHABLE)
        return self._connection

    async def _supervise(self) -> None:
        backoff_seconds = MIN_PAUSE_SECONDS
        while True:
            began = time.monotonic()
            await self._run_connection()
            lasted_seconds = time.monotonic() - began
            if lasted_seconds > HANDSHAKE_SECONDS + MAX_BACKOFF_SECONDS:
                backoff_seconds = MIN_PAUSE_SECONDS
            await _wait(self._wanted, backoff_seconds * random.uniform(0.5, 1))
            await asyncio.sleep(max(0, began + MIN_PAUSE_SECONDS - time.monotonic()))
            backoff_seconds = min(backoff_seconds * 2, MAX_BACKOFF_SECONDS)

    async def _run_connection(self) -> None:
        connection = Connection(self._new_channel())
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await connection.open()
                self._publish(await connection.list_tools())
            self._connection, self.state, self.problem = connection, "up", None
            self._end_attempt()
            await self._watch(connection)
        except Exception as error:
            problem = connection.channel.problem or self._describe(error)
            if problem != self.problem:
                log.warning("%s is down. %s", self.name, problem)
            self.state, self.problem = "down", problem
            if self._connection is None:
                self._end_attempt()
        finally:
            self._connection = None
            # A task of its own, so that cancelling the supervisor cannot leave a process half stopped.
            self._cleanup = asyncio.create_task(connection.channel.close())
        await asyncio.shield(self._cleanup)

    async def _watch(self, connection: Connection) -> NoReturn:
        """Keep the tools current, until there is a reason to replace the connection. Raises that reason."""
        listening = asyncio.create_task(connection.listen_for_changes())
        listing = asyncio.create_task(self._keep_listing(connection))
        lost = asyncio.create_task(connection.channel.lost.wait())
        try:
            await asyncio.wait([listing, lost], return_when=asyncio.FIRST_COMPLETED)
            if listing.done():
                listing.result()
            raise ChannelError("The connection was lost.", Fault.UNREACHABLE)
        finally:
            for task in (listening, listing, lost):
                task.cancel()

    async def _keep_listing(self, connection: Connection) -> None:
        while True:
            await _wait(connection.channel.tools_changed, RELIST_SECONDS)
            connection.channel.tools_changed.clear()
            await self._relist(connection)
            await asyncio.sleep(MIN_PAUSE_SECONDS)

    async def _relist(self, connection: Connection) -> None:
        try:
            async with asyncio.timeout(LISTING_SECONDS):
                self._publish(await connection.list_tools())
        except (ChannelError, MCPError, TimeoutError) as error:
            # A server that is busy with a long call may be unable to list, and a restart would end that call.
            if not connection.calls_in_flight:
                raise
            log.warning("%s did not list its tools. %s", self.name, self._describe(error))

    def _new_channel(self) -> Channel:
        if isinstance(self._target, StdioTarget):
            return StdioChannel(self.name, self._target)
        self._pool = self._pool or Pool()
        return HttpChannel(self._target, self._pool)

    def _publish(self, listing: Listing) -> None:
        latest = list(listing.tools.values()), listing.problems
        # Compared as JSON, in which `true` is not `1`.
        if msgspec.json.encode(latest) == msgspec.json.encode((self.tools, self.listing_problems)):
            return
        self.tools, self.listing_problems = latest
        try:
            self._on_listing()
        except Exception:
            log.exception("%s: its new tools could not be taken up", self.name)

    def _end_attempt(self) -> None:
        self._contacted.set()
        self._wanted.clear()
        self._attempt_ended.set()
        self._attempt_ended = asyncio.Event()

    def _describe(self, error: Exception) -> str:
        match error:
            case ChannelError():
                return error.problem
            case MCPError():
                return f"The server answered with JSON-RPC error {error.code}."
            case TimeoutError():
                return "The server did not answer in time."
        log.error("%s: its connection failed unexpectedly", self.name, exc_info=error)
        return f"The connection failed with an unexpected {type(error).__name__}."


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
