"""Which callers share a session, and when a user's session must end with their token."""

from callgate_gateway.config.settings import UpstreamSettings
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.upstreams.credentials.errors import NoToken
from callgate_gateway.upstreams.credentials.identity import Identity
from callgate_gateway.upstreams.mcp.session import Owner, Session
from callgate_gateway.upstreams.mcp.session_pool import NoSession, SessionPool


class Owners:
    def __init__(self, name: str, settings: UpstreamSettings, pool: SessionPool, *, per_user: bool) -> None:
        self.stateful = bool(settings.mcp and settings.mcp.command)  # As the last handshake showed.
        self.per_user = per_user
        self._name = name
        self._settings = settings
        self._pool = pool

    def of(self, agent: str, run_id: str, identity: Identity | None) -> Owner | None:
        scope = self._settings.session if self.stateful else "shared"
        if scope == "shared":
            return Owner("", None, identity) if self.per_user and identity else None
        told = self.per_user or self._settings.caller_headers
        return Owner(agent, run_id if scope == "run" else None, identity if told else None)

    async def acquire(
        self,
        agent: str,
        run_id: str,
        identity: Identity | None,
        authorization: str | None = None,
        *,
        displace: bool = True,
    ) -> Session:
        owner = self.of(agent, run_id, identity)
        if owner and owner.identity and (held := self._pool.of(owner)) and held.requests:
            held.requests.identity = identity  # With the caller's latest JWT.
            try:
                if not await held.requests.is_same_sign_in(authorization):
                    _retire(held)
            except (NoToken, Unavailable) as error:
                raise NoSession(f"your session with {self._name} could not be checked ({error})") from None
        return self._pool.of(owner) or await self._pool.acquire(owner, displace=displace)

    def revoke(self, user: str) -> None:
        for session in self._pool.sessions:
            identity = session.owner.identity if session.owner else None
            if self.per_user and identity and identity.user == user:
                _retire(session)


def _retire(session: Session) -> None:
    """A lost channel takes no new calls, and lets those in flight finish."""
    if session.requests:
        session.requests.refusal = 0  # Its end says nothing of the server.
    (session.connection.channel.lose if session.calls else session.end)("Its user's token was withdrawn.")
