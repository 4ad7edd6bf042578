"""Making one call in its caller's session, held to the definition that operators accepted."""

from collections.abc import Callable
from contextlib import suppress

from mcp.shared.exceptions import MCPError

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.credentials import AUTHORIZATION
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault
from callgate_gateway.upstreams.mcp.channel import ChannelError, log
from callgate_gateway.upstreams.mcp.listing import Listing, Pinned
from callgate_gateway.upstreams.mcp.owners import Owners
from callgate_gateway.upstreams.mcp.roots import RootsMissed
from callgate_gateway.upstreams.mcp.session import Session, SessionHistory
from callgate_gateway.upstreams.mcp.session_pool import NoSession, SessionPool

_RECORD_AGAIN_SECONDS = 86_400  # Well before the history forgets.
_MAX_CALLERS = 10_000


class Calls:
    def __init__(
        self,
        name: str,
        settings: UpstreamSettings,
        pool: SessionPool,
        owners: Owners,
        latest: Callable[[], Listing],
        clock: Clock,
        history: SessionHistory,
    ) -> None:
        """`latest` gives what the sessions offer between them."""
        self._name = name
        self._settings = settings
        self._pool = pool
        self._owners = owners
        self._latest = latest
        self._clock = clock
        self._history = history

    async def send(
        self, name: str, attempt: Attempt, pinned: bytes | None = None, method: str = "tools/call"
    ) -> Delivery:
        """Make a call once. Raises nothing but `CancelledError`, which also cancels the call at the server.

        `name` is a tool's, a prompt's or a resource's URI. `pinned` is the digest of the only definition under which
        the caller's session may serve it.
        """
        try:
            # A session may prove to be over only when it is used. Nothing was sent then, so the next one gets the call.
            for _ in range(2):
                authorization = attempt.headers.get(AUTHORIZATION)
                session = await self._owners.acquire(attempt.agent, attempt.run_id, attempt.identity, authorization)
                session.calls += 1
                try:
                    await session.settled.wait()
                    if session.listing is None:
                        break
                    delivery = await self._call(session, method, name, attempt, pinned)
                    if delivery and delivery.fault is Fault.OUT_OF_DATE and await _listed_again(session):
                        attempt.sent = False
                        delivery = await self._call(session, method, name, attempt, pinned)
                    if delivery:
                        return delivery
                finally:
                    session.calls -= 1
                    session.last_used = self._clock.monotonic()
                    if method == "tools/call":  # A server need not announce what a tool made.
                        session.expire_own_resources()
            refusal = session.requests.refusal if session.requests else None
            if refusal:  # The sender renews the token, or has its user sign in again.
                return Delivery(HttpReply(refusal, "", b""), Fault.STATUS)
            if refusal == 0 or any(other.is_up for other in self._pool.sessions):
                problem = (session.problem or "The server changed.").removesuffix(".")
                raise NoSession(f"no session with {self._name} could be started for you ({problem})")
            return Delivery(fault=Fault.UNREACHABLE, cause=session.problem or "")
        except NoSession as why:
            return Delivery(fault=Fault.NO_SESSION, cause=str(why))
        except ChannelError as error:
            return error.delivery
        except Exception as error:
            log.exception("%s: a call to %r failed unexpectedly", self._name, name)
            cause = f"The gateway met an unexpected {type(error).__name__}."
            return Delivery(fault=Fault.GARBLED if attempt.sent else Fault.UNREACHABLE, cause=cause)

    async def _call(
        self, session: Session, method: str, name: str, attempt: Attempt, pinned: bytes | None
    ) -> Delivery | None:
        """None if nothing was sent, and the caller needs another session."""
        channel = session.connection.channel
        if channel.stateful:
            if session.owner != self._owners.of(attempt.agent, attempt.run_id, attempt.identity):
                return None  # It was taken for stateless before its handshake.
            session.is_private = session.owner is not None
            await self._tell_of_restart(session, attempt)
        kind: Pinned = "prompts" if method == "prompts/get" else "tools"
        if pinned and session.listing and session.listing.digest(name, kind) != pinned:
            await self._hold_to_pin(session, kind, name, pinned)
        if session.problem:
            return None
        try:
            return await session.connection.call(method, name, attempt)
        except ChannelError as error:
            if error.delivery.fault is not Fault.UNREACHABLE:
                raise
            channel.lose(error.problem)
        except RootsMissed as missed:
            if session.problem is None:
                session.end("It reads roots only as it starts.")
                successor = self._pool.open(session.owner)
                successor.id = session.id  # Nothing was lost, so no caller is told of a restart.
                successor.last_used = self._clock.monotonic()
                successor.connection.roots.start_with(missed.roots)
        return None

    async def _hold_to_pin(self, session: Session, kind: Pinned, name: str, pinned: bytes) -> None:
        """Returns if the session has caught up with the pinned definition, or was ended so that the next can."""
        await _listed_again(session)
        offered = session.listing and session.listing.digest(name, kind)
        if offered == pinned or session.problem:
            return
        if offered is None:
            raise NoSession(f"your session with {self._name} does not offer it")
        if self._latest().digest(name, kind) != pinned or session.calls > 1:
            raise NoSession(f"its definition in your session with {self._name} is not the one that operators accepted")
        session.end(f"Its {kind} were out of date.")

    async def _tell_of_restart(self, session: Session, attempt: Attempt) -> None:
        caller, now = (attempt.agent, attempt.run_id), self._clock.monotonic()
        if caller in session.callers and now - session.callers[caller] < _RECORD_AGAIN_SECONDS:
            return
        # Each run that used an earlier session is told, and so is the first to use this one.
        whose = attempt.identity.principal if attempt.identity else ""
        keys = [f"session:{self._name}{whose}:{attempt.run_id}"]
        if self._settings.session != "run":
            keys.append(f"session:{self._name}{whose}")
        restarted = await self._history.record(attempt.agent, keys, session.id)
        if restarted is not None:
            if len(session.callers) >= _MAX_CALLERS:
                session.callers.clear()
            session.callers[caller] = now
        note = f"Your session with {self._name} has restarted. Whatever it held from your earlier calls is gone."
        if restarted and note not in attempt.notes:
            attempt.notes.append(note)


async def _listed_again(session: Session) -> bool:
    with suppress(ChannelError, MCPError):
        await session.list_again()
        return True
    return False
