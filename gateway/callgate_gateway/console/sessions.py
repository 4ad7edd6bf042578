"""Who is signed in. Sessions are in the store, so any replica can serve any page.

The cookie is a random secret, and the store has only its hash. A session holds no role: it points to the key or token
that opened it, which is checked against the files in force at every request. It does not outlive its key's removal.
"""

import hmac
import secrets
from typing import TYPE_CHECKING

import msgspec

from callgate_gateway.auth.identity import Operator, hash_key
from callgate_gateway.auth.tokens import BadToken
from callgate_gateway.pipeline.gateway import Gateway
from callgate_gateway.pipeline.operator_keys import key_id
from callgate_gateway.store.protocol import GLOBAL, Transaction

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

SESSION_SECONDS = 12 * 3600
TICKET_SECONDS = 3600
_NONCE = bytes(12)  # Each cookie's key seals one message.


class _Session(msgspec.Struct, omit_defaults=True):
    operator: str
    key_sha256: str = ""
    sealed_token: bytes = b""  # Only the cookie opens it, so a copy of the store gives no one a token.
    stamp: str = ""  # Its key's, when it began.


def form_token(cookie: str) -> str:
    return _derive(cookie, b"form").hex()


class Sessions:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def open(self, credential: str) -> str | None:
        """The new cookie, or None if this is no operator's key or token. Raises BadToken."""
        deployment, cookie = self._gateway.snapshots.snapshot.deployment, secrets.token_urlsafe(32)
        by_key = deployment.keyring.holder(credential)
        holder = by_key or await self._gateway.tokens.holder(credential, deployment.settings)
        if not isinstance(holder, Operator):
            return None
        key_sha256 = hash_key(credential) if by_key else ""
        stamp = await self._gateway.operator_keys.stamp(key_id(holder.name, key_sha256) if by_key else holder.role)
        if by_key:
            return await self._begin(cookie, _Session(holder.name, key_sha256, stamp=stamp))
        sealed = _cipher(cookie).encrypt(_NONCE, credential.encode(), None)
        return await self._begin(cookie, _Session(holder.name, sealed_token=sealed, stamp=stamp))

    async def issue_ticket(self, operator: str, key: str) -> str:
        """A secret that opens one session, for a link that must not hold the key."""
        ticket = secrets.token_urlsafe(24)
        stamp = await self._gateway.operator_keys.stamp(key_id(operator, hash_key(key)))
        await self._put(_entry("ticket", ticket), _Session(operator, hash_key(key), stamp=stamp), TICKET_SECONDS)
        return ticket

    async def redeem(self, ticket: str) -> str | None:
        session = await self._take(_entry("ticket", ticket))
        return await self._begin(secrets.token_urlsafe(32), session) if session else None

    async def operator(self, cookie: str) -> Operator | None:
        if not cookie:
            return None
        stored = await self._gateway.store.transact(GLOBAL, lambda txn: txn.get(_entry("session", cookie)))
        if stored is None:
            return None
        session, deployment = msgspec.json.decode(stored, type=_Session), self._gateway.snapshots.snapshot.deployment
        if session.key_sha256:
            holder = deployment.keyring.holder_of_hash(session.key_sha256)
        else:
            token = _cipher(cookie).decrypt(_NONCE, session.sealed_token, None).decode()
            try:
                holder = await self._gateway.tokens.holder(token, deployment.settings)
            except BadToken:
                return None
        if not isinstance(holder, Operator) or holder.name != session.operator:
            return None
        key = key_id(holder.name, session.key_sha256) if session.key_sha256 else holder.role
        return holder if await self._gateway.operator_keys.has_stamp(key, session.stamp) else None

    async def close(self, cookie: str) -> str | None:
        """Gives whose it was."""
        session = await self._take(_entry("session", cookie))
        return session.operator if session else None

    async def _begin(self, cookie: str, session: _Session) -> str:
        await self._put(_entry("session", cookie), session, SESSION_SECONDS)
        await self._gateway.events.record("sign_in", session.operator, {})
        return cookie

    async def _put(self, entry: str, session: _Session, seconds: float) -> None:
        await self._gateway.store.transact(GLOBAL, lambda txn: txn.put(entry, msgspec.json.encode(session), seconds))

    async def _take(self, entry: str) -> _Session | None:
        def body(txn: Transaction) -> bytes | None:
            if stored := txn.get(entry):
                txn.delete(entry)
            return stored

        stored = await self._gateway.store.transact(GLOBAL, body, sync=True)
        return msgspec.json.decode(stored, type=_Session) if stored else None


def _entry(kind: str, secret: str) -> str:
    return f"console-{kind}:{hash_key(secret)}"


def _derive(cookie: str, purpose: bytes) -> bytes:
    return hmac.digest(cookie.encode(), purpose, "sha256")


def _cipher(cookie: str) -> "AESGCM":
    from cryptography.hazmat.primitives.ciphers.aead import AESGCM

    return AESGCM(_derive(cookie, b"token"))
