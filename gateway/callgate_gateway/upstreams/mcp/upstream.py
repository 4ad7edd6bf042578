"""One MCP upstream: keeping its sessions running, and what they offer.

There is always one session, or an attempt at one, so that the tools are known. It has no owner until an agent calls,
and keeps none if the upstream is `shared` or the server is stateless. Where each user has their own token, each
also has their own session, and the server may refuse one that has no owner.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.tasks import reconnect_delays
from callgate_gateway.upstreams.credentials import Credentials
from callgate_gateway.upstreams.credentials.errors import NoToken
from callgate_gateway.upstreams.credentials.identity import Identity
from callgate_gateway.upstreams.credentials.session_requests import SessionRequests
from callgate_gateway.upstreams.delivery import Fault
from callgate_gateway.upstreams.mcp.calls import Calls
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, log
from callgate_gateway.upstreams.mcp.connection import Connection
from callgate_gateway.upstreams.mcp.context import HAS_FOLDERS, context_for
from callgate_gateway.upstreams.mcp.http import HttpChannel
from callgate_gateway.upstreams.mcp.listing import Listing, Pinned, Resources, merge
from callgate_gateway.upstreams.mcp.owners import Owners
from callgate_gateway.upstreams.mcp.renewal import lasting_subscription
from callgate_gateway.upstreams.mcp.resource_lists import OnChange, ResourceLists
from callgate_gateway.upstreams.mcp.session import MIN_PAUSE_SECONDS, SIDE_LIST_SECONDS, Owner, Session, SessionHistory
from callgate_gateway.upstreams.mcp.session_pool import NoSession, SessionPool
from callgate_gateway.upstreams.mcp.stdio import StdioChannel
from callgate_gateway.upstreams.mcp.subscriptions import OnUpdate
from callgate_gateway.upstreams.pool import Pool

MAX_BACKOFF_SECONDS = 15.0
IDLE_CHECK_SECONDS = 1.0
_STEADY_SECONDS = 45.0  # A server that stayed up for this long is not in a crash loop.
_NEEDS_USER = "It lists its tools only to a user with a token, so they appear once such a user has connected."


class McpUpstream:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        folder: Path,
        on_listing: Callable[[], None],
        clock: Clock,
        history: SessionHistory,
        own_files: Sequence[Path] = (),
        credentials: Credentials | None = None,
    ) -> None:
        assert settings.mcp
        self.name = name
        self.state: Literal["connecting", "up", "down"] = "connecting"  # Down stays down until an attempt succeeds.
        self.problem: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.prompts: list[dict[str, Any]] = []
        self.contacted = asyncio.Event()  # The first attempt to connect has listed the tools or failed.
        self._server = settings.mcp
        self._folder = folder
        self._settings = settings
        self._clock = clock
        self._on_listing = on_listing
        self._context = context_for(settings, folder, own_files)
        # It outlives a channel, so that replacing one disturbs no call.
        self._connections = Pool(settings.network(name, folder))
        self._pool = SessionPool(name, settings, clock, self._start_session)
        self._sessions = self._pool.sessions
        self._resource_lists = ResourceLists(self._pool)
        self.left_out: list[str] = []  # What is not passed between it and clients, and why.
        self._probe = True
        self._listings: dict[bytes, Listing] = {}  # The different ones that sessions have, by checksum.
        self._listing = Listing()  # Those, merged.
        self._credentials = credentials
        self._owners = Owners(name, settings, self._pool, per_user=credentials is not None and credentials.per_user)
        self.send = Calls(name, settings, self._pool, self._owners, lambda: self._listing, clock, history).send
        self.needs_user = False  # It refused a session that had no user's token.
        if credentials and credentials.oauth:
            credentials.oauth.on_sign_in, credentials.oauth.on_revoke = self._signed_in, self._owners.revoke
        self._not_before = 0.0
        self._closed = False
        self._supervisor = asyncio.create_task(self._supervise(), name=f"mcp upstream {self.name}")

    @property
    def instructions(self) -> str | None:
        return self._listing.instructions

    @property
    def capabilities(self) -> dict[str, Any]:
        return self._listing.capabilities

    @property
    def resources(self) -> Resources:
        """Those that every agent may be shown."""
        return self._resource_lists.common or Resources()

    @property
    def listing_problems(self) -> list[str]:
        return self._listing.problems + self.resources.problems

    @property
    def unread(self) -> set[str]:
        """The kinds of pin whose list failed, so that its being empty says nothing."""
        return {noun.removeprefix("resource ") for noun in self._listing.unread | self.resources.unread}

    async def close(self) -> None:
        self._closed = True
        self.state, self.problem = "down", "The upstream was closed."
        self.contacted.set()
        for session in self._sessions:
            session.end(self.problem)
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor, *(session.closed for session in self._sessions)])
        await self._connections.close()

    def offers(self, name: str, digest: bytes, kind: Pinned = "tools") -> bool:
        """Whether some session has the tool or prompt with this definition."""
        return any(listing.digest(name, kind) == digest for listing in self._listings.values())

    async def list_resources(self, agent: str, run_id: str, identity: Identity | None = None) -> Resources:
        """Those of the caller's own session, or else the common ones."""
        if self._owners.per_user and identity and (self.tools is None or "resources" in self.capabilities):
            with suppress(NoToken, Unavailable):
                await self.list_as(agent, run_id, identity, SIDE_LIST_SECONDS)
        if self._closed or "resources" not in self.capabilities:
            return self.resources
        return await self._resource_lists.listed_to(self._owners.of(agent, run_id, identity))

    async def list_as(self, agent: str, run_id: str, identity: Identity, seconds: float) -> None:
        """Starts the user's session, and waits a while for its lists. Raises NoToken or Unavailable."""
        assert self._credentials
        assert self._credentials.oauth
        with suppress(TimeoutError, NoSession, ChannelError):
            async with asyncio.timeout(seconds):
                await self._credentials.oauth.token(identity)
                for _ in range(2):  # The first handshake shows whether the server keeps state, which decides the owner.
                    session = await self._owners.acquire(agent, run_id, identity, displace=False)
                    session.last_used = self._clock.monotonic()
                    await session.settled.wait()
                    if session.owner == self._owners.of(agent, run_id, identity):
                        break

    def watch_resources(self, on_change: OnChange) -> AbstractContextManager[None]:
        """`on_change` is given the owner of a session whose own list changed, or None for the common list."""
        return self._resource_lists.watch(on_change)

    def roots_changed(self, agent: str) -> None:
        for session in self._sessions:
            if (
                session.owner
                and session.owner.agent == agent
                and session.is_up
                and not session.connection.modern_version
            ):
                session.connection.roots.client_changed()

    @asynccontextmanager
    async def subscribe(
        self, uri: str, agent: str, run_id: str, on_update: OnUpdate, identity: Identity | None = None
    ) -> AsyncIterator[None]:
        """Watch a resource in the caller's session, and in each that follows it. Raises NotSubscribed."""

        async def session_for(displace: bool) -> Session:
            session = await self._owners.acquire(agent, run_id, identity, displace=displace)
            session.calls += 1
            try:
                await session.settled.wait()
            finally:
                session.calls -= 1
                session.last_used = self._clock.monotonic()
            if not session.is_up or session.owner != self._owners.of(agent, run_id, identity):
                raise NoSession(f"no session with {self.name} could be started for you")
            session.is_private = session.owner is not None
            return session

        async with lasting_subscription(uri, session_for, on_update):
            yield

    def _signed_in(self, user: str) -> None:
        self._owners.revoke(user)  # They may have signed in to another account.
        if self._credentials and not self.tools and not self._closed:
            session = self._pool.open(Owner("", None, self._credentials.identities.named(user)))
            session.last_used = self._clock.monotonic()

    def _start_session(self, after: list[Session], owner: Owner | None) -> Session:
        if self._closed:
            raise ChannelError("The upstream is down.", Fault.UNREACHABLE)
        # A legacy server may ignore the probe for seconds, and a call is waiting.
        legacy = any(each.is_up and not each.connection.modern_version for each in self._sessions)
        identity = owner.identity if owner else None
        requests = SessionRequests(self._connections, self._credentials, identity) if self._credentials else None
        session = Session(
            self,
            Connection(self._new_channel(requests), self._context, probe=self._probe and not legacy),
            after=after,
            not_before=self._not_before,
            startup_seconds=self._server.startup_timeout,
            resources_first=self._resource_lists.common is None and not identity,
        )
        session.requests, session.is_private = requests, identity is not None
        session.closed.add_done_callback(lambda _: self._forget(session))
        return session

    def _new_channel(self, requests: SessionRequests | None) -> Channel:
        if self._server.url:
            return HttpChannel(self._server.url, self._settings.headers, requests or self._connections)
        return StdioChannel(self.name, self._server, self._folder)

    def _forget(self, session: Session) -> None:
        self._pool.forget(session)
        self._publish()

    async def _supervise(self) -> None:
        delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_BACKOFF_SECONDS)
        while True:
            began = time.monotonic()
            if not self._sessions and not self.needs_user:
                self._pool.open(None)
            while self._sessions:
                await asyncio.wait([each.closed for each in self._sessions], timeout=IDLE_CHECK_SECONDS)
                self._pool.end_idle()
            if time.monotonic() - began > _STEADY_SECONDS:
                delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_BACKOFF_SECONDS)
            await asyncio.sleep(next(delays))

    def note_failure(self, session: Session) -> None:
        if self._owners.per_user and session.requests and session.requests.refusal is not None:
            if session.owner:  # One user's token says nothing of the server.
                log.warning("%s: the session of a user failed. %s", self.name, session.problem)
            else:
                self.state, self.problem, self.needs_user = "up", _NEEDS_USER if self.tools is None else None, True
            self.contacted.set()
            return
        if session.timed_out and self._server.command:
            self._probe = not session.connection.probe  # Some servers hang on the probe for good.
        self._not_before = max(self._not_before, session.began + MIN_PAUSE_SECONDS)
        self.contacted.set()
        if any(other.is_up for other in self._sessions):
            whose = f"the session of {session.owner.agent}" if session.owner else "a session"
            log.warning("%s: %s failed. %s", self.name, whose, session.problem)
            return
        if session.problem != self.problem:
            log.warning("%s is down. %s", self.name, session.problem)
        self.state, self.problem = "down", session.problem

    def take_resources(self, resources: Resources) -> None:
        before = self.resources
        if self._resource_lists.take_common(resources) and self.tools is not None:
            if (resources.templates, resources.unread) != (before.templates, before.unread):
                self._announce()
            self._resource_lists.announce(None)

    def note_own_resources(self, owner: Owner) -> None:
        self._resource_lists.own_changed(owner)

    def take_listing(self, session: Session) -> None:
        assert session.listing
        # Sessions mostly list the same, and then keep one copy.
        session.listing = self._listings.get(session.listing.checksum, session.listing)
        left_out = HAS_FOLDERS if session.connection.roots.withheld else self._context.left_out
        self.left_out = [left_out] if left_out and not session.connection.modern_version else []
        self._sessions.remove(session)
        self._sessions.append(session)
        self._owners.stateful = session.connection.channel.stateful
        self.state, self.problem = "up", None
        if self._publish():
            for other in self._sessions[:-1]:  # The server may have told only one of them.
                other.connection.channel.tools_changed.set()
        self.contacted.set()

    def _publish(self) -> bool:
        """Offers every tool and prompt that some session has, as it was last defined. True if that is a change."""
        newest_first = {
            each.listing.checksum: each.listing for each in self._sessions[::-1] if each.listing and each.is_up
        }
        if not newest_first or list(newest_first) == list(self._listings):
            return False
        self._listings = newest_first
        self._listing = latest = merge(list(newest_first.values())[::-1])
        self.tools, self.prompts = list(latest.tools.values()), list(latest.prompts.values())
        self._announce()
        return True

    def _announce(self) -> None:
        try:
            self._on_listing()
        except Exception:
            log.exception("%s: its new lists could not be taken up", self.name)
