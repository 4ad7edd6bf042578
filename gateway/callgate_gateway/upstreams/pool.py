"""The connections to one upstream, for plain HTTP and for MCP."""

from collections.abc import Awaitable, Mapping
from contextvars import ContextVar
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt

# Under the five seconds after which uvicorn and Node close an idle connection. A write sent just as they do is lost.
_IDLE_SECONDS = 4

_attempt: ContextVar[Attempt] = ContextVar("attempt")


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        _attempt.get().sent = True
        return connection


class Pool:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=_Connector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # A jar would share one agent's cookies with the next.
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": "callgate"},
        )
        # aiohttp silently sends a GET, PUT or DELETE again when a connection drops, and has no public switch.
        self._session._retry_connection = False

    def request(
        self, method: str, url: URL, headers: Mapping[str, str], body: bytes | None, attempt: Attempt
    ) -> Awaitable[aiohttp.ClientResponse]:
        """Marks the attempt as sent once it has a connection. Await it at once."""
        _attempt.set(attempt)
        return self._session.request(method, url, data=body, headers=headers, allow_redirects=False)

    async def close(self) -> None:
        await self._session.close()


async def read_body(response: aiohttp.ClientResponse) -> bytes | None:
    """None once it is past the limit, which is counted after decompression."""
    chunks, size = [], 0
    try:
        while chunk := await response.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_RESULT_BYTES:
                return None
    finally:
        if not response.closed:
            response.close()  # It has more to say, so its connection cannot be used again.
    return b"".join(chunks)
