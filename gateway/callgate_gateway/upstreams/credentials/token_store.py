"""One upstream's tokens in the gateway's store: encrypted, each bound to its key, and listed by user."""

import time
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import msgspec
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from mcp.client.oauth import StoreKey

from callgate_gateway.core.sealing import derive_key, seal, unseal
from callgate_gateway.store.protocol import FOREVER, Transaction
from callgate_gateway.upstreams.credentials.identity import digest_of
from callgate_gateway.upstreams.credentials.vault import Vault, note_upstream

KEEP_SECONDS = 90 * 86_400  # Since it was last renewed.

_FORMER_KEYS = 16
_SHARDS = 64  # The store cannot list its keys. Many small lists keep each renewal's write small.


class Listed(msgspec.Struct, array_like=True):
    user_id: str
    account: str | None
    since: float
    renewed: float
    expires: float


class _Tokens(msgspec.Struct):
    access_token: str
    refresh_token: str | None = None


class _Value(msgspec.Struct):
    tokens: _Tokens | None = None


def _key(secret: str) -> bytes:
    return derive_key(secret, b"callgate stored tokens")


_cipher = lru_cache(maxsize=256)(AESGCM)


class TokenStore:
    """The SDK's `OAuthStore`. A value that no key opens counts as absent, so its user signs in again."""

    def __init__(self, upstream: str, vault: Vault, client_secrets: Callable[[], Sequence[str]] = tuple) -> None:
        self._upstream, self._vault, self._client_secrets = upstream, vault, client_secrets
        self._prefix = f"oauth:{upstream}:"
        self._shared_keys: list[bytes] = []
        self._keys_saved = 0.0

    async def get(self, key: StoreKey, /) -> str | None:
        name, ciphers = f"{self._prefix}{key}", await self._ciphers()

        def body(txn: Transaction) -> str | None:
            value, is_current = _open(txn.get(name), name, ciphers)
            if value and not is_current and key.kind == "tokens":  # The others soon expire.
                # It must not outlast its listing, or it could be used and not revoked.
                listed = self._listed(txn, self._shard(key.context.user_id)).get(name) if key.context else None
                if listed:
                    txn.put(name, _seal(value, name, ciphers[0]), listed.expires - txn.now)
            return value

        value = await self._vault.transact(body)
        self._note(value)
        return value

    async def compare_and_set(self, key: StoreKey, expected: str | None, value: str | None, ttl: int | None, /) -> bool:
        name, ciphers, has_tokens = f"{self._prefix}{key}", await self._ciphers(), self._note(value)

        def body(txn: Transaction) -> bool:
            if _open(txn.get(name), name, ciphers)[0] != expected:
                return False
            txn.put(name, None if value is None else _seal(value, name, ciphers[0]), ttl or KEEP_SECONDS)
            if key.context and (has_tokens or value is None):
                listed = self._listed(txn, shard := self._shard(key.context.user_id))
                since = listed.pop(name).since if name in listed else txn.now
                if has_tokens:
                    note_upstream(txn, self._upstream)
                    times = since, txn.now, txn.now + (ttl or KEEP_SECONDS)
                    listed[name] = Listed(key.context.user_id, key.context.account, *times)
                txn.put(shard, msgspec.json.encode(listed), KEEP_SECONDS)
            return True

        return await self._vault.transact(body, sync=True)

    async def listed(self, user_id: str | None = None) -> list[Listed]:
        shards = [self._shard(user_id)] if user_id else [f"{self._prefix}users:{each}" for each in range(_SHARDS)]
        found: list[Listed] = []
        for shard in shards:  # One at a time, so that thousands hold up no call.
            found += (await self._vault.transact(partial(self._listed, shard=shard))).values()
        return [each for each in found if user_id in (None, each.user_id)]

    async def latest(self) -> list[Listed]:
        """One for each user, in their order."""
        by_user = {each.user_id: each for each in sorted(await self.listed(), key=lambda each: each.renewed)}
        return [each for _, each in sorted(by_user.items())]

    async def delete_all(self, user_id: str) -> None:
        """Also what was stored under earlier settings."""

        def body(txn: Transaction) -> None:
            listed = self._listed(txn, shard := self._shard(user_id))
            for name in [name for name, each in listed.items() if each.user_id == user_id]:
                txn.delete(name)
                del listed[name]
            txn.put(shard, msgspec.json.encode(listed), KEEP_SECONDS)

        await self._vault.transact(body, sync=True)

    async def remember(self, what: str, value: str | None = None) -> str | None:
        """The first value that was given, which is no secret."""
        name = f"{self._prefix}{what}"

        def body(txn: Transaction) -> str | None:
            if (stored := txn.get(name)) is None and value:
                txn.put(name, value.encode(), FOREVER)
            return stored.decode() if stored else value

        return await self._vault.transact(body)

    async def _ciphers(self) -> list[AESGCM]:
        """The first encrypts. The default key stays among them, so that setting `token_key` signs nobody out."""
        vault = self._vault
        await vault.opened()
        defaults = await self._client_keys() if vault.shared else [_key(vault.local_key)]
        return [*map(_cipher, (*map(_key, vault.keys), *defaults))]

    async def _client_keys(self) -> list[bytes]:
        """That of the client's secret, then those of its former ones, which each replica keeps under its own key."""
        current = [*map(_key, self._client_secrets())]
        is_fresh = self._shared_keys[:1] == current and time.monotonic() < self._keys_saved + KEEP_SECONDS / 90
        if not current or is_fresh:
            return current and self._shared_keys
        name, own = f"{self._prefix}keys:{digest_of(self._vault.local_key)}", _cipher(_key(self._vault.local_key))

        def body(txn: Transaction) -> list[bytes]:
            former = map(bytes.fromhex, (_open(txn.get(name), name, [own])[0] or "").split())
            keys = [*dict.fromkeys([*current, *former])][: _FORMER_KEYS + 1]
            txn.put(name, _seal(" ".join(key.hex() for key in keys), name, own), KEEP_SECONDS)
            return keys

        self._shared_keys, self._keys_saved = await self._vault.transact(body, sync=True), time.monotonic()
        return self._shared_keys

    def _note(self, value: str | None) -> bool:
        """Gives its tokens to the scrubber, and says whether it has any."""
        if tokens := value and msgspec.json.decode(value, type=_Value).tokens:
            for token in filter(None, (tokens.access_token, tokens.refresh_token)):
                self._vault.issued.add(token)
        return bool(tokens)

    def _shard(self, user_id: str) -> str:
        return f"{self._prefix}users:{zlib.crc32(user_id.encode()) % _SHARDS}"

    def _listed(self, txn: Transaction, shard: str) -> dict[str, Listed]:
        listed = msgspec.json.decode(txn.get(shard) or b"{}", type=dict[str, Listed])
        return {name: each for name, each in listed.items() if each.expires > txn.now}


def _seal(value: str, name: str, cipher: AESGCM) -> bytes:
    return seal(value.encode(), name, cipher)


def _open(sealed: bytes | None, name: str, ciphers: list[AESGCM]) -> tuple[str | None, bool]:
    """The value, and whether the first cipher sealed it."""
    for cipher in ciphers:
        if sealed and (value := unseal(sealed, name, cipher)) is not None:
            return value.decode(), cipher is ciphers[0]
    return None, False
