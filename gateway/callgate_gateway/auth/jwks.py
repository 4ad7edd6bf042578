"""An identity provider's signing keys, fetched as they are needed."""

import asyncio
import logging
import math
from typing import Any, TypeVar
from urllib.parse import urlsplit

import httpx
import msgspec

from callgate_gateway.config.jwt import secure_url
from callgate_gateway.core.clock import Clock
from callgate_gateway.core.download import download

log = logging.getLogger("callgate")

REFRESH_SECONDS = 300
RETRY_SECONDS = 10
FETCH_SECONDS = 5
MAX_DOCUMENT_BYTES = 1 << 20

Jwk = dict[str, Any]
Document = TypeVar("Document")


class _Metadata(msgspec.Struct):
    issuer: str
    jwks_uri: str


class _Keys(msgspec.Struct):
    keys: list[Jwk]


class KeySet:
    def __init__(self, issuer: str, url: str | None, clock: Clock) -> None:
        self.source = issuer, url
        self._clock = clock
        self._keys: list[Jwk] = []
        self._fetched = self._tried = -math.inf
        self._failing = False
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, key_id: str | None, grace_seconds: float) -> list[Jwk] | None:
        """The keys with this id, or all of them for no id. None if the provider cannot say."""
        age = self._clock.monotonic() - self._fetched
        known = self._matching(key_id) if age < REFRESH_SECONDS + grace_seconds else []
        if known and age < REFRESH_SECONDS:
            return known
        if not self._fetching and self._clock.monotonic() - self._tried >= RETRY_SECONDS:
            self._fetching = asyncio.create_task(self._refresh())
        # Steady traffic never waits for a refresh. After a lull it does, or a key long withdrawn would get a call in.
        if known and (self._failing or age < 2 * REFRESH_SECONDS):
            return known
        if self._fetching:
            await asyncio.wait([self._fetching])  # A waiter that is cancelled leaves the fetch to the others.
        return (known or None) if self._failing else self._matching(key_id)

    def close(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    def _matching(self, key_id: str | None) -> list[Jwk]:
        return [key for key in self._keys if key_id is None or key.get("kid") == key_id]

    async def _refresh(self) -> None:
        keys = None
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                keys = await _fetch_keys(*self.source)
        except (TimeoutError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
            log.warning("The keys of %s could not be fetched: %s", self.source[0], str(error) or type(error).__name__)
        finally:
            self._fetching, self._failing, self._tried = None, keys is None, self._clock.monotonic()
            if keys is not None:
                self._keys, self._fetched = keys, self._tried


async def _fetch_keys(issuer: str, url: str | None) -> list[Jwk]:
    found = await _get(url or await _discover(issuer), _Keys)
    if found is None:
        raise ValueError("the key set was not found")
    # A key whose private part, `d`, has been published proves nothing.
    return [key for key in found.keys if key.get("use", "sig") == "sig" and "d" not in key]


async def _discover(issuer: str) -> str:
    """By OpenID Connect Discovery, or else RFC 8414."""
    base = urlsplit(issuer.rstrip("/"))
    paths = f"{base.path}/.well-known/openid-configuration", f"/.well-known/oauth-authorization-server{base.path}"
    for path in paths:
        if metadata := await _get(base._replace(path=path).geturl(), _Metadata):
            if metadata.issuer != issuer:
                raise ValueError(f"its metadata names another issuer, {metadata.issuer[:200]!r}")
            try:
                return secure_url(metadata.jwks_uri)
            except ValueError as error:
                raise ValueError(f"its jwks_uri {error}") from None
    raise ValueError("it publishes no metadata; set jwks_url")


async def _get(url: str, form: type[Document]) -> Document | None:
    status, content = await download(url, MAX_DOCUMENT_BYTES)
    if status == 404:
        return None
    if status != 200:
        raise ValueError(f"the answer was HTTP {status}")
    if len(content) > MAX_DOCUMENT_BYTES:
        raise ValueError(f"the answer is over {MAX_DOCUMENT_BYTES >> 20} MiB")
    return msgspec.json.decode(content, type=form)
