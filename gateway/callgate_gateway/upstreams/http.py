"""Plain HTTP services."""

import time
from base64 import b64encode
from collections.abc import Mapping
from math import ceil

import aiohttp
from aiohttp.hdrs import CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core import response_headers
from callgate_gateway.core.network import Network
from callgate_gateway.core.network_errors import Unreachable
from callgate_gateway.core.result import HttpReply
from callgate_gateway.upstreams.delivery import Attempt, Delivery, Fault, parse_retry_after
from callgate_gateway.upstreams.pool import USER_AGENT, Pool, read_body
from callgate_registry.routes import HttpRequest

_FRAMING = {"content-type", "content-length", "transfer-encoding", "connection", "keep-alive", "date", "server"}
_REDIRECTS = (301, 302, 303, 307, 308)
_LEFT_OUT = "Some headers of the answer were too long or too many, and were left out."


class HttpUpstream:
    def __init__(self, url: str, headers: Mapping[str, str], network: Network | None = None) -> None:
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
        self._pool = Pool(network)

    @property
    def problem(self) -> str | None:
        return self._pool.problem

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
        except Unreachable as error:
            return Delivery(fault=Fault.UNREACHABLE, cause=str(error))
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError):
            return Delivery(fault=Fault.DROPPED if attempt.sent else Fault.UNREACHABLE)
        retry_after = response.headers.get(RETRY_AFTER)
        wait = parse_retry_after(retry_after, time.time()) if retry_after else None
        content_type = response.headers.get(CONTENT_TYPE, "").encode("ascii", "replace").decode()
        status, seconds = response.status, None if wait is None else ceil(wait)
        is_bare = request.method != "HEAD" and _FRAMING.issuperset(map(str.lower, response.headers))
        passed_on = {} if is_bare else self._passed_on(response, request, seconds, attempt.notes)
        reply = HttpReply(status, content_type, body or b"", seconds, passed_on)
        if 200 <= status < 300 or (status == 304 and request.method in ("GET", "HEAD")):
            return Delivery(reply, Fault.TOO_LARGE) if body is None else Delivery(reply)
        # Even a 303 is no proof that a write was made: it is also how a service asks for a sign-in.
        cause = f"It answered HTTP {status}, a redirect, which is not followed." if status in _REDIRECTS else ""
        return Delivery(reply, Fault.STATUS, wait, cause=cause)

    def _passed_on(
        self, response: aiohttp.ClientResponse, request: HttpRequest, retry_after: int | None, notes: list[str]
    ) -> dict[str, str]:
        received = response.headers
        chosen = response_headers.choose(received.items(), request.response_headers)
        if retry_after is not None and response.status < 400:  # An error has a field for it.
            chosen["retry-after"] = str(retry_after)
        if request.method == "HEAD" and CONTENT_ENCODING not in received:
            length = received.get(CONTENT_LENGTH, "")
            chosen |= {"content-length": length} if length.isascii() and length.isdigit() else {}
        if not chosen:
            return chosen
        kept = response_headers.bounded(chosen)
        if len(kept) < len(chosen) and _LEFT_OUT not in notes:
            notes.append(_LEFT_OUT)
        # The upstream's own query may be a key by any name, and is added to each request anyway.
        return response_headers.with_urls(kept, self._without_fixed_query) if self.fixed_query else kept

    def _without_fixed_query(self, url: str) -> str:
        return response_headers.without_parameters(url, lambda *pair: pair in self.fixed_query)

    async def close(self) -> None:
        await self._pool.close()
