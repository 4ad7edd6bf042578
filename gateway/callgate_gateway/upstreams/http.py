"""Plain HTTP services."""

import time
from base64 import b64encode
from collections.abc import Mapping
from math import ceil

import aiohttp
from aiohttp.hdrs import CONTENT_TYPE, RETRY_AFTER
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault, parse_retry_after
from callgate_gateway.upstreams.pool import USER_AGENT, Pool, read_body


class HttpUpstream:
    def __init__(self, url: str, headers: Mapping[str, str]) -> None:
        base = URL(url)
        self._scheme, self._authority, self._path = base.scheme, base.origin().raw_authority, base.raw_path.rstrip("/")
        self._query = base.raw_query_string
        self.fixed_query = list(base.query.items())
        self.headers = CIMultiDict(headers)
        if base.user or base.password:
            login = b64encode(f"{base.user or ''}:{base.password or ''}".encode()).decode()
            self.headers.setdefault("Authorization", f"Basic {login}")
        self._sent_headers = CIMultiDict({"User-Agent": USER_AGENT})
        self._sent_headers.update(self.headers)
        self._pool = Pool()

    async def send(self, attempt: Attempt) -> Delivery:
        request = attempt.request
        assert request
        query = f"{self._query}&{request.query}" if self._query and request.query else self._query or request.query
        url = URL.build(
            scheme=self._scheme,
            authority=self._authority,
            path=self._path + request.path,
            query_string=query,
            encoded=True,
        )
        headers = self._sent_headers
        if request.headers or attempt.headers:
            headers = headers.copy()
            headers.update(request.headers)
            headers.update(attempt.headers)
            headers.update(self.headers)
        try:
            response = await self._pool.request(request.method, url, headers, request.body, attempt)
            body = await read_body(response)
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            return Delivery(fault=Fault.DROPPED if attempt.sent else Fault.UNREACHABLE)
        retry_after = response.headers.get(RETRY_AFTER)
        wait = parse_retry_after(retry_after, time.time()) if retry_after else None
        content_type = response.headers.get(CONTENT_TYPE, "").encode("ascii", "replace").decode()
        reply = HttpReply(response.status, content_type, body or b"", None if wait is None else ceil(wait))
        if not 200 <= response.status < 300:
            return Delivery(reply, Fault.STATUS, wait)
        return Delivery(fault=Fault.TOO_LARGE) if body is None else Delivery(reply)

    async def close(self) -> None:
        await self._pool.close()
