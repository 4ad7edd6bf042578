"""One session with a server, from its start to its end. Whatever state the server keeps for it ends with it."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, NoReturn, Protocol

from mcp.shared.exceptions import MCPError

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.result import HttpReply
from callgate_gateway.store.protocol import Store, Transaction
from callgate_gateway.upstreams.credentials.identity import Identity
from callgate_gateway.upstreams.delivery import Fault
from callgate_gateway.upstreams.mcp.channel import ChannelError, describe, log
from callgate_gateway.upstreams.mcp.connection import Connection
from callgate_gateway.upstreams.mcp.listing import Listing, Resources, read_resources
from callgate_registry.models import format_duration

if TYPE_CHECKING:
    from callgate_gateway.upstreams.credentials.session_requests import SessionRequests

LISTING_SECONDS = 30.0
SIDE_LIST_SECONDS = 5.0  # For prompts and resources, while a caller waits.
RELIST_SECONDS = 60.0
HISTORY_SECONDS = 7 * 86_400
# However many calls or notifications ask for them, failing handshakes are this far apart, and so are listings.
MIN_PAUSE_SECONDS = 0.25


class Owner(NamedTuple):
    agent: str
    run_id: str | None  # None when all of the agent's runs share the session.
    identity: Identity | None = None  # Where the upstream tells apart the users of an agent.

    @property
    def party(self) -> tuple[str, Identity | None]:
        """Whose share of the sessions it counts against."""
        return self.agent, self.identity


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


class Events(Protocol):
    """What a session reports to its upstream."""

    name: str

    @property
    def resources(self) -> Resources: ...

    def take_listing(self, session: "Session") -> None: ...

    def take_resources(self, resources: Resources) -> None: ...

    def note_own_resources(self, owner: Owner) -> None: ...

    def note_failure(self, session: "Session") -> None: ...


class Session:
    def __init__(
        self,
        upstream: Events,
        connection: Connection,
        *,
        after: Iterable["Session"],
        not_before: float,
        startup_seconds: float,
        resources_first: bool,
    ) -> None:
        """Starts once the sessions `after` are closed, as they may hold a file or port that this one needs."""
        self.id = secrets.token_hex(8)
        self.connection = connection
        self.listing: Listing | None = None
        self.began = time.monotonic()
        self.owner: Owner | None = None
        self.requests: SessionRequests | None = None  # If it has credentials.
        self.calls = 0  # Including those that wait for it to start.
        self.last_used = 0.0
        self.callers: dict[tuple[str, str], float] = {}  # When each agent's run was last put in the history.
        self.settled = asyncio.Event()  # It is up, or never will be.
        self.timed_out = False  # While starting.
        self.is_private = False  # An owner has used it, so what it lists may be that owner's alone.
        self.resources_read = asyncio.Event()  # It has read the common list, or never will.
        self._upstream = upstream
        self._name = name = upstream.name
        self._channel = connection.channel
        self._startup_seconds = startup_seconds
        self._resources_first = resources_first
        self._resources_changed = asyncio.Event()
        self._own: Resources | None = None
        self._own_until = 0.0
        self._reading_own = asyncio.Lock()
        connection.on_resources_changed = self._hear_of_resources
        self._channel.on_stream_opened = self._resources_changed.set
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

    @property
    def is_watching(self) -> bool:
        return self.connection.subscriptions.active

    def end(self, reason: str) -> None:
        self._ending = self.problem or reason
        self._serving.cancel()
        self.settled.set()

    async def list_again(self, seconds_for_prompts: float = SIDE_LIST_SECONDS) -> None:
        assert self.listing
        self._take(await self.connection.list_again(self.listing, seconds_for_prompts))

    async def own_resources(self, common: Resources) -> Resources:
        async with self._reading_own:
            if self._own is None or time.monotonic() > self._own_until:
                self._own_until = time.monotonic() + RELIST_SECONDS
                try:
                    listed = await read_resources(self.connection.fetch, self._own or common, SIDE_LIST_SECONDS)
                except asyncio.CancelledError:
                    self.expire_own_resources()
                    raise
                self._own = listed.sharing(common)
            return self._own

    def expire_own_resources(self) -> None:
        self._own_until = 0

    def _take(self, listing: Listing) -> None:
        if self.problem is None and (self.listing is None or listing.checksum != self.listing.checksum):
            self.listing = listing
            self._upstream.take_listing(self)

    def _hear_of_resources(self) -> None:
        self.expire_own_resources()
        if self.owner and self.is_private:
            self._upstream.note_own_resources(self.owner)
        else:
            self._resources_changed.set()

    async def _serve(self, earlier: list[asyncio.Task[None]], not_before: float) -> None:
        try:
            if earlier:
                await asyncio.wait(earlier)
            await asyncio.sleep(max(0, not_before - time.monotonic()))
            self.began = time.monotonic()
            listing = await self._start()
            if self._resources_first and "resources" in listing.capabilities:
                await self._read_common(SIDE_LIST_SECONDS)
            self._take(listing)
            self.settled.set()
            await self._watch(listing)
        except Exception as error:
            self._ending = self.problem or self._describe(error)
            self._upstream.note_failure(self)
            self.settled.set()

    async def _start(self) -> Listing:
        try:
            async with asyncio.timeout(self._startup_seconds):
                return await self.connection.open(SIDE_LIST_SECONDS)
        except TimeoutError:
            self.timed_out = True
            problem = f"The server did not start within {format_duration(self._startup_seconds)} (mcp.startup_timeout)."
            raise ChannelError(problem, Fault.UNREACHABLE) from None

    async def _close(self) -> None:
        await asyncio.wait([self._serving])
        self.resources_read.set()
        await self.connection.close()

    async def _watch(self, first: Listing) -> NoReturn:
        """Keep the lists current, until there is a reason to end the session. Raises that reason."""
        listening = asyncio.create_task(self.connection.listen_for_changes(first.capabilities))
        resources = asyncio.create_task(self._keep_common_resources(first))
        listing = asyncio.create_task(self._keep_listing())
        lost = asyncio.create_task(self._channel.lost.wait())
        try:
            await asyncio.wait([listing, lost], return_when=asyncio.FIRST_COMPLETED)
            if listing.done():
                listing.result()
            raise ChannelError("The connection was lost.", Fault.UNREACHABLE)
        finally:
            for task in (listening, resources, listing, lost):
                task.cancel()

    async def _keep_listing(self) -> None:
        while True:
            await _change_or_interval(self._channel.tools_changed)
            try:
                async with asyncio.timeout(LISTING_SECONDS):
                    await self.list_again(LISTING_SECONDS / 2)
            except (ChannelError, MCPError, TimeoutError) as error:
                # A server that is busy with a long call may be unable to list, and a restart would end that call.
                if not self.calls and not _is_busy(error):
                    self._ending = self.problem or self._describe(error)  # At once, so that no call starts on it.
                    raise
                log.warning("%s did not list its tools. %s", self._name, self._describe(error))
            await asyncio.sleep(MIN_PAUSE_SECONDS)

    async def _keep_common_resources(self, first: Listing) -> None:
        if self.resources_read.is_set() and not self._upstream.resources.problems:
            await _change_or_interval(self._resources_changed)
        while "resources" in first.capabilities and self.owner is None:
            await self._read_common(LISTING_SECONDS)
            await asyncio.sleep(MIN_PAUSE_SECONDS)
            await _change_or_interval(self._resources_changed)
        self.resources_read.set()

    async def _read_common(self, seconds: float) -> None:
        resources = await read_resources(self.connection.fetch, self._upstream.resources, seconds)
        if not self.is_private and self.problem is None:
            self._upstream.take_resources(resources)
        self.resources_read.set()

    def _describe(self, error: Exception) -> str:
        if isinstance(error, ChannelError | MCPError | TimeoutError):
            return describe(error)
        log.error("%s: its connection failed unexpectedly", self._name, exc_info=error)
        return f"The connection failed with an unexpected {type(error).__name__}."


async def _change_or_interval(changed: asyncio.Event) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(RELIST_SECONDS):
            await changed.wait()
    changed.clear()


def _is_busy(error: Exception) -> bool:
    """Whether the server, or a proxy before it, only asks to be tried later."""
    reply = error.delivery.reply if isinstance(error, ChannelError) else None
    return isinstance(reply, HttpReply) and reply.status in (429, 502, 503, 504)
