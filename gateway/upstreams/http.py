"""Plain HTTP services."""

import time
from base64 import b64encode
from collections.abc import Mapping
from contextvars import ContextVar
from math import ceil
from typing import Any
from urllib.parse import parse_qsl

import aiohttp
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt, Delivery, Fault, HttpReply, parse_retry_after
from tool_registry.routes import CANNOT_BE_SET, HttpRequest, Unsendable

# Under the five seconds after which uvicorn and Node close an idle connection. A write sent just as they do is lost.
_IDLE_SECONDS = 4

_attempt: ContextVar[Attempt] = ContextVar("attempt")


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        connection = await super().connect(*args, **kwargs)
        _attempt.get().sent = True
        return connection


class HttpUpstream:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        base = URL(url)
        self._base = str(base.origin()) + base.raw_path.rstrip("/")
        self._query = base.raw_query_string
        self.fixed_query = list(base.query.items())
        self._fixed = {name.casefold() for name in base.query}
        self.headers = CIMultiDict(headers)
        if base.user or base.password:
            login = b64encode(f"{base.user or ''}:{base.password or ''}".encode()).decode()
            self.headers.setdefault("Authorization", f"Basic {login}")
        self._session = aiohttp.ClientSession(
            connector=_Connector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # A jar would share one agent's cookies with the next.
            timeout=aiohttp.ClientTimeout(),
            headers={"User-Agent": "callgate"},
        )
        # aiohttp silently sends a GET, PUT or DELETE again when a connection drops, and has no public switch.
        self._session._retry_connection = False

    def check(self, request: HttpRequest) -> None:
        """Raises Unsendable if an argument would compete with a parameter that the operator fixed."""
        for name, _ in parse_qsl(request.query, keep_blank_values=True) if self._fixed else ():
            if name.casefold() in self._fixed:
                raise Unsendable(name, CANNOT_BE_SET)

    async def send(self, request: HttpRequest, attempt: Attempt) -> Delivery:
        query = f"{self._query}&{request.query}" if self._query and request.query else self._query or request.query
        url = URL(f"{self._base}{request.path}?{query}" if query else self._base + request.path, encoded=True)
        headers = CIMultiDict(request.headers)
        headers.update(attempt.headers)
        headers.update(self.headers)
        _attempt.set(attempt)
        try:
            sending = self._session.request(
                request.method, url, data=request.body, headers=headers, allow_redirects=False
            )
            async with sending as response:
                body = await _read_body(response)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            return Delivery(fault=Fault.DROPPED if attempt.sent else Fault.UNREACHABLE)
        reply = HttpReply(
            response.status, response.headers.get("Content-Type", "").encode("ascii", "replace").decode(), body or b""
        )
        if (wait := parse_retry_after(response.headers.get("Retry-After"), time.time())) is not None:
            reply = HttpReply(reply.status, reply.content_type, reply.body, ceil(wait))
        if not 200 <= response.status < 300:
            return Delivery(reply, Fault.STATUS, wait)
        return Delivery(fault=Fault.TOO_LARGE) if body is None else Delivery(reply)

    async def close(self) -> None:
        await self._session.close()


async def _read_body(response: aiohttp.ClientResponse) -> bytes | None:
    """None once it is past the limit, which is counted after decompression."""
    chunks, size = [], 0
    while chunk := await response.content.readany():
        size += len(chunk)
        if size > MAX_RESULT_BYTES:
            response.close()
            return None
        chunks.append(chunk)
    return b"".join(chunks)
