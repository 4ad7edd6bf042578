"""One MCP upstream: its sessions, whose they are, and the tools that they offer.

There is always one session, or an attempt at one, so that the tools are known. It has no owner until an agent calls,
and keeps none if the upstream is `shared` or the server is stateless.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from mcp.shared.exceptions import MCPError

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.tasks import reconnect_delays
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp.channel import Channel, ChannelError, log
from callgate_gateway.upstreams.mcp.connection import Connection
from callgate_gateway.upstreams.mcp.http import HttpChannel
from callgate_gateway.upstreams.mcp.listing import Listing, merge
from callgate_gateway.upstreams.mcp.session import HANDSHAKE_SECONDS, MIN_PAUSE_SECONDS, Owner, Session, SessionHistory
from callgate_gateway.upstreams.mcp.stdio import StdioChannel
from callgate_gateway.upstreams.pool import Pool

MAX_BACKOFF_SECONDS = 15.0
IDLE_CHECK_SECONDS = 1.0
_RECORD_AGAIN_SECONDS = 86_400  # Well before the history forgets.
_MAX_CALLERS = 10_000


class NoSession(Exception):
    """This caller cannot be served now, though others can. The message is a clause for the agent."""


class McpUpstream:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        folder: Path,
        on_listing: Callable[[], None],
        clock: Clock,
        history: SessionHistory,
    ) -> None:
        assert settings.mcp
        self.name = name
        self.state: Literal["connecting", "up", "down"] = "connecting"  # Down stays down until an attempt succeeds.
        self.problem: str | None = None
        self.tools: list[dict[str, Any]] | None = None
        self.listing_problems: list[str] = []
        self.contacted = asyncio.Event()  # The first attempt to connect has listed the tools or failed.
        self._server = settings.mcp
        self._folder = folder
        self._settings = settings
        self._clock = clock
        self._history = history
        self._on_listing = on_listing
        self._pool = Pool()  # Outlives a channel, so that replacing one disturbs no call.
        self._sessions: list[Session] = []  # Until they are closed. The last has the newest listing.
        self._by_owner: dict[Owner | None, Session] = {}
        self._listings: dict[bytes, Listing] = {}  # The different ones that sessions have, by checksum.
        self._listing = Listing()  # Those, merged.
        self._stateful = bool(self._server.command)  # As the last handshake showed.
        self._not_before = 0.0
        self._closed = False
        self._supervisor = asyncio.create_task(self._supervise(), name=f"mcp upstream {self.name}")

    async def close(self) -> None:
        self._closed = True
        self.state, self.problem = "down", "The upstream was closed."
        self.contacted.set()
        for session in self._sessions:
            session.end(self.problem)
        self._supervisor.cancel()
        await asyncio.wait([self._supervisor, *(session.closed for session in self._sessions)])
        await self._pool.close()

    def offers(self, tool_name: str, digest: bytes) -> bool:
        """Whether some session has the tool with this definition."""
        return any(listing.digest(tool_name) == digest for listing in self._listings.values())

    async def send(self, tool_name: str, attempt: Attempt, pinned: bytes | None = None) -> Delivery:
        """Call a tool once. Raises nothing but `CancelledError`, which also cancels the call at the server.

        `pinned` is the digest of the only definition under which the caller's session may run it.
        """
        try:
            # A session may prove to be over only when it is used. Nothing was sent then, so the next one gets the call.
            for _ in range(2):
                session = self._session_for(attempt)
                session.calls += 1
                try:
                    await session.settled.wait()
                    if session.listing is None:
                        break
                    if delivery := await self._call(session, tool_name, attempt, pinned):
                        return delivery
                finally:
                    session.calls -= 1
                    session.last_used = self._clock.monotonic()
            if any(other.is_up for other in self._sessions):
                problem = (session.problem or "The server changed.").removesuffix(".")
                raise NoSession(f"no session with {self.name} could be started for you ({problem})")
            return Delivery(fault=Fault.UNREACHABLE)
        except NoSession as refusal:
            return Delivery(fault=Fault.NO_SESSION, cause=str(refusal))
        except ChannelError as error:
            return error.delivery
        except Exception:
            log.exception("%s: a call to %r failed unexpectedly", self.name, tool_name)
            return Delivery(fault=Fault.GARBLED if attempt.sent else Fault.UNREACHABLE)

    async def _call(self, session: Session, tool_name: str, attempt: Attempt, pinned: bytes | None) -> Delivery | None:
        """None if nothing was sent, and the caller needs another session."""
        channel = session.connection.channel
        if channel.stateful:
            if session.owner != self._owner_of(attempt):
                return None  # It was taken for stateless before its handshake.
            await self._tell_of_restart(session, attempt)
        if pinned and session.listing and session.listing.digest(tool_name) != pinned:
            await self._hold_to_pin(session, tool_name, pinned)
        if session.problem:
            return None
        try:
            return await session.connection.call(tool_name, attempt)
        except ChannelError as error:
            if error.delivery.fault is not Fault.UNREACHABLE:
                raise
            channel.lose(error.problem)
            return None

    async def _hold_to_pin(self, session: Session, tool_name: str, pinned: bytes) -> None:
        """Returns if the session has caught up with the pinned definition, or was ended so that the next can."""
        with suppress(ChannelError, MCPError):
            await session.list_tools()
        offered = session.listing and session.listing.digest(tool_name)
        if offered == pinned or session.problem:
            return
        if offered is None:
            raise NoSession(f"your session with {self.name} does not offer it")
        if self._listing.digest(tool_name) != pinned or session.calls > 1:
            raise NoSession(f"its definition in your session with {self.name} is not the one that operators accepted")
        session.end("Its tools were out of date.")

    async def _tell_of_restart(self, session: Session, attempt: Attempt) -> None:
        caller, now = (attempt.agent, attempt.run_id), self._clock.monotonic()
        if caller in session.callers and now - session.callers[caller] < _RECORD_AGAIN_SECONDS:
            return
        # Each run that used an earlier session is told, and so is the first to use this one.
        keys = [f"session:{self.name}:{attempt.run_id}"]
        if self._settings.session != "run":
            keys.append(f"session:{self.name}")
        restarted = await self._history.record(attempt.agent, keys, session.id)
        if restarted is not None:
            if len(session.callers) >= _MAX_CALLERS:
                session.callers.clear()
            session.callers[caller] = now
        note = f"Your session with {self.name} has restarted. Whatever it held from your earlier calls is gone."
        if restarted and note not in attempt.notes:
            attempt.notes.append(note)

    def _owner_of(self, attempt: Attempt) -> Owner | None:
        scope = self._settings.session
        return None if scope == "shared" else Owner(attempt.agent, attempt.run_id if scope == "run" else None)

    def _session_for(self, attempt: Attempt) -> Session:
        if self._closed:
            raise ChannelError("The upstream is down.", Fault.UNREACHABLE)
        owner = self._owner_of(attempt) if self._stateful else None
        session = self._by_owner.get(owner)
        if session and session.problem is None and not self._is_idle(session):
            return session
        if owner is None:
            return self._open(None)
        self._make_room(owner.agent)
        spare = self._by_owner.get(None)
        if spare is None or spare.problem:
            return self._open(owner)
        spare.owner, self._by_owner[owner] = owner, self._by_owner.pop(None)
        return spare

    def _make_room(self, agent: str) -> None:
        """An agent gets one more session while it has fewer than are free. Past that, it gives up one of its own."""
        self._end_idle()
        in_use = [(owner, each) for owner, each in self._by_owner.items() if owner and each.problem is None]
        own = [each for owner, each in in_use if owner.agent == agent]
        if len(own) < self._settings.max_sessions - len(in_use):
            return
        if not own:
            raise NoSession(f"all {self._settings.max_sessions} sessions with {self.name} are in use (max_sessions)")
        if not (resting := [each for each in own if not each.calls]):
            raise NoSession(f"your other runs are using your whole share of sessions with {self.name} (max_sessions)")
        min(resting, key=lambda each: each.last_used).end("It made room for another run.")

    def _is_idle(self, session: Session) -> bool:
        if session.owner is None or session.calls:
            return False
        return self._clock.monotonic() - session.last_used >= self._settings.session_idle

    def _end_idle(self) -> None:
        for session in filter(self._is_idle, self._sessions):
            session.end("It was idle.")

    def _open(self, owner: Owner | None) -> Session:
        full = len(self._sessions) >= self._settings.max_sessions
        ending = (each for each in self._sessions if each.problem)
        # A legacy server may ignore the probe for seconds, and a call is waiting.
        legacy = any(each.is_up and not each.connection.modern_version for each in self._sessions)
        session = Session(
            self.name,
            Connection(self._new_channel(), probe=not legacy),
            after=(each for each in ending if full or not (owner and each.owner) or each.owner.agent == owner.agent),
            not_before=self._not_before,
            on_listing=self._take_listing,
            on_failure=self._note_failure,
        )
        session.owner, self._by_owner[owner] = owner, session
        session.closed.add_done_callback(lambda _: self._forget(session))
        self._sessions.append(session)
        return session

    def _new_channel(self) -> Channel:
        if self._server.url:
            return HttpChannel(self._server.url, self._settings.headers, self._pool)
        return StdioChannel(self.name, self._server, self._folder)

    def _forget(self, session: Session) -> None:
        self._sessions.remove(session)
        if self._by_owner.get(session.owner) is session:
            del self._by_owner[session.owner]
        self._publish()

    async def _supervise(self) -> None:
        delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_BACKOFF_SECONDS)
        while True:
            began = time.monotonic()
            if not self._sessions:
                self._open(None)
            while self._sessions:
                await asyncio.wait([each.closed for each in self._sessions], timeout=IDLE_CHECK_SECONDS)
                self._end_idle()
            if time.monotonic() - began > HANDSHAKE_SECONDS + MAX_BACKOFF_SECONDS:
                delays = reconnect_delays(MIN_PAUSE_SECONDS, MAX_BACKOFF_SECONDS)
            await asyncio.sleep(next(delays))

    def _note_failure(self, session: Session) -> None:
        self._not_before = max(self._not_before, session.began + MIN_PAUSE_SECONDS)
        self.contacted.set()
        if any(other.is_up for other in self._sessions):
            whose = f"the session of {session.owner.agent}" if session.owner else "a session"
            log.warning("%s: %s failed. %s", self.name, whose, session.problem)
            return
        if session.problem != self.problem:
            log.warning("%s is down. %s", self.name, session.problem)
        self.state, self.problem = "down", session.problem

    def _take_listing(self, session: Session) -> None:
        self._sessions.remove(session)
        self._sessions.append(session)
        self._stateful = session.connection.channel.stateful
        self.state, self.problem = "up", None
        if self._publish():
            for other in self._sessions[:-1]:  # The server may have told only one of them.
                other.connection.channel.tools_changed.set()
        self.contacted.set()

    def _publish(self) -> bool:
        """Offers every tool that some session has, as it was last defined. True if that is a change."""
        newest_first = {
            each.listing.checksum: each.listing for each in self._sessions[::-1] if each.listing and each.is_up
        }
        if not newest_first or list(newest_first) == list(self._listings):
            return False
        self._listings = newest_first
        self._listing = latest = merge(list(newest_first.values())[::-1])
        self.tools, self.listing_problems = list(latest.tools.values()), latest.problems
        try:
            self._on_listing()
        except Exception:
            log.exception("%s: its new tools could not be taken up", self.name)
        return True
