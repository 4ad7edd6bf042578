"""Credentials for what an MCP session sends by itself: its handshake, lists, streams and answers."""

import time
from contextlib import suppress

from aiohttp import ClientResponse
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.errors import Unavailable
from callgate_gateway.upstreams.credentials import AUTHORIZATION, Credentials
from callgate_gateway.upstreams.credentials.errors import NoToken
from callgate_gateway.upstreams.credentials.identity import Identity
from callgate_gateway.upstreams.delivery import Attempt, Fault, Requester
from callgate_gateway.upstreams.mcp.channel import ChannelError


class SessionRequests:
    """A session of no user has the gateway's own token, if there is one, and never borrows a user's."""

    def __init__(self, pool: Requester, credentials: Credentials, identity: Identity | None) -> None:
        self.identity = identity
        self.refusal: int | None = None  # The last status, if it turned the credentials down. 0 if there were none.
        self._pool = pool
        self._oauth = credentials.oauth if identity or not credentials.per_user else None
        self._token: str | None = None
        self._sign_in: str | None = None  # The one with which it began.
        self._checked: str | None = None  # A header that is known to be of that sign-in.

    async def is_same_sign_in(self, authorization: str | None) -> bool:
        """What the server keeps for one account must not reach the next. Raises NoToken or Unavailable."""
        if not (self._oauth and self.identity) or (authorization and authorization == self._checked):
            return True
        sign_in = await self._oauth.sign_in_id(self.identity.user)
        if self._sign_in not in (None, sign_in):
            return False
        self._sign_in, self._checked = sign_in, authorization
        return True

    async def request(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | None, attempt: Attempt
    ) -> ClientResponse:
        if attempt.identity:  # A call brings its own, and the sender renews them.
            return await self._pool.request(method, url, headers, body, attempt)
        headers = headers.copy()
        headers.update(self.identity.headers if self.identity else {})
        # When a session ends the store may be closed. An expired JWT would be refused, and the user's next held back.
        jwt = self.identity.jwt if self.identity else None
        may_renew = self._token is None or (method != "DELETE" and not (jwt and jwt.expires <= time.time()))
        if self._oauth:
            if may_renew:
                try:
                    token = await self._oauth.token(self.identity)
                    if not await self.is_same_sign_in(f"Bearer {token}"):
                        raise NoToken("its user has signed in again")
                    self._token = token
                except (NoToken, Unavailable) as error:
                    self.refusal = 0
                    raise ChannelError(f"There is no token for it: {error}.", Fault.NO_SESSION) from None
            headers[AUTHORIZATION] = f"Bearer {self._token}"
        response = await self._pool.request(method, url, headers, body, attempt)
        if response.status == 401 and self._oauth and may_renew and self.refusal != 401:
            with suppress(NoToken, Unavailable):
                self._token = await self._oauth.token(self.identity, rejected=self._token)
                response.close()
                headers[AUTHORIZATION], attempt.sent = f"Bearer {self._token}", False
                response = await self._pool.request(method, url, headers, body, attempt)
        self.refusal = response.status if response.status in (401, 403) else None
        return response
