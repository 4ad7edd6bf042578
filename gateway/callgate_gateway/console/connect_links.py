"""The links that ask a person to connect their account, and the sign-ins that are under way.

A link only names an upstream and a user. Both kinds are in the store, so any replica can take the next step.
"""

import secrets

import msgspec
from yarl import URL

from callgate_gateway.auth.identity import hash_key
from callgate_gateway.console.browser import link
from callgate_gateway.core.call import Call
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.store.protocol import GLOBAL, Transaction

LINK_SECONDS = 3600
VISIT_SECONDS = 1800


class Wanted(msgspec.Struct, frozen=True):
    """Whose token is wanted, and for what."""

    upstream: str
    user: str
    link_id: str
    expires: float


class ConnectLinks:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self.listening_on = ""  # Set once the socket is bound.

    @property
    def public_url(self) -> str:
        """Never from a request, whose Host header would choose where people type their keys."""
        settings = self._gateway.snapshots.snapshot.deployment.settings
        if given := settings.public_url or (settings.jwt and settings.jwt.public_url):
            return given
        url = URL(self.listening_on)
        return str(url.with_host("localhost") if url.host in ("0.0.0.0", "::") else url)

    async def link_for(self, _: Call, upstream: str, user: str) -> str:
        """Asking again prolongs the same link, so an agent in a loop cannot fill the store."""
        latest, expires = _entry("user", f"{upstream}/{user}"), self._gateway.clock.now() + LINK_SECONDS

        def body(txn: Transaction) -> str:
            link_id = (txn.get(latest) or b"").decode() or secrets.token_hex(12)
            txn.put(latest, link_id.encode(), LINK_SECONDS)
            txn.put(
                _entry("link", link_id), msgspec.json.encode(Wanted(upstream, user, link_id, expires)), LINK_SECONDS
            )
            return link_id

        link_id = await self._gateway.store.transact(GLOBAL, body)
        return self.public_url + link(f"/connect/{link_id}")

    async def of_link(self, link_id: str) -> Wanted | None:
        return await self._current(_entry("link", link_id))

    async def begin_visit(self, cookie: str, wanted: Wanted) -> None:
        """For a browser whose visitor has shown that they are that user."""
        visit = msgspec.json.encode(msgspec.structs.replace(wanted, expires=self._gateway.clock.now() + VISIT_SECONDS))
        await self._gateway.store.transact(GLOBAL, lambda txn: txn.put(_entry("visit", cookie), visit, VISIT_SECONDS))

    async def of_visit(self, cookie: str) -> Wanted | None:
        return await self._current(_entry("visit", cookie))

    async def end_visit(self, cookie: str) -> None:
        await self._gateway.store.transact(GLOBAL, lambda txn: txn.delete(_entry("visit", cookie)))

    async def _current(self, entry: str) -> Wanted | None:
        stored = await self._gateway.store.transact(GLOBAL, lambda txn: txn.get(entry))
        wanted = msgspec.json.decode(stored, type=Wanted) if stored else None
        return wanted if wanted and wanted.expires > self._gateway.clock.now() else None


def _entry(kind: str, name: str) -> str:
    return f"connect-{kind}:{hash_key(name)}"
