"""The connections to one upstream, for plain HTTP and for MCP."""

import asyncio
import logging
from functools import partial
from typing import Any, NoReturn, cast

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from callgate_gateway.core.network import Network, proxy_login
from callgate_gateway.core.network_errors import (
    Unreachable,
    certificate_refusal,
    describe_network_error,
    proxy_refusal,
)
from callgate_gateway.upstreams.bodiless import TolerantHandler
from callgate_gateway.upstreams.delivery import MAX_RESULT_BYTES, Attempt

log = logging.getLogger("callgate.upstream")

# Under the five seconds after which uvicorn and Node close an idle connection. A write sent just as they do is lost.
_IDLE_SECONDS = 4
_MAX_HEADER_BYTES = 256 << 10
_MAX_HEADERS = 2048
ACCEPTANCE_SECONDS = 0.5
_POLL_SECONDS = 0.002

USER_AGENT = "callgate"
_NO_TIMEOUT = aiohttp.ClientTimeout()  # The sender owns the deadline.


class _Handler(TolerantHandler):
    refusal: str | None = None  # Of our certificate. aiohttp would replace the alert with the failure of a later write.

    def connection_lost(self, exc: BaseException | None) -> None:
        self.refusal = certificate_refusal(exc) if exc else None
        super().connection_lost(exc)


class Pool:
    """Uses aiohttp below its session, which would keep cookies, follow redirects and silently resend a request.

    All its requests go to one origin.
    """

    def __init__(self, network: Network | None = None) -> None:
        self.problem: str | None = None  # Why the last request did not get there.
        self._network = network or Network()
        self._loop = asyncio.get_running_loop()
        self._connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS)
        # aiohttp has no public way to choose it.
        self._connector._factory = partial(_Handler, loop=self._loop)  # type: ignore[assignment]
        self._is_direct = False  # Known to need neither a proxy nor TLS files.
        self._proxy: URL | None = None
        self._accepted: object = False  # The TLS settings with which the server last let us in.

    async def request(
        self, method: str, url: URL, headers: CIMultiDict[str], body: bytes | None, attempt: Attempt
    ) -> aiohttp.ClientResponse:
        """Raises Unreachable if the server provably got no request."""
        try:
            request = aiohttp.ClientRequest(
                method,
                url,
                headers=headers,
                data=body,
                loop=self._loop,
                skip_auto_headers=("Content-Type",) if body is None and method != "GET" else None,
                **({} if self._is_direct else self._route(url)),
            )
            if self._proxy:
                _address_to_proxy(request, self._proxy)
            connection = await self._connector.connect(request, [], _NO_TIMEOUT)
        except (aiohttp.ClientError, OSError) as error:
            self._fail(describe_connect_error(error, self._proxy), attempt)
        except asyncio.CancelledError:
            if attempt.request:  # An MCP server's state is judged by its sessions.
                self._note(f"The connection {'through the proxy' if self._proxy else 'to the server'} timed out.")
            raise
        response, protocol = None, cast(_Handler, connection.protocol)
        try:
            protocol.set_response_params(
                skip_payload=method == "HEAD",
                read_until_eof=True,
                max_line_size=_MAX_HEADER_BYTES,
                max_field_size=_MAX_HEADER_BYTES,
                max_headers=_MAX_HEADERS,
            )
            if self._network.has_tls_files and request.ssl is not self._accepted:
                await self._await_acceptance(protocol, request, attempt)
            attempt.sent = True
            response = await request.send(connection)
            await response.start(connection)
            if self._proxy and not request.is_ssl() and _is_proxys_refusal(response):
                self._fail(proxy_refusal(response.status), attempt)
        except BaseException as error:
            if response:
                response.close()
            connection.close()
            if isinstance(error, aiohttp.ClientError | OSError):
                self._accepted = False
                await asyncio.sleep(0)  # A write fails as soon as the transport closes, a turn before it says why.
                if protocol.refusal:
                    self._fail(protocol.refusal, attempt)
            raise
        if self.problem:
            self._note(None)
        return response

    async def close(self) -> None:
        await self._connector.close()

    def _route(self, url: URL) -> dict[str, Any]:
        """The request's options. Connections are kept by context, so none outlives the files that it was made with."""
        network = self._network
        self._proxy = network.proxy_for(url)
        self._is_direct = not (self._proxy or network.has_tls_files)
        return {"ssl": network.ssl_context(url)} if network.has_tls_files else {}

    async def _await_acceptance(self, protocol: _Handler, request: aiohttp.ClientRequest, attempt: Attempt) -> None:
        """In TLS 1.3 a client's handshake ends before the server has judged its certificate.

        Some servers then hang up with no alert, which would leave a write in doubt. So the first request to an upstream
        with `tls` waits for the session ticket with which nearly all servers follow a handshake that they accept.
        """
        tls = protocol.transport.get_extra_info("ssl_object") if protocol.transport and request.is_ssl() else None
        deadline = self._loop.time() + ACCEPTANCE_SECONDS
        try:
            while tls and protocol.is_connected() and tls.version() == "TLSv1.3" and self._loop.time() < deadline:
                if tls.session and tls.session.has_ticket:
                    break
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            self._accepted = request.ssl  # Even if cut short, or a tool with a short timeout would never be called.
        if request.is_ssl() and not protocol.is_connected():
            guess = "not trust the" if self._network.has_certificate else "require a"
            hung_up = f"The server hung up after the TLS handshake; it may {guess} client certificate."
            self._fail(protocol.refusal or hung_up, attempt)

    def _fail(self, problem: str, attempt: Attempt) -> NoReturn:
        attempt.sent = False
        self._note(problem)
        raise Unreachable(problem) from None

    def _note(self, problem: str | None) -> None:
        if problem != self.problem and (name := self._network.name):
            if problem:
                log.warning("%s cannot be reached. %s", name, problem)
            else:
                log.info("%s can be reached again", name)
        self.problem = problem


def describe_connect_error(error: Exception, proxy: URL | None) -> str:
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return proxy_refusal(error.status)
    at_proxy = proxy is not None
    if proxy and isinstance(error, aiohttp.ClientConnectorError):
        at_proxy = (error.host, error.port) == (proxy.raw_host, proxy.port)
    return describe_network_error(error, "proxy" if at_proxy else "server")


def _address_to_proxy(request: aiohttp.ClientRequest, proxy: URL) -> None:
    """The login goes on the CONNECT of a tunnel, and never through it."""
    request.update_proxy(proxy.origin(), None, proxy_login(proxy) if request.is_ssl() else None)
    if not request.is_ssl():
        request.headers.update(proxy_login(proxy))
        request.url = request.url.with_user(None)  # Proxies log the URL.


def _is_proxys_refusal(response: aiohttp.ClientResponse) -> bool:
    """With no tunnel, a 502 or 503 may be the server's, or come after it acted. Only these say that nothing left.

    Squid's error names prove nothing: it also denies access to a reply, and connects again after losing one.
    """
    status, server = response.status, response.headers.get("Server", "")
    if server.startswith("tinyproxy") and "Via" not in response.headers:
        return status in (401, 403, 407) or response.reason == "Unable to connect"
    return status == 407


async def read_body(response: aiohttp.ClientResponse, start: bytes = b"") -> bytes | None:
    """None once it is past the limit, which is counted after decompression. `start` is what was already read."""
    chunks, size = [start] if start else [], len(start)
    try:
        while chunk := await response.content.readany():
            chunks.append(chunk)
            size += len(chunk)
            if size > MAX_RESULT_BYTES:
                return None
    finally:
        if not response.closed:
            response.close()  # It has more to say, so its connection cannot be used again.
    return b"".join(chunks) if size <= MAX_RESULT_BYTES else None
