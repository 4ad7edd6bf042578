"""Fetching an OpenAPI document and the files that it refers to, again and again. No message names a URL."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar
from urllib.parse import quote

import httpx
from yarl import URL

from callgate_gateway.core.download import describe_httpx_error, new_client
from callgate_gateway.core.errors import Unavailable
from callgate_gateway.core.network import Network
from callgate_gateway.upstreams.credentials.errors import NoToken
from callgate_registry.openapi import MAX_DOCUMENT_BYTES, BadDocument
from callgate_registry.openapi.references import MAX_TOTAL_BYTES, Folder, NoFile

if TYPE_CHECKING:
    from callgate_gateway.upstreams.credentials.oauth import OAuthClient

FETCH_SECONDS = 30.0
READING_SECONDS = 300.0  # For all the files together.
_AT_ONCE = 8
_CONDITIONS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
_GONE = (404, 410)
_DOCUMENT = ""  # Its name among the files.

T = TypeVar("T")


@dataclass(frozen=True)
class _File:
    content: bytes = b""
    fault: str | None = None
    status: int = field(default=0, compare=False)  # Of an answer that was a refusal.
    conditions: Mapping[str, str] = field(default_factory=dict, compare=False)


class RemoteDocument:
    def __init__(
        self, address: str, headers: Mapping[str, str], network: Network, oauth: "OAuthClient | None" = None
    ) -> None:
        self._address = address
        self._plain_address = str(URL(address).with_query(None).with_fragment(None))
        self._headers = headers
        self._network = network
        self._oauth = oauth
        self._token: str | None = None
        self._files: dict[str, _File] = {}  # As the last good reading found them.

    async def read(self, use: Callable[[bytes, Folder], T]) -> T | None:
        """What `use`, run in a thread, makes of it. None if nothing has changed. Raises BadDocument."""
        try:
            async with asyncio.timeout(READING_SECONDS), await new_client(self._address, self._network) as client:
                files = await self._fetch_known(client)
                if files == self._files:
                    self._files = files
                    return None
                return await self._use(client, files, use)
        except TimeoutError:
            raise BadDocument(f"did not arrive with all its files within {READING_SECONDS:.0f} s") from None
        except OSError as error:
            raise BadDocument(self._why(error)) from None

    def _why(self, error: Exception) -> str:
        return f"could not be fetched. {describe_httpx_error(error, self._address, self._network)}"

    async def _fetch_known(self, client: httpx.AsyncClient) -> dict[str, _File]:
        files = {_DOCUMENT: await self._fetch(client, _DOCUMENT)}
        # No token until one is asked for, so that a public document does not depend on the issuer.
        if files[_DOCUMENT].status == 401 and self._oauth:
            try:
                self._token = await self._oauth.token(None, rejected=self._token)
            except (NoToken, Unavailable) as error:
                raise BadDocument(f"could not be fetched, because {error}") from None
            files[_DOCUMENT] = await self._fetch(client, _DOCUMENT)
        if fault := files[_DOCUMENT].fault:
            raise BadDocument(fault)
        names, size = [name for name in self._files if name != _DOCUMENT], 0
        for start in range(0, len(names), _AT_ONCE):
            batch = names[start : start + _AT_ONCE]
            fetched = await asyncio.gather(*(self._fetch(client, name) for name in batch))
            for name, file in zip(batch, fetched, strict=True):
                if file.fault and file.status not in _GONE and not self._files[name].fault:
                    raise BadDocument(f"refers to {quote(name)}, which {file.fault}")
                files[name] = file
                size += len(file.content)
            if size > MAX_TOTAL_BYTES:
                break  # The import stops at the same limit, and names what it leaves out.
        return files

    async def _use(self, client: httpx.AsyncClient, files: dict[str, _File], use: Callable[[bytes, Folder], T]) -> T:
        loop, used, has_ended = asyncio.get_running_loop(), {_DOCUMENT: files[_DOCUMENT]}, False

        def read(name: str) -> bytes:
            if has_ended:  # A thread cannot be cancelled.
                raise BadDocument("is no longer wanted")
            if name not in files:
                fetching = asyncio.run_coroutine_threadsafe(self._fetch(client, name), loop)
                files[name] = fetching.result(FETCH_SECONDS * 2)
            used[name] = file = files[name]
            if file.fault:
                raise NoFile(file.fault)
            return file.content

        try:
            result = await asyncio.to_thread(use, files[_DOCUMENT].content, Folder(self._plain_address, read))
        finally:
            has_ended = True
        self._files = used
        return result

    async def _fetch(self, client: httpx.AsyncClient, name: str) -> _File:
        """No redirect is followed, since it could carry the headers elsewhere."""
        address = f"{self._plain_address.rpartition('/')[0]}/{quote(name)}" if name else self._address
        known = self._files.get(name, _File())
        headers = httpx.Headers({"User-Agent": "callgate"}, encoding="utf-8")
        # Uncompressed, so that the limit bounds memory too.
        headers.update({**self._headers, **known.conditions, "Accept-Encoding": "identity"})
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            async with asyncio.timeout(FETCH_SECONDS), client.stream("GET", address, headers=headers) as response:
                if response.status_code == 304 and known.conditions:
                    await response.aread()  # It has no body. Reading to the end keeps the connection.
                    return known
                return await _received(response)
        except TimeoutError:
            return _File(fault=f"did not arrive within {FETCH_SECONDS:.0f} s")
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            return _File(fault=self._why(error))


async def _received(response: httpx.Response) -> _File:
    if (status := response.status_code) != 200:
        return _File(fault=f"could not be fetched: the answer was HTTP {status}", status=status)
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > MAX_DOCUMENT_BYTES:
            break
    conditions = {asked: response.headers[given] for given, asked in _CONDITIONS.items() if given in response.headers}
    # A date tells apart no two edits within a second, so it is used only where there is no tag.
    return _File(bytes(content), conditions=dict(list(conditions.items())[:1]))
