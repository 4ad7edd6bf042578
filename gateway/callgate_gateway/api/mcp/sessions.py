"""What clients of the revisions before 2026-07-28 expect of a session, from a gateway that keeps none.

A session id only tells one of an agent's clients from another, and carries what that client said it can answer.
It proves nothing and need not be known: everything here is looked up by the agent as well.
"""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from callgate_gateway.api.mcp.held_calls import HeldCalls
from callgate_gateway.api.mcp.legacy_call import LegacyCall
from callgate_gateway.api.mcp.replies import Reply
from callgate_gateway.api.mcp.round_trips import ANSWERABLE, SHOWS_APPS, answerable
from callgate_gateway.api.requests import header

SESSION_HEADER = "mcp-session-id"
MAX_SESSION_ID_CHARS = 200
MAX_LOG_LEVELS = 10_000

_APPS = "ui"


@dataclass(frozen=True)
class Session:
    agent: str
    id: str

    @classmethod
    def of(cls, request: Request) -> "Session | None":
        given = header(request, SESSION_HEADER.encode()) or ""
        return cls(request.scope["state"]["agent"].name, given) if 0 < len(given) <= MAX_SESSION_ID_CHARS else None

    @property
    def capabilities(self) -> dict[str, Any]:
        groups = (group.split(".") for group in self.id.split("~")[1:])
        declared = {name: dict.fromkeys(refinements) for name, *refinements in groups}
        return answerable(declared | SHOWS_APPS if _APPS in declared else declared)


def mint_session_id(capabilities: object) -> str:
    """Such as `5f0c…~elicitation.form~roots`."""
    declared = answerable(capabilities).items()
    groups = (".".join([name, *refinements]) if name in ANSWERABLE else _APPS for name, refinements in declared)
    return "~".join([secrets.token_hex(16), *groups])


class Sessions:
    """What this replica holds for them: calls in flight, and the log levels that were last asked of it."""

    def __init__(self) -> None:
        self.held = HeldCalls()  # Modern clients' calls, which need a replica's memory only for a legacy server's sake.
        self._calls: dict[Session | None, list[LegacyCall]] = {}
        self._log_levels: dict[Session | None, str] = {}
        self._streams: dict[Session | None, Reply] = {}
        self._closed = False

    @contextmanager
    def holding(self, session: Session | None, call: LegacyCall) -> Iterator[None]:
        calls = self._calls.setdefault(session, [])
        calls.append(call)
        if self._closed:
            call.stop_asking()
        try:
            yield
        finally:
            calls.remove(call)
            if not calls:
                del self._calls[session]

    @contextmanager
    def streaming(self, session: Session | None, reply: Reply) -> Iterator[None]:
        """While its GET stream is open."""
        self._streams[session] = reply
        try:
            yield
        finally:
            if self._streams.get(session) is reply:
                del self._streams[session]

    async def notify(self, session: Session | None, notification: dict[str, Any]) -> None:
        """Of something that follows from a call which has ended. It is lost if no stream is open."""
        if session and (stream := self._streams.get(session)):
            await stream.notify(notification)

    def cancel(self, session: Session | None, request_id: object) -> None:
        for call in self._calls_of(session):
            if call.request_id == request_id:
                call.cancel()

    def answer(self, session: Session | None, response: dict[str, Any]) -> bool:
        """Whether a call was waiting for it."""
        return any(call.take_answer(response) for call in self._calls_of(session))

    def log_level(self, session: Session | None) -> str | None:
        return self._log_levels.get(session)

    def listens(self, session: Session | None) -> bool:
        """Whether its client would take a tool's questions or its log."""
        return session is not None and bool(session.capabilities or self.log_level(session))

    def set_log_level(self, session: Session | None, level: str) -> None:
        if session:
            self._log_levels.pop(session, None)
            self._log_levels[session] = level
            if len(self._log_levels) > MAX_LOG_LEVELS:
                del self._log_levels[next(iter(self._log_levels))]

    def end(self, session: Session) -> None:
        """Its client has said that it is done."""
        self._log_levels.pop(session, None)
        for call in self._calls_of(session):
            call.cancel()

    def close(self) -> None:
        self._closed = True
        self.held.close()
        for calls in self._calls.values():
            for call in calls:
                call.stop_asking()

    def _calls_of(self, session: Session | None) -> list[LegacyCall]:
        # With no session, a request id could be any client's.
        return self._calls.get(session, []) if session else []
