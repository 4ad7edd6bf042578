"""Whose each session of an upstream is, and who gets one when there are too few.

An agent that has a session can displace only its own. One that has none may displace one resting session of another
agent, and then has one. So no agent can end others' sessions at will.
"""

import asyncio
import time
from collections.abc import Callable

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.upstreams.mcp.session import Owner, Session

MIN_REST_SECONDS = 2.0  # A session that was used more recently is between two calls, and not at rest.
QUEUE_SECONDS = 5.0  # Newcomers wait until their queue has stood still for this long.
MAX_USER_SESSIONS = 1024  # The default where each user has their own.
_QUEUE_POLL_SECONDS = 0.05

Start = Callable[[list[Session], Owner | None], Session]  # Takes the sessions that must be closed first.


class NoSession(Exception):
    """This caller cannot be served now, though others can. The message is a clause for the agent."""


class SessionPool:
    def __init__(self, name: str, settings: UpstreamSettings, clock: Clock, start: Start) -> None:
        self.sessions: list[Session] = []  # Until they are closed. The last has the newest listing.
        self._by_owner: dict[Owner | None, Session] = {}
        self._name = name
        self._settings = settings
        has_users = settings.auth and settings.auth.per_user and "max_sessions" not in settings.model_fields_set
        self._most = MAX_USER_SESSIONS if has_users else settings.max_sessions
        self._clock = clock
        self._start = start
        self._queue = asyncio.Lock()
        self._queued = 0
        self._queue_moved = 0.0

    def of(self, owner: Owner | None) -> Session | None:
        session = self._by_owner.get(owner)
        return session if session and session.problem is None and not self._is_idle(session) else None

    async def acquire(self, owner: Owner | None, *, displace: bool = True) -> Session:
        """The owner's session, which may still be starting. Raises NoSession."""
        if owner is None:
            return self.of(None) or self.open(None)
        # Nobody overtakes the queue, but an agent that has sessions is never in it.
        may_try = not self._queued or any(other.party == owner.party for other, _ in self._in_use())
        if session := self.of(owner) or (self._assign(owner, displace) if may_try else None):
            return session
        if displace and (session := await self._wait_in_queue(owner)):
            return session
        raise NoSession(f"all {self._most} sessions with {self._name} are in use (max_sessions)")

    def spare(self) -> Session | None:
        """The session that is nobody's yet, which is started if there is room."""
        has_room = not self._queued and len(self.sessions) < self._most
        return self.of(None) or (self.open(None) if has_room else None)

    def open(self, owner: Owner | None) -> Session:
        full = len(self.sessions) >= self._most
        ending = (each for each in self.sessions if each.problem)
        session = self._start(
            [each for each in ending if full or not (owner and each.owner) or each.owner.party == owner.party], owner
        )
        session.owner, self._by_owner[owner] = owner, session
        self.sessions.append(session)
        return session

    def forget(self, session: Session) -> None:
        self.sessions.remove(session)
        if self._by_owner.get(session.owner) is session:
            del self._by_owner[session.owner]

    def end_idle(self) -> None:
        for session in filter(self._is_idle, self.sessions):
            session.end("It was idle.")

    async def _wait_in_queue(self, owner: Owner) -> Session | None:
        arrived = time.monotonic()
        self._queued += 1
        try:
            async with self._queue:
                while not (session := self.of(owner) or self._assign(owner, displace=True)):
                    if not all(each.settled.is_set() for each in self.sessions):
                        self._queue_moved = time.monotonic()  # Their calls have yet to begin.
                    if time.monotonic() - max(arrived, self._queue_moved) >= QUEUE_SECONDS:
                        return None
                    await asyncio.sleep(_QUEUE_POLL_SECONDS)
                self._queue_moved = time.monotonic()
                return session
        finally:
            self._queued -= 1

    def _assign(self, owner: Owner, displace: bool) -> Session | None:
        if not self._make_room(owner, displace):
            return None
        if owner.identity or (spare := self.of(None)) is None:  # The spare began with nobody's credentials.
            return self.open(owner)
        spare.owner, self._by_owner[owner] = owner, self._by_owner.pop(None)
        return spare

    def _make_room(self, wanting: Owner, displace: bool) -> bool:
        """An agent gets one more session while it has fewer than are free. Past that, it gives up one of its own."""
        self.end_idle()
        in_use = self._in_use()
        own = [each for owner, each in in_use if owner.party == wanting.party]
        if len(own) < self._most - len(in_use):
            return True
        if not displace:
            return False
        if own:
            if not (resting := [each for each in own if not each.calls]):
                raise NoSession(
                    f"your other runs are using your whole share of sessions with {self._name} (max_sessions)"
                )
        else:
            rested_by = self._clock.monotonic() - MIN_REST_SECONDS
            if not (resting := [each for _, each in in_use if not each.calls and each.last_used <= rested_by]):
                return False
        min(resting, key=lambda each: (each.is_watching, each.last_used)).end("It made room for another session.")
        return True

    def _in_use(self) -> list[tuple[Owner, Session]]:
        return [(owner, each) for owner, each in self._by_owner.items() if owner and each.problem is None]

    def _is_idle(self, session: Session) -> bool:
        if session.owner is None or session.calls:
            return False
        return self._clock.monotonic() - session.last_used >= self._settings.session_idle and not session.is_watching
