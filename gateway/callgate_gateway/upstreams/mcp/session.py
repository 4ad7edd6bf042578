"""One session with a server, from its start to its end. Whatever state the server keeps for it ends with it."""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple, NoReturn

from mcp.shared.exceptions import MCPError

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.result import HttpReply
from callgate_gateway.store.protocol import Store, Transaction
from callgate_gateway.upstreams.delivery import Fault
from callgate_gateway.upstreams.mcp.channel import ChannelError, log
from callgate_gateway.upstreams.mcp.connection import Connection
from callgate_gateway.upstreams.mcp.listing import Listing

HANDSHAKE_SECONDS = 30.0
LISTING_SECONDS = 30.0
RELIST_SECONDS = 60.0
HISTORY_SECONDS = 7 * 86_400
# However many calls or notifications ask for them, failing handshakes are this far apart, and so are listings.
MIN_PAUSE_SECONDS = 0.25


class Owner(NamedTuple):
    agent: str
    run_id: str | None  # None when all of the agent's runs share the session.


class SessionHistory:
    """Which session each caller used last. It is kept in the store, so that it outlasts a reload and a restart."""

    def __init__(self) -> None:
        self.store: Store | None = None  # Upstreams connect while it opens.

    async def record(self, agent: str, keys: list[str], session_id: str) -> bool | None:
        """Whether any key had another session before. None if the store cannot say now."""

        def swap(txn: Transaction) -> bool:
            before = {txn.get(key) for key in keys}
            for key in keys:
                txn.put(key, session_id.encode(), HISTORY_SECONDS)
            return not before <= {None, session_id.encode()}

        try:
            return await self.store.transact(agent, swap) if self.store else None
        except Unavailable:
            return None


class Session:
    def __init__(
        self,
        name: str,
        connection: Connection,
        *,
        after: Iterable["Session"],
        not_before: float,
        on_listing: Callable[["Session"], None],
        on_failure: Callable[["Session"], None],
    ) -> None:
        """Starts once the sessions `after` are closed, as they may hold a file or port that this one needs."""
        self.id = secrets.token_hex(8)
        self.connection = connection
        self.listing: Listing | None = None
        self.began = time.monotonic()
        self.owner: Owner | None = None
        self.calls = 0  # Including those that wait for it to start.
        self.last_used = 0.0
        self.callers: dict[tuple[str, str], float] = {}  # When each agent's run was last put in the history.
        self.settled = asyncio.Event()  # It is up, or never will be.
        self._name = name
        self._channel = connection.channel
        self._on_listing = on_listing
        self._on_failure = on_failure
        self._serving = asyncio.create_task(self._serve([session.closed for session in after], not_before))
        # A task of its own, so that no cancellation can leave a process half stopped.
        self.closed: asyncio.Task[None] = asyncio.create_task(self._close(), name=f"mcp session with {name}")
        self._ending: str | None = None

    @property
    def problem(self) -> str | None:
        """Why it takes no more calls."""
        return self._ending or self._channel.problem

    @property
    def is_up(self) -> bool:
        return self.listing is not None and self.problem is None

    def end(self, reason: str) -> None:
        self._ending = self.problem or reason
        self._serving.cancel()
        self.settled.set()

    async def list_tools(self) -> None:
        listing = await self.connection.list_tools()
        if self.problem is None and (self.listing is None or listing.checksum != self.listing.checksum):
            self.listing = listing
            self._on_listing(self)

    async def _serve(self, earlier: list[asyncio.Task[None]], not_before: float) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
            await asyncio.sleep(max(0, not_before - time.monotonic()))
            self.began = time.monotonic()
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                await self.connection.open()
                await self.list_tools()
            self.settled.set()
            await self._watch()
        except Exception as error:
            self._ending = self.problem or self._describe(error)
            self._on_failure(self)
            self.settled.set()

    async def _close(self) -> None:
        await asyncio.wait([self._serving])
        await self._channel.close()

    async def _watch(self) -> NoReturn:
        """Keep the tools current, until there is a reason to end the session. Raises that reason."""
        listening = asyncio.create_task(self.connection.listen_for_changes())
        listing = asyncio.create_task(self._keep_listing())
        lost = asyncio.create_task(self._channel.lost.wait())
        try:
            await asyncio.wait([listing, lost], return_when=asyncio.FIRST_COMPLETED)
            if listing.done():
                listing.result()
            raise ChannelError("The connection was lost.", Fault.UNREACHABLE)
        finally:
            for task in (listening, listing, lost):
                task.cancel()

    async def _keep_listing(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RELIST_SECONDS):
                    await self._channel.tools_changed.wait()
            self._channel.tools_changed.clear()
            try:
                async with asyncio.timeout(LISTING_SECONDS):
                    await self.list_tools()
            except (ChannelError, MCPError, TimeoutError) as error:
                # A server that is busy with a long call may be unable to list, and a restart would end that call.
                if not self.calls and not _is_busy(error):
                    self._ending = self.problem or self._describe(error)  # At once, so that no call starts on it.
                    raise
                log.warning("%s did not list its tools. %s", self._name, self._describe(error))
            await asyncio.sleep(MIN_PAUSE_SECONDS)

    def _describe(self, error: Exception) -> str:
        match error:
            case ChannelError():
                return error.problem
            case MCPError():
                return f"The server answered with JSON-RPC error {error.code}."
            case TimeoutError():
                return "The server did not answer in time."
        log.error("%s: its connection failed unexpectedly", self._name, exc_info=error)
        return f"The connection failed with an unexpected {type(error).__name__}."


def _is_busy(error: Exception) -> bool:
    """Whether the server, or a proxy before it, only asks to be tried later."""
    reply = error.delivery.reply if isinstance(error, ChannelError) else None
    return isinstance(reply, HttpReply) and reply.status in (429, 502, 503, 504)
